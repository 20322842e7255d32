"""Images, as patches."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("image", "haltwise_image.modality:Image")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("image_conv", "haltwise_image.stem:ConvStem")
    register("image_patches", "haltwise_image.patches:Patches")
    register("image_vit", "haltwise_image.vit_encoder:VitEmbedding")
    register("image_timm", "haltwise_image.backbone:TimmStem")


@haltwise.hookimpl
def register_families(register: haltwise.Register) -> None:
    register("vit", "haltwise.pretrained.vision:Vit")
    register("dinov2", "haltwise.pretrained.vision:Dinov2")
    register("timm_vit", "haltwise.pretrained.timm_vit:TimmVit")
