"""Audio, as log-mel frames."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("audio", "haltwise_audio.modality:Audio")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("audio_conv", "haltwise_audio.encoder:FrameConv")
