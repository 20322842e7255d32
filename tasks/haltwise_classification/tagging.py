"""A label for every word, segment or place of an input, and F1."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import haltwise
from haltwise_classification.labels import SPAN_TAG, Classes, Weighted, as_label, as_list, rarest
from haltwise_classification.tagging_head import TagHead, Tags

_Answers = Sequence[Mapping[str, Any]]
_SHOWN_RUNS = 30
_IGNORED = "-100"  # By torch's losses.


@final
class Tagging(haltwise.Task):
    """A label for every place of a sequence, or for every segment, such as a word."""

    columns = ("tags", "labels", "ner_tags", "pos_tags", "tag", "ner_tag", "label", "targets", "target")
    metric = "f1"
    target_kind = "tags"
    risk_meaning = "the share of its tags that differ"
    labels_places = True

    class Options(Weighted):
        per: Literal["place", "segment"] = "place"
        """What a tag belongs to: each place, such as a time step, or each segment, such as a word."""
        first_token: bool = False
        """Read a segment's tag from its first token, as BERT's taggers do, rather than from the mean of them all."""

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> list[int]:
        return [(index + place // 4) % 2 for place in range(self._count(sample.segments))]

    def strata(self, targets: Sequence[Any]) -> list[str]:
        return rarest(_tags, targets)

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for example in examples:
            with haltwise.checking(example.where):
                counts.update(_tags(example.target))
        if len(counts) < 2:
            raise haltwise.HaltwiseError("the training examples have fewer than two different tags.")
        if not _mark_spans(list(counts)) and any(tag.startswith("B-") for tag in counts):
            odd = next((tag for tag in counts if not SPAN_TAG.fullmatch(tag)), "")
            haltwise.notice(
                f"the tag {odd!r} marks no span, so f1 is the mean over the tags rather than that of spans."
            )
        return Classes.fit(counts)

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        return Classes.adopt(ours, theirs)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._classes = Classes(state)
        labels = self._classes.labels
        self._has_spans = _mark_spans(labels)
        self._default_tag = "O" if "O" in labels else labels[int(np.argmax(self._classes.counts))]

    def head(self, dim: int) -> TagHead:
        options, classes = self.options, self._classes
        return TagHead(
            dim,
            len(classes.labels),
            by_segment=options.per == "segment",
            first_token=options.first_token,
            dropout=options.dropout,
            weights=classes.weights(options),
        )

    def check(self, target: Any, sample: haltwise.Sample) -> list[str]:
        tags, segments = _tags(target), sample.segments
        if self.options.per == "place" and segments.ids.dim() != 1:
            raise haltwise.HaltwiseError("only a sequence can have a tag for each place. Set task.per=segment.")
        if len(tags) != self._count(segments):
            raise haltwise.HaltwiseError(
                f"there are {len(tags)} tags, but the input has {self._count(segments)} {self.options.per}s. "
                "Correct the tags, or see task.per. For text, the preset tag takes a tag for each word between spaces."
            )
        return tags

    def obstacle(self, target: Any, sample: haltwise.Sample, stride: int) -> str | None:
        ids = sample.segments.ids[(slice(None, None, stride),) * sample.segments.ids.dim()]
        if self.options.per == "segment" and len(ids.unique()) < len(sample.segments.ids.unique()):
            return "a tagged segment has no token. Make the segments larger, or the encoder's stride smaller."
        return None

    def encode(self, target: list[str], sample: haltwise.Sample) -> Tensor:
        return torch.tensor([self._classes.id(tag) for tag in target])

    def decode(self, output: Tags, batch: haltwise.Batch) -> list[dict[str, Any]]:
        counts = [self._count(segments) for segments in batch.segments]
        logits, is_real = output.spread(max(counts))
        scores, ids = logits.softmax(dim=2).max(dim=2)
        answers = [
            {"labels": [self._classes.labels[index] for index in its_ids[:count]], "scores": its_scores[:count]}
            for its_ids, its_scores, count in zip(ids.tolist(), scores.tolist(), counts, strict=True)
        ]
        for answer, segments, are_real, count in zip(answers, batch.segments, is_real.tolist(), counts, strict=True):
            if self.options.per == "segment" and not all(are_real[:count]):
                # A tokenizer may drop a whole word, such as a zero-width space. The model then knows nothing of it.
                for index in set(range(count)) - set(segments.ids.flatten().tolist()):
                    answer["labels"][index], answer["scores"][index] = self._default_tag, 0.0
        return answers

    def metrics(self, answers: _Answers, targets: Sequence[list[str]]) -> dict[str, float]:
        """With tags such as B-, I- and O, F1 counts whole spans. Otherwise it is the mean over the classes."""
        pairs = [
            pair
            for answer, tags in zip(answers, targets, strict=True)
            for pair in zip(answer["labels"], tags, strict=True)
        ]
        names, tallies = self._tallies(answers, targets)
        total = tallies.sum(axis=0)
        return {
            "f1": self._f1(total),
            "accuracy": sum(given == true for given, true in pairs) / len(pairs),
            **{f"f1/{name}": self._f1(total[[index]]) for index, name in enumerate(names) if name},
        }

    def resampler(self, answers: _Answers, targets: Sequence[list[str]]) -> Callable[[Sequence[int]], float]:
        _, tallies = self._tallies(answers, targets)
        return lambda drawn: self._f1(np.tensordot(np.bincount(np.asarray(drawn), minlength=len(tallies)), tallies, 1))

    def count(self, target: list[str]) -> Counter[str]:
        return Counter(target)

    def as_answer(self, target: list[str]) -> dict[str, Any]:
        return {"labels": target}

    def as_target(self, answer: Mapping[str, Any]) -> list[str]:
        return list(answer["labels"])

    def risk(self, answer: Mapping[str, Any], full: Mapping[str, Any]) -> float:
        return float(np.mean([ours != theirs for ours, theirs in zip(answer["labels"], full["labels"], strict=True)]))

    def segment_labels(self, answer: Mapping[str, Any], target: list[str], segments: haltwise.Segments) -> list[str]:
        """Its tag, or the commonest of its places' tags."""
        if self.options.per == "segment":
            return target
        held = [Counter[str]() for _ in segments.places]
        for segment, tag in zip(segments.ids.tolist(), target, strict=True):
            held[segment][tag] += 1
        return [max(tags, key=tags.__getitem__, default="") for tags in held]

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        if len(answer["labels"]) <= _SHOWN_RUNS:
            return [" ".join(answer["labels"])]
        runs = [f"{label}*{len(list(run))}" for label, run in groupby(answer["labels"])]
        return [" ".join(runs[:_SHOWN_RUNS]) + " ..." * (len(runs) > _SHOWN_RUNS)]

    def _count(self, segments: haltwise.Segments) -> int:
        return len(segments.places) if self.options.per == "segment" else segments.ids.numel()

    def _tallies(self, answers: _Answers, targets: Sequence[list[str]]) -> tuple[list[str], NDArray[np.float64]]:
        """For each example and class: twice the hits, and the things given plus the true ones."""
        find = spans if self._has_spans else lambda tags: {(tag, place, place + 1) for place, tag in enumerate(tags)}
        found = [(find(answer["labels"]), find(tags)) for answer, tags in zip(answers, targets, strict=True)]
        names = sorted({name for pair in found for things in pair for name, _, _ in things})
        columns, tallies = {name: index for index, name in enumerate(names)}, np.zeros((len(found), len(names), 2))
        for row, (given, true) in zip(tallies, found, strict=True):
            for thing in given | true:
                row[columns[thing[0]]] += (2, 2) if thing in given and thing in true else (0, 1)
        return names, tallies

    def _f1(self, total: NDArray[np.float64]) -> float:
        total = total.sum(axis=0, keepdims=True) if self._has_spans else total
        hits, things = total[total[:, 1] > 0].T
        return float((hits / things).mean()) if len(things) else 1.0


def _mark_spans(labels: Sequence[str]) -> bool:
    """Whether they are BIO, BIOES, BILOU or BMES. Letters alone, such as S, M and L, may be plain classes."""
    bare = {label for label in labels if len(label) == 1} - {"O"}
    is_scheme = not bare or {"B", "E", "S"} <= bare or ("O" in labels and (bare.isdisjoint("MW") or {"B", "E"} <= bare))
    return is_scheme and all(map(SPAN_TAG.fullmatch, labels))


def spans(tags: Sequence[str]) -> set[tuple[str, int, int]]:
    """The kind, start and end of each span, as CoNLL's scorer reads them: an I- that continues nothing begins one."""
    found, kind, start = set(), None, 0
    for place, tag in enumerate([*tags, "O"]):
        if kind is not None and (tag[0] in "OBSUW" or tag[2:] != kind or tags[place - 1][0] in "ELSUW"):
            found.add((kind, start, place))
            kind = None
        if kind is None and tag != "O":
            kind, start = tag[2:], place
    return found


def _tags(target: Any) -> list[str]:
    listed = as_list(target)
    if listed is None and not isinstance(target, str):
        raise haltwise.HaltwiseError(f"tagging needs a list of labels for each input, but one has {str(target)[:60]}.")
    if listed and isinstance(listed[0], list):
        raise haltwise.HaltwiseError("each tag is a row of numbers. If they are one-hot, give y.argmax(-1).")
    tags = [as_label(tag) for tag in (target.split() if listed is None else listed)]
    if _IGNORED in tags:
        raise haltwise.HaltwiseError(
            f"the tag {_IGNORED} usually marks a place to ignore, but every place needs a tag. "
            "Cut padding off, or give the places a tag of their own."
        )
    return tags
