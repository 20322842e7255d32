"""Text, as bytes or as subwords learned from the user's data."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("text", "haltwise_text.modality:Text")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("text_embedding", "haltwise_text.encoder:TextEmbedding")
