"""Average precision by COCO's rules. pycocotools matches the boxes once; any draw of the images is then quick."""

import contextlib
import io
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from scipy.optimize import linear_sum_assignment

from haltwise_detection.targets import Objects

OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)


@final
@dataclass(frozen=True)
class ClassMatches:
    """One class's detections over all images, best first."""

    images: NDArray[np.int64]
    scores: NDArray[np.float64]
    is_hit: NDArray[np.bool_]  # overlap, detection
    is_miss: NDArray[np.bool_]  # A detection in a crowd is neither.
    objects: NDArray[np.int64]  # In each image.

    def precisions(self, times_drawn: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """AP at each overlap, with each image counted so many times. `None` if those images have no such object."""
        return None if (curves := self.curves(times_drawn)) is None else curves.mean(axis=1)

    def curves(self, times_drawn: NDArray[np.int64]) -> NDArray[np.float64] | None:
        """The interpolated precision, by overlap and recall."""
        total = int(self.objects @ times_drawn)
        if total == 0:
            return None
        weights = times_drawn[self.images]
        hits, misses = (np.cumsum(flags * weights, axis=1) for flags in (self.is_hit, self.is_miss))
        precision = np.pad(hits / np.maximum(hits + misses, 1), ((0, 0), (0, 1)))  # 0 at a recall never reached.
        envelope = np.maximum.accumulate(precision[:, ::-1], axis=1)[:, ::-1]
        return np.array(
            [best[(found / total).searchsorted(_RECALLS)] for best, found in zip(envelope, hits, strict=True)]
        )


@final
class _Judge(COCOeval):  # type: ignore[misc]
    def computeIoU(self, image: int, label: int) -> Any:
        """As in VOC's devkit, a difficult object is excused like a crowd, but overlaps as any other object does."""
        truths = self._gts[image, label]
        found = sorted(self._dts[image, label], key=lambda each: -each["score"])[: self.params.maxDets[-1]]
        boxes = ([each["bbox"] for each in side] for side in (found, truths))
        return coco_mask.iou(*boxes, [int(each["is_region"]) for each in truths])


def match(
    answers: Sequence[Mapping[str, Any]], targets: Sequence[Objects], labels: Sequence[str], overlaps: Sequence[float]
) -> dict[str, ClassMatches]:
    labels = [*labels, *sorted({box.label for target in targets for box in target.boxes}.difference(labels))]
    ids = {label: index for index, label in enumerate(labels)}
    truths = [
        _annotation(image, ids[box.label], box.corners, iscrowd=int(box.is_optional), is_region=box.is_crowd)
        for image, target in enumerate(targets)
        for box in target.boxes
    ]
    found = [
        _annotation(image, ids[label], corners, score=score)
        for image, answer in enumerate(answers)
        for corners, label, score in zip(answer["boxes"], answer["labels"], answer["scores"], strict=True)
    ]
    with contextlib.redirect_stdout(io.StringIO()):
        judge = _Judge(*(_data_set(each, len(targets), len(labels)) for each in (truths, found)), "bbox")
        judge.params.iouThrs, judge.params.areaRng = np.array(overlaps), [[0, np.inf]]
        judge.evaluate()
    by_class: dict[str, list[Any]] = {}
    for judged in filter(None, judge.evalImgs):
        by_class.setdefault(labels[judged["category_id"]], []).append(judged)
    return {label: _gather(judged, len(targets)) for label, judged in by_class.items()}


def _gather(judged: Sequence[Mapping[str, Any]], image_count: int) -> ClassMatches:
    scores = np.array([score for each in judged for score in each["dtScores"]], np.float64)
    order = (-scores).argsort(kind="stable")
    is_matched, is_ignored = (
        np.hstack([each[key] for each in judged])[:, order] > 0 for key in ("dtMatches", "dtIgnore")
    )
    images, objects = [each["image_id"] for each in judged], np.zeros(image_count, np.int64)
    objects[images] = [np.count_nonzero(each["gtIgnore"] == 0) for each in judged]
    owners = np.repeat(images, [len(each["dtScores"]) for each in judged])[order]
    return ClassMatches(owners, scores[order], is_matched & ~is_ignored, ~is_matched & ~is_ignored, objects)


def best_cut(matches: Collection[ClassMatches]) -> float | None:
    """The score from which boxes have the highest F1 at the first overlap, halfway to the next. `None` with no hit."""
    if not any(each.is_hit[0].any() for each in matches):
        return None
    order = (-(scores := np.concatenate([each.scores for each in matches]))).argsort(kind="stable")
    hits = np.concatenate([each.is_hit[0] for each in matches])[order].cumsum()
    misses = np.concatenate([each.is_miss[0] for each in matches])[order].cumsum()
    last = int((hits / (hits + misses + sum(each.objects.sum() for each in matches))).argmax())
    return float(np.append(scores[order], np.float64(0))[last : last + 2].mean())


def as_xywh(corners: Sequence[float]) -> list[float]:
    x0, y0, x1, y1 = corners
    return [x0, y0, x1 - x0, y1 - y0]


def _annotation(image: int, label: int, corners: Sequence[float], **more: float) -> dict[str, Any]:
    box = as_xywh(corners)
    return {"image_id": image, "category_id": label, "bbox": box, "area": box[2] * box[3], **more}


def _data_set(annotations: Sequence[Mapping[str, Any]], images: int, labels: int) -> Any:
    data_set = COCO()
    data_set.dataset = {
        "images": [{"id": index} for index in range(images)],
        "categories": [{"id": index} for index in range(labels)],
        "annotations": [{**each, "id": number} for number, each in enumerate(annotations, start=1)],  # 0 is no match.
    }
    data_set.createIndex()
    return data_set


def disagreement(first: Sequence[tuple[str, Sequence[float]]], second: Sequence[tuple[str, Sequence[float]]]) -> float:
    """The share of all these labelled boxes that have no partner in the other list: its class, and an IoU of 0.5."""
    if not (first and second):
        return float(bool(first or second))
    overlaps = coco_mask.iou(
        *(np.array([as_xywh(box) for _, box in side], float) for side in (first, second)), [0] * len(second)
    )
    is_pair = (overlaps >= 0.5) & np.array([[ours == theirs for theirs, _ in second] for ours, _ in first])
    return float(1 - 2 * is_pair[linear_sum_assignment(is_pair, maximize=True)].sum() / (len(first) + len(second)))
