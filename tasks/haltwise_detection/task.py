"""Classes, boxes in the source's pixels, and mAP."""

import json
import os
import random
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import reduce
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch
from pydantic import Field
from torchvision.ops import box_area, clip_boxes_to_image

import haltwise
from haltwise_detection.head import DenseHead
from haltwise_detection.losses import Proposals, Truth
from haltwise_detection.pasting import Scene, pasted
from haltwise_detection.scoring import OVERLAPS, as_xywh, best_cut, disagreement, match
from haltwise_detection.targets import Box, Objects, Unlabelled, as_objects, in_pixels, tile_contents
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.boxes import BoxDecoder

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Answers = Sequence[Mapping[str, Any]]
_LEAST_IN_VIEW = 0.3  # Of an object that augmentation has pushed over the edge.
_SMALLEST_PLACES = 4
_DICT_KEYS = frozenset({"boxes", "labels", "iscrowd", "difficult", "area", "image_id"})
_COLLAPSED_MAP50 = 0.02
_CAPTION_SHARE = 0.05  # Of a picture's height.
_COLOURS = ("#0072b2", "#b34700", "#000000", "#882255", "#117733", "#332288")  # Apart for colour-blind readers too.


@final
class Detection(haltwise.Task):
    """Labelled boxes, from a dense head on every token."""

    metric = "map50"
    default_agreement = 0.95
    target_kind = "boxes"
    adjustable = BoxDecoder.adjustable
    formats = ("coco",)
    axes = 2
    risk_meaning = (
        "the share of the boxes in its two answers, from task.shown_score up, that have no partner in the other: "
        "one of the same class, with an IoU of 0.5"
    )

    class Options(BoxDecoder.Options):
        cells: int = Field(default=2, ge=1, le=8)
        """Each token proposes this many boxes across, and as many down."""
        paste: int = Field(default=0, ge=0, le=32)
        """In training, paste up to this many objects from other images into each. Rare classes are favoured."""

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> dict[str, Any]:
        width, height = sample.segments.bounds[1]
        return {"boxes": [[0.1 * width, 0.2 * height, 0.8 * width, 0.9 * height]], "labels": [index % 2]}

    def strata(self, targets: Sequence[Any]) -> list[str]:
        """Each image's rarest class, so that a cut leaves every class in training."""
        held = [{box.label for box in as_objects(target).boxes if not box.is_optional} for target in targets]
        images = Counter(label for labels in held for label in labels)
        return [min(sorted(labels), key=images.__getitem__, default="") for labels in held]

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        ids: dict[str, int | None] = {}
        for box in (box for example in examples for box in as_objects(example.target).boxes):
            if ids.setdefault(box.label, box.label_id) != box.label_id:
                haltwise.notice(f"the class {box.label!r} has several ids, and comes back as {ids[box.label]}.")
        if not ids:
            raise haltwise.HaltwiseError("no training image has a box. Check that the annotations were exported.")
        labels = sorted(ids)
        numbers = [number if ids[label] is None else ids[label] for number, label in enumerate(labels, start=1)]
        return {"labels": labels, "label_ids": numbers}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._labels: list[str] = state["labels"]
        self._label_ids: list[int] = state["label_ids"]
        self._indices = {label: index for index, label in enumerate(self._labels)}
        self._decoder = BoxDecoder(self.options, state)

    def head(self, dim: int) -> DenseHead:
        return DenseHead(dim, len(self._labels), cells=self.options.cells)

    def check(self, target: Any, sample: haltwise.Sample) -> Objects:
        if any(sample.segments.bounds[0]):
            raise haltwise.HaltwiseError("detection needs the whole image. Set modality.crop=null.")
        width, height = map(round, sample.segments.bounds[1])
        given = as_objects(target)
        objects = in_pixels(given, width, height)
        for key in sorted(map(str, target.keys() - _DICT_KEYS)) if isinstance(target, Mapping) else ():
            haltwise.notice(f"detection learns upright boxes, and no setting uses a target's {key!r}.")
        smallest = _SMALLEST_PLACES * max(sample.segments.scale)
        for box in objects.boxes:
            if max(as_xywh(box.corners)[2:]) < smallest:
                haltwise.notice(
                    f"a box is under {_SMALLEST_PLACES} pixels after scaling, and hard to find. See modality.size.",
                    where=box.where,
                )
            if box.label not in self._indices:
                with haltwise.checking(box.where) if box.where else nullcontext():
                    self._check_untrained(box, given)
        return objects

    def _check_untrained(self, box: Box, objects: Objects) -> None:
        """A class that the data set declares may just be rare. Any other is more likely misspelt."""
        for label, label_id in zip(self._labels, self._label_ids, strict=True):
            if label.casefold() == box.label.casefold() or label_id == box.label_id:
                raise haltwise.HaltwiseError(
                    f"the class {box.label!r} is not in the training split. It may be a new class, or {label!r}, which "
                    "has its id or its letters. Give it that name, or a name and an id of its own."
                )
        if box.label_id is None and box.label not in objects.declared_labels:
            raise haltwise.HaltwiseError(
                f"the class {box.label!r} is not in the training split. Correct it, or train with examples of it."
            )
        haltwise.notice(f"the class {box.label!r} has no box in training, so its objects count as missed.")

    def as_target(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        sure = sum(score >= 0.5 for score in answer["scores"])
        return {"boxes": answer["boxes"][:sure], "labels": answer["labels"][:sure]}

    def attach(self, target: Objects, sample: haltwise.Sample) -> haltwise.Sample:
        corners = torch.tensor([box.corners for box in target.boxes]).view(-1, 4)
        return replace(sample, boxes=corners / torch.tensor(sample.segments.scale * 2))

    def mix_examples(self, target: Objects, sample: haltwise.Sample, others: Iterator[Scene]) -> Scene:
        count = random.randint(0, self.options.paste) if self.options.paste else 0
        return reduce(pasted, islice(others, count), (target, sample))

    def encode(self, target: Objects, sample: haltwise.Sample) -> Truth:
        moved = (self.attach(target, sample) if sample.boxes is None else sample).boxes
        assert moved is not None
        boxes = clip_boxes_to_image(moved, tuple(sample.segments.ids.shape))
        labels = torch.tensor([self._indices.get(box.label, -1) for box in target.boxes], dtype=torch.long)
        is_optional = torch.tensor([box.is_optional for box in target.boxes], dtype=torch.bool)
        is_ignored, is_trained = is_optional | (box_area(boxes) <= _LEAST_IN_VIEW * box_area(moved)), labels >= 0
        return Truth(boxes[is_trained], labels[is_trained], is_ignored[is_trained])

    def decode(self, output: Proposals, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output.logits, output.boxes, output.centres, output.is_padding], batch))

    def metrics(self, answers: _Answers, targets: Sequence[Objects]) -> dict[str, float]:
        matches, once = match(answers, targets, self._labels, OVERLAPS.tolist()), np.ones(len(targets), np.int64)
        by_class = {label: found for label, each in matches.items() if (found := each.precisions(once)) is not None}
        overall = np.mean(list(by_class.values()), axis=0) if by_class else np.zeros(1)
        named = {"": overall} | {f"/{label}": found for label, found in by_class.items()}
        return {
            key: float(value)
            for suffix, found in named.items()
            for key, value in ((f"map50{suffix}", found[0]), (f"map{suffix}", found.mean()))
        }

    def resampler(self, answers: _Answers, targets: Sequence[Objects]) -> Callable[[Sequence[int]], float]:
        matches = match(answers, targets, self._labels, [0.5]).values()

        def map50(drawn: Sequence[int]) -> float:
            times = np.bincount(drawn, minlength=len(targets))
            found = [value[0] for each in matches if (value := each.precisions(times)) is not None]
            return float(np.mean(found)) if found else 0.0

        return map50

    def precision_curves(self, answers: _Answers, targets: Sequence[Objects]) -> dict[str, list[float]]:
        matches, once = match(answers, targets, self._labels, [0.5]), np.ones(len(targets), np.int64)
        return {label: found[0].tolist() for label, each in matches.items() if (found := each.curves(once)) is not None}

    def options_from_validation(self, answers: _Answers, targets: Sequence[Objects]) -> dict[str, float]:
        cut = best_cut(match(answers, targets, self._labels, [0.5]).values())
        return {} if cut is None else {"shown_score": round(cut, 3)}

    def diagnose(self, metrics: Mapping[str, float]) -> str | None:
        if metrics["map50"] < _COLLAPSED_MAP50:
            return (
                "AP stays at zero. See with `haltwise data check` that the boxes lie on their objects; then train for "
                "longer, or from --init auto; or raise modality.size if the objects are small."
            )
        return None

    def count(self, target: Objects) -> Mapping[str, int]:
        return Counter(box.label for box in target.boxes)

    def as_answer(self, target: Objects) -> Mapping[str, Any]:
        return {"boxes": [box.corners for box in target.boxes], "labels": [box.label for box in target.boxes]}

    def caption(self, answer: Mapping[str, Any]) -> str:
        return self._decoder.caption(answer)

    def is_correct(self, answer: Mapping[str, Any], target: Objects) -> bool:
        """Every object is found at `shown_score`, and nothing else is."""
        return (
            disagreement(
                self._decoder.shown(answer), [(box.label, box.corners) for box in target.boxes if not box.is_optional]
            )
            == 0
        )

    def risk(self, answer: Mapping[str, Any], full: Mapping[str, Any]) -> float:
        return disagreement(self._decoder.shown(answer), self._decoder.shown(full))

    def segment_labels(self, answer: Mapping[str, Any], target: Objects, segments: haltwise.Segments) -> list[str]:
        return tile_contents(target, segments.places.tolist())

    def find_regions(
        self, answer: Mapping[str, Any], target: Objects | None, segments: haltwise.Segments
    ) -> list[tuple[str, Sequence[float]]]:
        return self._decoder.shown(answer) if target is None else [(box.label, box.corners) for box in target.boxes]

    def draw(self, answer: Mapping[str, Any], axes: "Axes") -> None:
        from matplotlib.patches import Rectangle

        scores = answer.get("scores") or [None] * len(answer["boxes"])
        for corners, label, score in zip(answer["boxes"], answer["labels"], scores, strict=True):
            if score is None or score >= self.options.shown_score:
                (x, y, width, height), colour = as_xywh(corners), _COLOURS[self._indices.get(label, -1) % len(_COLOURS)]
                axes.add_patch(Rectangle((x, y), width, height, fill=False, edgecolor=colour, linewidth=1.5))
                tag = label[:30] if score is None else f"{label[:30]} {score:.2f}"
                plate = {"facecolor": colour, "linewidth": 0, "pad": 1}
                side = "bottom" if y > _CAPTION_SHARE * max(axes.get_ylim()) else "top"  # Or it would hide a small box.
                axes.text(x, y, tag, va=side, color="white", fontsize=7, bbox=plate, clip_on=True, parse_math=False)

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def write(self, format: str, examples: Sequence[haltwise.Example], answers: _Answers) -> str:
        results = [
            {
                "image_id": _image_id(example),
                "file_name": answer["input"],
                "category_id": _category_id(example, label, label_id),
                "category_name": label,
                "bbox": [round(value, 2) for value in as_xywh(corners)],
                "score": score,
            }
            for example, answer in zip(examples, answers, strict=True)
            for corners, label, label_id, score in zip(
                answer["boxes"], answer["labels"], answer["label_ids"], answer["scores"], strict=True
            )
        ]
        return json.dumps(results)


def _category_id(example: haltwise.Example, label: str, trained_id: int) -> int | None:
    """That of the annotation file which listed the image, where it has categories; else that of training."""
    ids = example.target.label_ids if isinstance(example.target, Unlabelled) else {}
    if ids and label not in ids:
        haltwise.notice(f"the annotations have no category {label!r}, so its boxes have the category_id -1.")
    return ids.get(label, -1) if ids else trained_id


def _image_id(example: haltwise.Example) -> str | int:
    """The annotations' own; else the file's stem, as a number if it is one, which is how COCO names its images."""
    if example.id is not None or not isinstance(example.source, os.PathLike):
        return example.where if example.id is None else example.id
    stem = Path(example.source).stem
    return int(stem) if stem.isdecimal() else stem
