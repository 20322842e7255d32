"""A label for every word, segment or place of an input, and F1."""

import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

import haltwise
from haltwise_classification.labels import Classes, Weighted, as_label, as_list, rarest
from haltwise_classification.tagging_head import TagHead, Tags
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.entities import SPAN_TAG, mark_spans, spans
from haltwise_runtime.decoding.tags import TagDecoder, count_of, leading_places

_Answers = Sequence[Mapping[str, Any]]
_Row = TypeVar("_Row", list[str], Tensor)
_IGNORED = "-100"  # By torch's losses.


@final
class Tagging(haltwise.Task):
    """A label for every place of a sequence, or for every segment, such as a word."""

    columns = ("tags", "labels", "ner_tags", "pos_tags", "tag", "ner_tag", "label", "targets", "target")
    metric = "f1"
    target_kind = "tags"
    risk_meaning = "the share of its tags that differ"
    default_agreement = 0.95
    labels_places = True

    class Options(TagDecoder.Options, Weighted):
        pass

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> list[int]:
        return [(index + place // 4) % 2 for place in range(count_of(self.options.per, sample.segments))]

    def strata(self, targets: Sequence[Any]) -> list[str]:
        return rarest(_tags, targets)

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        counts: Counter[str] = Counter()
        for example in examples:
            with haltwise.checking(example.where):
                counts.update(_tags(example.target))
        if len(counts) < 2:
            raise haltwise.HaltwiseError("the training examples have fewer than two different tags.")
        if not mark_spans(list(counts)) and any(tag.startswith("B-") for tag in counts):
            odd = next((tag for tag in counts if not SPAN_TAG.fullmatch(tag)), "")
            haltwise.notice(
                f"the tag {odd!r} marks no span, so f1 is the mean over the tags rather than that of spans."
            )
        return Classes.fit(counts)

    def named(self, labels: Sequence[str]) -> dict[str, Any]:
        """A head from another library has learned to tag every piece of a word. Ours learn only whole words."""
        return super().named(labels) | {"by_piece": True}

    def adopt(self, ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> Mapping[str, Any] | None:
        adopted = Classes.adopt(ours, theirs)
        return adopted and {**theirs, **adopted}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._classes, self._decoder = Classes(state), TagDecoder(self.options, state)

    def head(self, dim: int) -> TagHead:
        options, classes = self.options, self._classes
        return TagHead(
            dim,
            len(classes.labels),
            by_segment=options.per == "segment",
            first_token=options.first_token,
            by_piece=self._decoder.by_piece,
            dropout=options.dropout,
            weights=classes.weights(options),
        )

    def check(self, target: Any, sample: haltwise.Sample) -> list[str]:
        tags, segments = _tags(target), sample.segments
        if self.options.per == "place" and segments.ids.dim() != 1:
            raise haltwise.HaltwiseError("only a sequence can have a tag for each place. Set task.per=segment.")
        count = (
            segments.wording.count
            if segments.wording and self.options.per == "segment"
            else count_of(self.options.per, segments)
        )
        if len(tags) != count:
            raise haltwise.HaltwiseError(
                f"there are {len(tags)} tags, but the input has {count} {self.options.per}s. "
                "Correct the tags, or see task.per. For text, the preset tag takes a tag for each word between spaces."
            )
        return tags

    def obstacle(self, target: Any, sample: haltwise.Sample, stride: int) -> str | None:
        ids = sample.segments.ids[(slice(None, None, stride),) * sample.segments.ids.dim()]
        if self.options.per == "segment" and len(ids.unique()) < len(sample.segments.ids.unique()):
            return "a tagged segment has no token. Make the segments larger, or the encoder's stride smaller."
        return None

    def encode(self, target: list[str], sample: haltwise.Sample) -> Tensor:
        ids = torch.tensor([self._classes.id(tag) for tag in target])
        if self.options.per == "place":
            return ids
        ids = _own(ids, sample.segments)
        if not self._decoder.by_piece:
            return ids
        leads, by_place = leading_places(sample.segments), torch.full(sample.segments.ids.shape, -1)
        by_place[list(leads.values())] = ids[list(leads)]
        return by_place

    def decode(self, output: Tags, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output.logits, output.is_real], batch, output.stride))

    def joins_for(self, modality: haltwise.Modality) -> bool:
        return self._decoder.joins_for(modality)

    def join(self, answers: _Answers, spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        return self._decoder.join(answers, spans)

    def metrics(self, answers: _Answers, targets: Sequence[list[str]]) -> dict[str, float]:
        """With tags such as B-, I- and O, F1 counts whole spans. Otherwise it is the mean over the classes."""
        pairs = self.confusion_counts(answers, targets)
        names, tallies = self._tallies(answers, targets)
        total = tallies.sum(axis=0)
        return {
            "f1": self._f1(total),
            "accuracy": sum(count for (true, given), count in pairs.items() if given == true) / pairs.total(),
            **{f"f1/{name}": self._f1(total[[index]]) for index, name in enumerate(names) if name},
        }

    def confusion_counts(self, answers: _Answers, targets: Sequence[list[str]]) -> Counter[tuple[str, str]]:
        rows = zip(targets, (answer["labels"] for answer in answers), strict=True)
        return Counter(pair for row in rows for pair in zip(*row, strict=True))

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

    def agreement(self, answers: _Answers, full: _Answers) -> float:
        """F1 against full depth: over its entities if it has those, and else as `metrics` counts it."""
        if not all("entities" in each for each in full):
            return self._f1(self._tallies(answers, [each["labels"] for each in full])[1].sum(axis=0))
        ours, theirs = (
            {(n, e["label"], e["start"], e["end"]) for n, answer in enumerate(side) for e in answer["entities"]}
            for side in (answers, full)
        )
        return 2 * len(ours & theirs) / (len(ours) + len(theirs)) if ours or theirs else 1.0

    def segment_labels(self, answer: Mapping[str, Any], target: list[str], segments: haltwise.Segments) -> list[str]:
        """Its tag, or the commonest of its places' tags."""
        if self.options.per == "segment":
            return _own(target, segments)
        held = [Counter[str]() for _ in segments.places]
        for segment, tag in zip(segments.ids.tolist(), target, strict=True):
            held[segment][tag] += 1
        return [max(tags, key=tags.__getitem__, default="") for tags in held]

    def find_regions(
        self, answer: Mapping[str, Any], target: list[str] | None, segments: haltwise.Segments
    ) -> list[tuple[str, Sequence[float]]]:
        """Each segment whose tag is not O, by the kind of entity that the tag names."""
        tags = self.segment_labels(answer, answer["labels"] if target is None else target, segments)
        pairs = zip(tags, segments.places.tolist(), strict=False)
        return [(re.sub(r"^[BIESLU]-", "", tag), place) for tag, place in pairs if tag not in ("O", "")]

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def _tallies(self, answers: _Answers, targets: Sequence[list[str]]) -> tuple[list[str], NDArray[np.float64]]:
        """For each example and class: twice the hits, and the things given plus the true ones."""
        find = (
            spans
            if self._decoder.has_spans
            else lambda tags: {(tag, place, place + 1) for place, tag in enumerate(tags)}
        )
        found = [(find(answer["labels"]), find(tags)) for answer, tags in zip(answers, targets, strict=True)]
        names = sorted({name for pair in found for things in pair for name, _, _ in things})
        columns, tallies = {name: index for index, name in enumerate(names)}, np.zeros((len(found), len(names), 2))
        for row, (given, true) in zip(tallies, found, strict=True):
            for thing in given | true:
                row[columns[thing[0]]] += (2, 2) if thing in given and thing in true else (0, 1)
        return names, tallies

    def _f1(self, total: NDArray[np.float64]) -> float:
        total = total.sum(axis=0, keepdims=True) if self._decoder.has_spans else total
        hits, things = total[total[:, 1] > 0].T
        return float((hits / things).mean()) if len(things) else 1.0


def _own(tags: _Row, segments: haltwise.Segments) -> _Row:
    """Of a whole text's tags, those of a window, or of a sample that was cut."""
    first = segments.wording.first if segments.wording else 0
    return tags[first : first + len(segments.places)]


def _is_span(tag: Any) -> bool:
    """As doccano and spaCy write one, or as Label Studio and Prodigy do."""
    match tag:
        case [int(), int(), str(), *_] | {"start": _} | {"start_offset": _}:
            return True
    return False


def _tags(target: Any) -> list[str]:
    listed = as_list(target)
    if listed is None and not isinstance(target, str):
        raise haltwise.HaltwiseError(f"tagging needs a list of labels for each input, but one has {str(target)[:60]}.")
    if listed and _is_span(listed[0]):
        raise haltwise.HaltwiseError(
            "these are spans of characters, but tagging takes a tag for each word. Export CoNLL or IOB tags."
        )
    if listed and isinstance(listed[0], list):
        raise haltwise.HaltwiseError("each tag is a row of numbers. If they are one-hot, give y.argmax(-1).")
    tags = [as_label(tag) for tag in (target.split() if listed is None else listed)]
    if _IGNORED in tags:
        raise haltwise.HaltwiseError(
            f"the tag {_IGNORED} usually marks a place to ignore, but every place needs a tag. "
            "Cut padding off, or give the places a tag of their own."
        )
    return tags
