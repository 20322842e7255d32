"""From a dense head's proposals to boxes in the source's pixels."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.decoding.base import Decoder, Output, sigmoid
from haltwise_runtime.pipeline import Answer
from haltwise_runtime.samples import Segments

_CANDIDATES_A_BOX = 10
_THINNEST_PX = 0.02  # A thinner box would have no area once its corners are rounded.
_COMPARED_AT_ONCE = 64


@final
class BoxDecoder(Decoder):
    adjustable = ("min_score", "max_overlap", "max_boxes", "shown_score")

    class Options(base.Options):
        min_score: float = Field(default=0.05, ge=0, le=1)
        """Boxes that score less are left out. Low suits mAP; about 0.4 suits counting."""
        max_overlap: float = Field(default=0.5, ge=0, le=1)
        """Of two boxes of a class with a higher IoU than this, the better is kept."""
        max_boxes: int = Field(default=100, ge=1)
        """For each image."""
        shown_score: float = Field(default=0.4, ge=0, le=1)
        """Boxes that score less are not drawn, or counted in plain output or a guarantee. Training chooses it."""

    options: Options

    def __init__(self, options: Options, state: Mapping[str, Any]) -> None:
        super().__init__(options, state)
        self._label_ids: list[int] = state["label_ids"]

    def decode(self, output: Output) -> list[dict[str, Any]]:
        logits, boxes, _, is_padding = output.arrays
        scores = np.where(is_padding[..., None], np.float32(-1), sigmoid(logits))
        return [self._answer(*each) for each in zip(scores, boxes, output.segments, strict=True)]

    def _answer(self, scores: NDArray[Any], boxes: NDArray[Any], segments: Segments) -> dict[str, Any]:
        options, classes, scores = self.options, scores.shape[1], scores.ravel()
        places = np.flatnonzero(scores >= options.min_score)
        places = places[(-scores[places]).argsort(kind="stable")[: _CANDIDATES_A_BOX * options.max_boxes]]
        sides = np.array([round(each) for each in segments.bounds[1]] * 2, np.float32)
        boxes = (boxes[places // classes] * np.array(segments.scale * 2, np.float32)).clip(0, sides)
        is_sound = (boxes[:, 2:] - boxes[:, :2]).min(axis=1) > _THINNEST_PX
        places, boxes = places[is_sound], boxes[is_sound]
        kept = unsuppressed(boxes, places % classes, options.max_overlap, options.max_boxes)
        indices = (places[kept] % classes).tolist()
        return {
            "boxes": boxes[kept].astype(np.float64).round(2).tolist(),
            "labels": [self.labels[index] for index in indices],
            "label_ids": [self._label_ids[index] for index in indices],
            "scores": scores[places[kept]].tolist(),
        }

    def shown(self, answer: Answer) -> list[tuple[str, Sequence[float]]]:
        scores = answer.get("scores") or [1] * len(answer["boxes"])
        found = zip(answer["labels"], answer["boxes"], scores, strict=True)
        return [(label, corners) for label, corners, score in found if score >= self.options.shown_score]

    def caption(self, answer: Answer) -> str:
        counts = Counter(label for label, _ in self.shown(answer))
        return ", ".join(f"{count} {label}" for label, count in counts.most_common()) or "nothing"

    def summarise(self, answer: Answer) -> list[str]:
        return [self.caption(answer)]


def unsuppressed(boxes: NDArray[Any], labels: NDArray[Any], max_overlap: float, limit: int) -> list[int]:
    """Non-maximum suppression within each class, of boxes that come best first."""
    kept, left = list[int](), np.arange(len(boxes))
    while len(left) and len(kept) < limit:
        some, is_gone = left[:_COMPARED_AT_ONCE], np.zeros(len(left), np.bool_)
        clashes = (_overlaps(boxes[some], boxes[left]) > max_overlap) & (labels[some, None] == labels[left])
        for place, (index, row) in enumerate(zip(some.tolist(), clashes, strict=True)):
            if not is_gone[place]:
                kept.append(index)
                is_gone |= row
        left = left[len(some) :][~is_gone[len(some) :]]
    return kept[:limit]


def _overlaps(some: NDArray[Any], others: NDArray[Any]) -> NDArray[Any]:
    """The IoU of each pair."""
    (x0, y0, x1, y1), (u0, v0, u1, v1) = some.T[..., None], others.T.copy()
    width, height = np.minimum(x1, u1) - np.maximum(x0, u0), np.minimum(y1, v1) - np.maximum(y0, v0)
    shared = np.maximum(width, 0, out=width) * np.maximum(height, 0, out=height)
    return np.asarray(shared / ((x1 - x0) * (y1 - y0) + (u1 - u0) * (v1 - v0) - shared))
