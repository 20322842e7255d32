"""Short videos, as tiles in space and time."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("video", "haltwise_video.modality:Video")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("video_conv", "haltwise_video.encoder:VideoConv")
