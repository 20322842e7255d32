"""A tag for every word, segment or place, and the entities that they make."""

import math
from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, final

import numpy as np

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import Decoder, Output, best_choices
from haltwise_runtime.decoding.entities import Tagged, Window, entities, mark_spans, stitched
from haltwise_runtime.pipeline import Answer
from haltwise_runtime.samples import Pieces, Segments

_SHOWN_RUNS = 30


@final
class TagDecoder(Decoder):
    class Options(base.Options):
        per: Literal["place", "segment"] = "place"
        """What a tag belongs to: each place, such as a time step, or each segment, such as a word."""
        first_token: bool = False
        """Read a segment's tag from its first token, as BERT's taggers do, rather than from the mean of them all."""

    options: Options

    def __init__(self, options: Options, state: Mapping[str, Any]) -> None:
        super().__init__(options, state)
        self.by_piece: bool = state.get("by_piece", False) and options.per == "segment" and options.first_token
        self.has_spans = mark_spans(self.labels)
        self._default_tag = "O" if "O" in self.labels else self.labels[int(np.argmax(state["counts"]))]

    def decode(self, output: Output) -> list[dict[str, Any]]:
        """The head answers for each segment, or for each token, which stands for the places that it covers."""
        (logits, is_real), per = output.arrays, "place" if self.by_piece else self.options.per
        counts, stride = [count_of(per, each) for each in output.segments], output.stride if per == "place" else 1
        if stride > 1 or max(counts) > logits.shape[1]:
            kept = np.minimum(units := np.arange(max(counts)) // stride, logits.shape[1] - 1)
            logits, is_real = logits[:, kept], is_real[:, kept] & (units == kept)
        rows = zip(output.segments, counts, *best_choices(logits), is_real.tolist(), strict=True)
        return [
            self._answer(segments, [self.labels[n] for n in ids[:count]], scores[:count], all(is_real[:count]))
            for segments, count, ids, scores, is_real in rows
        ]

    def _answer(self, segments: Segments, tags: list[str], scores: list[float], are_real: bool) -> dict[str, Any]:
        """From a tag and a score for each of the head's units."""
        answer: dict[str, Any] = {"labels": tags, "scores": scores}
        wording, count, by_place = segments.wording, len(segments.places), self.options.per == "place"
        if self.by_piece or not (by_place or are_real):
            # A tokenizer may drop a whole word, such as a zero-width space. The model then knows nothing of it.
            units = (
                leading_places(segments) if self.by_piece else {each: each for each in segments.ids.flatten().tolist()}
            )
            answer["labels"] = [tags[units[n]] if n in units else self._default_tag for n in range(count)]
            answer["scores"] = [scores[units[n]] if n in units else 0.0 for n in range(count)]
        if wording is None:
            return answer
        words = _words(segments, wording.text, answer, by_place=by_place)
        pieces = _pieces(wording.pieces, tags, scores) if self.by_piece and wording.pieces else []
        if wording.is_window:
            answer["_window"] = wording, Window(wording.first, words, pieces)
        return answer | self._entities(wording.text, pieces or words)

    def _entities(self, text: str, tagged: Sequence[Tagged]) -> dict[str, Any]:
        if self.by_piece and not self.has_spans and self._default_tag == "O":  # Kinds alone, as PER and ORG.
            return {"entities": entities(text, [e if e.tag == "O" else e._replace(tag=f"I-{e.tag}") for e in tagged])}
        return {"entities": entities(text, tagged)} if self.has_spans else {}

    def joins_for(self, modality: Any) -> bool:
        return bool(modality.has_words) and self.options.per == "segment"

    def join(self, answers: Sequence[Answer], spans: Sequence[tuple[float, float]]) -> dict[str, Any]:
        wording = answers[0]["_window"][0]
        words, pieces, shown = stitched([each["_window"][1] for each in answers])
        every = [words.get(number, Tagged(0, 0, self._default_tag, 0.0)) for number in range(wording.count)]
        answer = {"labels": [each.tag for each in every], "scores": [each.score for each in every], "_shown": shown}
        return answer | self._entities(wording.text, pieces or list(words.values()))

    def summarise(self, answer: Answer) -> list[str]:
        found = [f"{each['label']}={each['text']}" for each in answer.get("entities", ())]
        named = ["; ".join(found[:_SHOWN_RUNS]) + "; ..." * (len(found) > _SHOWN_RUNS)] if found else []
        if len(answer["labels"]) <= _SHOWN_RUNS:
            return [" ".join(answer["labels"]), *named]
        runs = [f"{label}*{len(list(run))}" for label, run in groupby(answer["labels"])]
        return [" ".join(runs[:_SHOWN_RUNS]) + " ..." * (len(runs) > _SHOWN_RUNS), *named]


def count_of(per: str, segments: Segments) -> int:
    """How many things there are to tag."""
    return len(segments.places) if per == "segment" else math.prod(segments.ids.shape)


def _pieces(pieces: Pieces, tags: Sequence[str], scores: Sequence[float]) -> list[Tagged]:
    """Each has its first token's tag."""
    found = list[Tagged]()
    for (start, end), begins, tag, score in zip(pieces.spans.tolist(), pieces.begins, tags, scores, strict=False):
        if begins:
            found.append(Tagged(start, end, tag, score))
        elif found and start >= 0:
            found[-1] = found[-1]._replace(end=end)
    return found


def _words(segments: Segments, text: str, answer: Answer, *, by_place: bool) -> list[Tagged]:
    """A tagged place stands for the characters of its segment."""
    spans = np.asarray(segments.places).astype(np.int64)
    places = (spans[np.asarray(segments.ids)] if by_place else spans).tolist()
    return [
        Tagged(end - len(text[start:end].lstrip()), end, tag, score)
        for (start, end), tag, score in zip(places, answer["labels"], answer["scores"], strict=True)
    ]


def leading_places(segments: Segments) -> dict[int, int]:
    """For each segment that has any, the place that answers for it."""
    ids, pieces = segments.ids.tolist(), segments.wording and segments.wording.pieces
    places = pieces.leads.nonzero()[0].tolist() if pieces else reversed(range(len(ids)))
    return {ids[place]: place for place in places}
