"""Text, as bytes as subwords learned from the user's data, or through a pretrained tokenizer."""

import haltwise


@haltwise.hookimpl
def register_modalities(register: haltwise.Register) -> None:
    register("text", "haltwise_text.modality:Text")


@haltwise.hookimpl
def register_encoders(register: haltwise.Register) -> None:
    register("text_embedding", "haltwise_text.encoder:TextEmbedding")
    register("text_bert", "haltwise_text.bert_encoder:BertEmbedding")


@haltwise.hookimpl
def register_families(register: haltwise.Register) -> None:
    register("bert", "haltwise.pretrained.text:Bert")
    register("albert", "haltwise.pretrained.text:Albert")
    register("distilbert", "haltwise.pretrained.text:DistilBert")
    register("mpnet", "haltwise.pretrained.text:MpNet")
