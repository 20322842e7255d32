"""BERT and its kin, from transformers and sentence-transformers."""

import json
import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, ClassVar, final

import torch
import torch.nn.functional as F
from tokenizers import Tokenizer, normalizers
from torch import Tensor

from haltwise.interfaces.modality import Modality
from haltwise.pretrained.family import Conversion, Family, Layers, Outputs, labelled, labels_of
from haltwise.pretrained.sentences import SentenceSettings, cross_encoder_activation, read_sentence_settings
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.pairs import has_passages
from haltwise_runtime.ranking import MOST_RIVALS
from haltwise_runtime.running import length_batches

_POSITIONS = "embeddings.position_embeddings.weight"
_MPNET_REACH = 128  # Its last bucket has begun by this offset.
_AUTO_CLASSES = {"embedding": "AutoModel", "tagging": "AutoModelForTokenClassification"}
_AUTO_CLASSES["question_answering"] = "AutoModelForQuestionAnswering"
_SEGMENTS = {"tagging": "spaced", "question_answering": "sentence"}
_QUESTION_TOKENS = 384  # The length at which SQuAD's models are fine-tuned.
_OF_PAIRS = ("ranking", "question_answering")
_CHARACTERS_A_BATCH = 5000  # A CPU is fastest on batches that fit its caches.
_TYPES = "embeddings.token_type_embeddings.weight"


class Bert(Family):
    """BERT, MiniLM, RoBERTa and XLM-RoBERTa, from transformers or sentence-transformers."""

    model_types: ClassVar[tuple[str, ...]] = ("bert", "roberta", "xlm-roberta")
    _block: ClassVar[Layers] = {
        "attention_in": [f"attention.self.{each}" for each in ("query", "key", "value")],
        "attention_out": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward.1": "intermediate.dense",
        "feed_forward.3": "output.dense",
        "feed_forward.0": "output.LayerNorm",
    }
    _prefix: ClassVar[str] = "encoder.layer.{}."
    _encoder: ClassVar[Layers] = {"norm": "embeddings.LayerNorm"}
    _hidden: ClassVar[bool | str] = True

    def convert(self) -> Conversion:
        pretrained, config, weights = self.pretrained, self.pretrained.config, self.pretrained.weights
        if config.get("is_decoder"):
            raise HaltwiseError("it is a decoder, and we lack causal attention for pretrained models.")
        if (kind := config.get("position_embedding_type", "absolute")) != "absolute":
            raise HaltwiseError(f"we lack its kind of positions, {kind!r}.")
        positions, (task, head) = self._positions(), self._head()
        if not head and not all(name.endswith("Model") for name in config.get("architectures") or ()):
            notice("its head serves none of our tasks and is left out. Until it is trained, it gives embeddings.")
        encoder = pretrained.take(self._encoder) | {
            "embedding.weight": weights["embeddings.word_embeddings.weight"],
            "positions.weight": positions,
        }
        sentences, tokenizer, takes_pairs = self._sentences, self._tokenizer(), task["name"] != "tagging"
        encoder |= {"embedding.second": self._second_type()} if takes_pairs else {}
        limit = min(sentences.max_tokens or self._limit(task["name"]), len(positions))
        if task["name"] == "question_answering":
            does = "may answer that there is none" if task["unanswerable"] else "will answer every question"
            notice(f"by its name, this model {does}. If that is wrong, change task.unanswerable with --set.")
        core = self.core_settings(norm="after", pooling="first" if "hidden" in task else sentences.pooling, dropout=0.1)
        block_count, sharing = self._sharing(core["max_steps"])
        return Conversion(
            settings={
                "modality": {
                    "name": "text",
                    "vocabulary": "pretrained",
                    "segment": _SEGMENTS.get(task["name"], "input"),
                    "max_tokens": limit,
                    "pairs": task["name"] in _OF_PAIRS or None,
                    "drop_rate": 0,
                },
                "encoder": {
                    "name": "text_bert",
                    "token_count": len(encoder["embedding.weight"]),
                    "positions": len(positions),
                    "width": positions.shape[1] if "project" in self._encoder else None,
                    "norm_eps": core["norm_eps"],
                    "closing": len(Tokenizer.from_str(json.dumps(tokenizer)).encode("")) > 1,
                },
                "core": core | sharing,
                "task": task,
                "optimizer": {"pretrained_lr": 2e-4 if core["dim"] <= 384 else 3e-5},
            },
            state={"tokenizer": tokenizer, "pairs": takes_pairs, "prompt": sentences.prompt},
            encoder=encoder,
            blocks=[self._block_weights(index) for index in range(block_count)],
            head=head,
            labels=self.distinct(pretrained.labels(len(head.get("project.bias", ())))),
            left_out=sentences.left_out,
        )

    def _limit(self, task: str) -> float:
        """Where its own library cuts an input for its head."""
        if task in ("embedding", "tagging"):
            return math.inf
        saved = self.pretrained.settings("sentence_bert_config.json").get("max_seq_length")
        limit: float = saved or self._library_tokenizer.model_max_length
        return min(limit, _QUESTION_TOKENS) if task == "question_answering" else limit

    def _positions(self) -> Tensor:
        config, weights = self.pretrained.config, self.pretrained.weights
        first = config.get("pad_token_id", 1) + 1 if "roberta" in config["model_type"] else 0
        return weights[_POSITIONS][first:] + weights[_TYPES][0]

    def _second_type(self) -> Tensor:
        """What the second text of a pair has added, beyond the first's type. Not every tokenizer gives types."""
        weights, types = self.pretrained.weights, self._library_tokenizer("a", "a").get("token_type_ids", [0])
        if _TYPES not in weights or types[-1] >= len(weights[_TYPES]):
            return torch.zeros_like(weights[_POSITIONS][0])
        second: Tensor = weights[_TYPES][types[-1]] - weights[_TYPES][0]
        return second

    def _block_weights(self, index: int) -> dict[str, Tensor]:
        return self.pretrained.take(self._block, self._prefix.format(index))

    def _sharing(self, layers: int) -> tuple[int, dict[str, str]]:
        """How many blocks it has, and the core's schedule if layers share them."""
        return layers, {}

    def _head(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        pretrained, kind = self.pretrained, self.pretrained.config.get("problem_type")
        if pretrained.has_architecture("ForTokenClassification"):
            head = pretrained.take({"project": "classifier"})
            return {"name": "tagging", "per": "segment", "first_token": True}, head
        if pretrained.has_architecture("ForQuestionAnswering"):
            names = f"{pretrained.name} {pretrained.config.get('_name_or_path')}"
            unanswerable = bool(re.search(r"squad[-_]?v?2", names, re.IGNORECASE)) or None
            head = pretrained.take({"project": "qa_outputs"})
            return {"name": "question_answering", "unanswerable": unanswerable}, head
        if pretrained.has_architecture("ForSequenceClassification"):
            hidden = self._first_of("classifier.dense", "pre_classifier", "pooler", "pooler.dense")
            head = pretrained.take({"hidden.0": hidden, "project": self._first_of("classifier.out_proj", "classifier")})
            activation = cross_encoder_activation(pretrained)
            if len(head["project.bias"]) == 1 and (activation or kind != "regression"):
                return {
                    "name": "ranking",
                    "hidden": self._hidden,
                    "sigmoid": "Sigmoid" in (activation or "Sigmoid"),
                }, head
            tasks = {"regression": "regression", "multi_label_classification": "multilabel"}
            return {"name": tasks.get(str(kind), "classification"), "hidden": self._hidden}, head
        return {"name": "embedding"}, {}

    def _first_of(self, *layers: str) -> str:
        return next((each for each in layers if f"{each}.weight" in self.pretrained.weights), layers[-1])

    @cached_property
    def _sentences(self) -> SentenceSettings:
        return SentenceSettings() if self._head()[1] else read_sentence_settings(self.pretrained)

    @cached_property
    def _library_tokenizer(self) -> Any:
        return self.pretrained.load("AutoTokenizer")

    def _tokenizer(self) -> Any:
        tokenizer = self._library_tokenizer
        if len(tokenizer) <= len(tokenizer.all_special_ids):  # It makes one up when the files are missing.
            raise HaltwiseError("it has no tokenizer. Save that in the same folder, with `save_pretrained`.")
        backend = tokenizer.backend_tokenizer
        if self._sentences.lowercase:
            backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *filter(None, [backend.normalizer])])
        return json.loads(backend.to_str()) | {"padding": None, "truncation": None}

    def original(
        self, modality: Modality, device: torch.device, *, with_head: bool
    ) -> Callable[[Sequence[Any]], Outputs]:
        task, sentences = self._head()[0]["name"] if with_head else "embedding", self._sentences
        model = self.pretrained.load(_AUTO_CLASSES.get(task, "AutoModelForSequenceClassification")).to(device)
        tokenizer, limit = self.pretrained.load("AutoTokenizer"), modality.options.max_tokens
        labels = labels_of(model)

        def run(sources: Sequence[Any]) -> Outputs:
            if any(map(has_passages, sources)):
                return _by_batch(run, [(query, each) for query, passages in sources for each in passages], device)
            texts = [_prompted(each, sentences) for each in sources]
            cut = "only_second" if task == "question_answering" else True
            inputs = tokenizer(texts, padding=True, truncation=cut, max_length=limit, return_tensors="pt").to(device)
            states, logits = self.run(model, **inputs)
            if logits is not None and task in (*_OF_PAIRS, "regression"):
                return Outputs(states.unbind(), scores=logits.unbind())
            if logits is not None:
                return labelled(states.unbind(), logits, labels, task)
            is_real = inputs["attention_mask"][..., None]
            parts = {"first": states[:, 0], "mean": (states * is_real).sum(dim=1) / is_real.sum(dim=1)}
            pooled = torch.cat([parts[each] for each in sentences.pooling.split("+")], dim=1)
            return Outputs(states.unbind(), scores=F.normalize(pooled).unbind())

        return run


def _prompted(source: str | tuple[str, str], sentences: SentenceSettings) -> Any:
    first, *others = [source] if isinstance(source, str) else source
    texts = [each.lower() if sentences.lowercase else each for each in (sentences.prompt + first, *others)]
    return tuple(texts) if others else texts[0]


def _by_batch(
    run: Callable[[Sequence[Any]], Outputs], pairs: Sequence[tuple[str, str]], device: torch.device
) -> Outputs:
    """The scores of all, from batches of like lengths. Only the last batch's states are kept."""
    scores, lengths = dict[int, Tensor](), [len(query + passage) for query, passage in pairs]
    size = 1 + _CHARACTERS_A_BATCH * len(pairs) // sum(lengths) if device.type == "cpu" else MOST_RIVALS
    for batch in length_batches(lengths, size):
        outputs = run([pairs[index] for index in batch])
        scores.update(zip(batch, outputs.scores, strict=True))
    return Outputs(outputs.states, scores=[scores[index] for index in range(len(pairs))])


@final
class Albert(Bert):
    """ALBERT, whose layers already share one block."""

    model_types = ("albert",)
    _block: ClassVar[Layers] = {
        "attention_in": [f"attention.{each}" for each in ("query", "key", "value")],
        "attention_out": "attention.dense",
        "attention_norm": "attention.LayerNorm",
        "feed_forward.1": "ffn",
        "feed_forward.3": "ffn_output",
        "feed_forward.0": "full_layer_layer_norm",
    }
    _prefix = "encoder.albert_layer_groups.{}.albert_layers.0."
    _encoder: ClassVar[Layers] = {**Bert._encoder, "project": "encoder.embedding_hidden_mapping_in"}

    def _sharing(self, layers: int) -> tuple[int, dict[str, str]]:
        groups = self.pretrained.config.get("num_hidden_groups", 1)
        if self.pretrained.config.get("inner_group_num", 1) != 1:
            raise HaltwiseError("it has several layers in a group.")
        return groups, {"schedule": "".join(chr(ord("A") + index * groups // layers) for index in range(layers))}


@final
class DistilBert(Bert):
    """DistilBERT, from transformers or sentence-transformers."""

    model_types = ("distilbert",)
    _gives_way = True
    _block: ClassVar[Layers] = {
        "attention_in": [f"attention.{each}_lin" for each in "qkv"],
        "attention_out": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "feed_forward.1": "ffn.lin1",
        "feed_forward.3": "ffn.lin2",
        "feed_forward.0": "output_layer_norm",
    }
    _prefix = "transformer.layer.{}."
    _hidden = "relu"

    def _config(self) -> Any:
        config = super()._config()
        config.hidden_act, config.intermediate_size, config.layer_norm_eps = config.activation, config.hidden_dim, 1e-12
        return config

    def _positions(self) -> Tensor:
        return self.pretrained.weights[_POSITIONS]


@final
class MpNet(Bert):
    """MPNet, from transformers or sentence-transformers."""

    model_types = ("mpnet",)
    _gives_way = True
    _block: ClassVar[Layers] = {
        **Bert._block,
        "attention_in": [f"attention.attn.{each}" for each in "qkv"],
        "attention_out": "attention.attn.o",
        "attention_norm": "attention.LayerNorm",
    }

    def core_settings(self, **others: Any) -> dict[str, Any]:
        return super().core_settings(bias_reach=_MPNET_REACH, **others)

    def _positions(self) -> Tensor:
        return self.pretrained.weights[_POSITIONS][2:]  # They follow that of its padding, which is always 1.

    def _block_weights(self, index: int) -> dict[str, Tensor]:
        """On each side, offsets up to 7 have a bucket each, and eight more buckets widen in even ratios."""
        offsets = torch.arange(-_MPNET_REACH, _MPNET_REACH + 1)
        far = 8 + ((offsets.abs().clamp(min=8) / 8).log() / math.log(_MPNET_REACH / 8) * 8).long()
        buckets = torch.where(offsets.abs() < 8, offsets.abs(), far.clamp(max=15)) + 16 * (offsets > 0)
        by_offset = self.pretrained.weights["encoder.relative_attention_bias.weight"][buckets].T
        return super()._block_weights(index) | {"by_offset": by_offset}
