"""Embeddings: a vector for each input, which is what a pretrained model without a head gives."""

import haltwise


@haltwise.hookimpl
def register_tasks(register: haltwise.Register) -> None:
    register("embedding", "haltwise_embedding.task:Embedding")
