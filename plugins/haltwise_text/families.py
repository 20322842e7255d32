"""How pretrained text models of transformers map onto our encoder, blocks and heads."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, final

import torch
from torch import Tensor

import haltwise

_Names = Mapping[str, str | Sequence[str]]


class Bert(haltwise.Family):
    """BERT, MiniLM, RoBERTa and XLM-RoBERTa, from transformers or sentence-transformers."""

    model_types: ClassVar[tuple[str, ...]] = ("bert", "roberta", "xlm-roberta")
    _layer: ClassVar[_Names] = {
        "attention_in": [f"attention.self.{each}" for each in ("query", "key", "value")],
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward.1": "intermediate.dense",
        "feed_forward.3": "output.dense",
        "feed_forward.0": "output.LayerNorm",
    }

    def convert(self) -> haltwise.Conversion:
        config, encoder, (task, head) = self.pretrained.config, self._encoder(), self._head()
        if config.get("is_decoder") or config.get("position_embedding_type", "absolute") != "absolute":
            raise haltwise.HaltwiseError("it is a decoder, or has relative positions.")
        positions, width = encoder["positions.weight"].shape
        sentences = self.pretrained.settings("1_Pooling/config.json")
        is_first = (
            task.get("hidden") or sentences.get("pooling_mode_cls_token") or sentences.get("pooling_mode") == "cls"
        )
        core = self.core_settings(norm="after", pooling="first" if is_first else "mean", dropout=0.1)
        blocks, sharing = self._blocks(core["max_steps"])
        limit = self.pretrained.settings("sentence_bert_config.json").get("max_seq_length") or positions
        return haltwise.Conversion(
            settings={
                "modality": {
                    "name": "text",
                    "vocabulary": "pretrained",
                    "segment": "spaced" if task["name"] == "tagging" else "input",
                    "max_tokens": min(limit, positions),
                    "drop_rate": 0,
                },
                "encoder": {
                    "name": "text_bert",
                    "token_count": len(encoder["embedding.weight"]),
                    "positions": positions,
                    "width": width if "project.weight" in encoder else None,
                    "norm_eps": core["norm_eps"],
                },
                "core": core | sharing,
                "task": task,
                "optimizer": {"pretrained_lr": 2e-4 if core["dim"] <= 384 else 3e-5},
            },
            state={"tokenizer": self._tokenizer()},
            encoder=encoder,
            blocks=blocks,
            head=head,
            labels=self._labels(head),
        )

    def _encoder(self) -> dict[str, Tensor]:
        weights, config = self.pretrained.weights, self.pretrained.config
        first = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
        positions = weights["embeddings.position_embeddings.weight"][first:]
        return {
            "embedding.weight": weights["embeddings.word_embeddings.weight"],
            "positions.weight": positions + weights["embeddings.token_type_embeddings.weight"][0],  # One text, no pair.
            **self.pretrained.take({"norm": "embeddings.LayerNorm"}),
        }

    def _blocks(self, layers: int) -> tuple[list[dict[str, Tensor]], dict[str, str]]:
        """Also the core's schedule, if layers share weights."""
        return [self.pretrained.take(self._layer, f"encoder.layer.{index}.") for index in range(layers)], {}

    def _head(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        pretrained, kind = self.pretrained, self.pretrained.config.get("problem_type")
        if pretrained.has_architecture("ForTokenClassification"):
            return {"name": "tagging", "per": "segment", "first_token": True}, pretrained.take(
                {"project": "classifier"}
            )
        if pretrained.has_architecture("ForSequenceClassification"):
            hidden = next(each for each in ("classifier.dense", "pooler.dense", "pooler") if self._has(each))
            last = "classifier" if self._has("classifier") else "classifier.out_proj"
            head = pretrained.take({"hidden.0": hidden, "project": last})
            if len(head["project.bias"]) > 1 and kind != "regression":
                name = "multilabel" if kind == "multi_label_classification" else "classification"
                return {"name": name, "hidden": True}, head
        if not all(name.endswith("Model") for name in pretrained.config.get("architectures") or ()):
            haltwise.notice("its head serves none of our tasks and is left out, so `predict` will give embeddings.")
        return {"name": "embedding"}, {}

    def _has(self, layer: str) -> bool:
        return f"{layer}.weight" in self.pretrained.weights

    def _labels(self, head: Mapping[str, Tensor]) -> list[str]:
        return self.distinct(self.pretrained.labels(len(head.get("project.bias", ()))))

    def _tokenizer(self) -> Any:
        tokenizer = self.pretrained.load("AutoTokenizer")
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It makes one up when the files are missing.
            raise haltwise.HaltwiseError("it has no tokenizer. Save that in the same folder, with `save_pretrained`.")
        return json.loads(tokenizer.backend_tokenizer.to_str()) | {"padding": None, "truncation": None}

    def original(
        self, modality: haltwise.Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], haltwise.Outputs]:
        task, head = self._head() if with_head else ({}, {})
        answers, labels = task.get("name") == "classification", self._labels(head)
        model = self.pretrained.load("AutoModelForSequenceClassification" if answers else "AutoModel").to(device)
        tokenizer, limit = self.pretrained.load("AutoTokenizer"), modality.options.max_tokens

        def run(texts: Sequence[str]) -> haltwise.Outputs:
            inputs = tokenizer(list(texts), padding=True, truncation=True, max_length=limit, return_tensors="pt")
            states, logits = self.run(model, **inputs)
            return haltwise.Outputs(states.unbind(), () if logits is None else self.best_labels(logits, labels))

        return run


@final
class Albert(Bert):
    """ALBERT, whose layers already share one block."""

    model_types = ("albert",)
    _layer: ClassVar[_Names] = {
        "attention_in": [f"attention.{each}" for each in ("query", "key", "value")],
        "attention_out": "attention.dense",
        "attention_norm": "attention.LayerNorm",
        "feed_forward.1": "ffn",
        "feed_forward.3": "ffn_output",
        "feed_forward.0": "full_layer_layer_norm",
    }

    def _encoder(self) -> dict[str, Tensor]:
        return super()._encoder() | self.pretrained.take({"project": "encoder.embedding_hidden_mapping_in"})

    def _blocks(self, layers: int) -> tuple[list[dict[str, Tensor]], dict[str, str]]:
        groups = self.pretrained.config.get("num_hidden_groups", 1)
        if self.pretrained.config.get("inner_group_num", 1) != 1:
            raise haltwise.HaltwiseError("it has several layers in a group.")
        prefixes = (f"encoder.albert_layer_groups.{group}.albert_layers.0." for group in range(groups))
        schedule = "".join(chr(ord("A") + index * groups // layers) for index in range(layers))
        return [self.pretrained.take(self._layer, prefix) for prefix in prefixes], {"schedule": schedule}
