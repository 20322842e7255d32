"""Sequence to sequence."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, final

import numpy as np
import torch
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_generation.base import Answer, TextTask, likelihood, mean_of
from haltwise_generation.decoding import MOST_TOKENS, write
from haltwise_generation.head import Next, TokenHead
from haltwise_generation.vocabulary import END, as_text

_LONGEST_TARGET = 2000  # Attention in training grows with its square.
_PLAIN_TARGET = 24  # Characters. Up to about here an answer is right or wrong; past it, nearly right counts.
_HAN = re.compile("[\u3400-\u9fff\U00020000-\U0003134f]")
_UNSPACED = re.compile("[\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff]")  # Thai to Khmer, and kana.


@final
class Generation(TextTask):
    """Writes a text after an input of any modality: a translation, a summary, a caption or an answer."""

    columns = ("target", "output", "answer", "translation", "summary", "response", "completion", "caption", "tgt")

    class Options(TextTask.Options):
        max_tokens: int | None = Field(default=None, ge=1, le=MOST_TOKENS)
        """The most to write. By default, a quarter more than the longest training target has characters."""
        metric: Literal["auto", "exact_match", "chrf", "bleu"] = "auto"
        """What thresholds are chosen by. "auto" is exact match for short targets, and else chrF."""

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> str:
        return ("yes", "no")[index % 2]

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        lengths = [len(as_text(each.target)) for each in examples]
        return {**super().fit(examples), "longest": max(lengths), "usual": float(np.median(lengths))}

    def restore(self, state: Mapping[str, Any]) -> None:
        super().restore(state)
        self._most = self.options.max_tokens or min(state["longest"] * 5 // 4, _LONGEST_TARGET) + 2
        usual = "exact_match" if state["usual"] <= _PLAIN_TARGET else "chrf"
        self.metric = usual if self.options.metric == "auto" else self.options.metric

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return super().adopt(ours, theirs) and {**ours, "pieces": theirs["pieces"], "merges": theirs["merges"]}

    def head(self, dim: int) -> haltwise.Head:
        return TokenHead(dim, len(self.vocabulary.pieces), None)

    def check(self, target: Any, sample: haltwise.Sample) -> str:
        if not isinstance(target, str | int | float):
            raise haltwise.HaltwiseError(f"the target must be text, but it is a {type(target).__name__}.")
        text = as_text(target)
        if len(text) > _LONGEST_TARGET and len(self.vocabulary.encode(text[: 50 * _LONGEST_TARGET])) > _LONGEST_TARGET:
            raise haltwise.HaltwiseError(
                f"this target is over the limit of {_LONGEST_TARGET:,} tokens. Split it, or raise task.subwords."
            )
        return text

    def encode(self, target: str, sample: haltwise.Sample) -> Tensor:
        return torch.tensor([*self.vocabulary.encode(target), END])

    def decode(self, output: Next, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return list(map(_answer, self.choices(output)))

    def compose(
        self, head: TokenHead, continuation: haltwise.Continuation, samples: Sequence[haltwise.Sample]
    ) -> list[dict[str, Any]]:
        texts = write(head, continuation, samples, [[] for _ in samples], self.options, most=self._most, may_end=True)
        return [_answer(self.vocabulary.spell(each)) for each in texts]

    def metrics(self, answers: Sequence[Answer], targets: Sequence[str]) -> dict[str, float]:
        texts = [each["text"] for each in answers]
        return {
            "exact_match": float(np.mean(list(map(self.is_correct, answers, targets)))),
            **{name: each.corpus_score(texts, [targets]).score / 100 for name, each in _scorers(targets).items()},
            **likelihood(answers, [len(self.vocabulary.encode(each)) + 1 for each in targets]),
        }

    def resampler(self, answers: Sequence[Answer], targets: Sequence[str]) -> Callable[[Sequence[int]], float]:
        if self.metric == "exact_match":
            return mean_of(list(map(self.is_correct, answers, targets)), [1] * len(targets))
        scorer = _scorers(targets)[self.metric]  # As sacrebleu's own bootstrap does, count once and sum for each draw.
        counts = np.array(scorer._extract_corpus_statistics([each["text"] for each in answers], [targets]))
        return lambda drawn: float(scorer._compute_score_from_stats(counts[list(drawn)].sum(0).tolist()).score / 100)

    def is_correct(self, answer: Answer, target: str) -> bool:
        return bool(as_text(answer["text"]).strip() == target.strip())

    def sample_row(self, answer: Answer, target: str) -> Mapping[str, str]:
        return {"target": target, "written": answer["text"]}


def _scorers(targets: Sequence[str]) -> dict[str, Any]:
    """BLEU counts characters in scripts that put no spaces between words."""
    from sacrebleu.metrics.bleu import BLEU
    from sacrebleu.metrics.chrf import CHRF

    text = "".join(targets)
    han, others = len(_HAN.findall(text)), len(_UNSPACED.findall(text))
    tokenizer = "13a" if 5 * (han + others) <= len(text) else "zh" if han > 10 * others else "char"
    return {"bleu": BLEU(force=True, tokenize=tokenizer, effective_order=True), "chrf": CHRF()}


def _answer(tokens: list[str]) -> dict[str, Any]:
    """`is_cut` says that `max_tokens` came before the end mark, which is the one token that spells nothing."""
    return {"text": "".join(tokens), "tokens": tokens, "is_cut": tokens[-1] != ""}
