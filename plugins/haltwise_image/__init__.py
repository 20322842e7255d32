"""Images, as patches."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("image", "haltwise_image.modality:Image")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("image_conv", "haltwise_image.stem:ConvStem")
    register("image_patches", "haltwise_image.patches:Patches")
