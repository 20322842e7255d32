"""Arrays of numbers, as sequences."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("array", "haltwise_array.modality:Array")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("array_conv", "haltwise_array.encoder:ArrayConv")
