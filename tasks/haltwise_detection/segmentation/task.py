"""Classes, masks in the source's pixels, and mIoU."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field
from torch import Tensor

import haltwise
from haltwise_detection.segmentation.classes import Census
from haltwise_detection.segmentation.head import Cells, MaskHead
from haltwise_detection.segmentation.targets import VOID, Truth, classes_of, regions_of
from haltwise_detection.targets import Objects
from haltwise_runtime.decoding.base import Output
from haltwise_runtime.decoding.masks import MaskDecoder, palette
from haltwise_runtime.masks import Mask, at_shape

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_Answers = Sequence[Mapping[str, Any]]
_SCORED_PIXELS = 2**20  # A larger mask is scored on an even sample of so many.
_ASPECT_SLACK = 0.02
_DRAWN_PX = 600


@final
class Segmentation(haltwise.Task):
    """A class for every pixel, from a dense head on every token."""

    metric = "miou"
    default_agreement = 0.95
    target_kind = "pixel_classes"
    only_modality = "image"
    axes = 2
    counted = "classes, by the images that have them"
    risk_meaning = "1 less the mean IoU of the classes in its two masks"
    _has_masks = True

    class Options(haltwise.Options):
        cells: int = Field(default=4, ge=1, le=16)
        """Each token answers for this many cells across, and as many down. Scores between them are interpolated."""
        ignore: int | str | None = "auto"
        """The value, colour or name of pixels that do not count. By default 255, among three or more class numbers."""

    options: Options

    def toy_target(self, index: int, sample: haltwise.Sample) -> NDArray[Any]:
        width, height = map(round, sample.segments.bounds[1])
        return np.tri(height, width, index, np.uint8)

    def fit(self, examples: Sequence[haltwise.Example]) -> dict[str, Any]:
        census = Census()
        for example in examples:
            with haltwise.checking(example.where):
                if isinstance(example.target, Objects):
                    census.add_outlined({box.label for box in example.target.boxes if box.outline})
                else:
                    census.add(regions_of(example.target, (0, 0)))
        if not census.pixels:
            raise haltwise.HaltwiseError("no training mask can be used.")
        return census.state(self.options.ignore)

    def restore(self, state: Mapping[str, Any]) -> None:
        self._labels: list[str] = state["labels"]
        self._indices: dict[str | None, int] = {label: index for index, label in enumerate(self._labels)}
        self._indices |= {alias: self._indices.get(label, VOID) for alias, label in state["aliases"].items()}
        self._indices |= dict.fromkeys((None, *state["ignored"]), VOID)
        self._background, self._decoder = state["background"], MaskDecoder(self.options, state)

    def head(self, dim: int) -> MaskHead:
        return MaskHead(dim, len(self._labels), cells=self.options.cells, background=self._background)

    def check(self, target: Any, sample: haltwise.Sample) -> Truth:
        if any(sample.segments.bounds[0]):
            raise haltwise.HaltwiseError("segmentation needs the whole image. Set modality.crop=null.")
        width, height = map(round, sample.segments.bounds[1])
        regions = regions_of(target, (height, width))
        rows, columns = target["mask"].shape if _is_answer(target) else regions.pixels.shape
        if abs(math.log(rows * width / (columns * height))) > _ASPECT_SLACK + 1 / min(rows, columns):
            why = "before its EXIF rotation" if (rows, columns) == (width, height) else "for another image"
            raise haltwise.HaltwiseError(
                f"the image is {width}x{height}, but its mask is {columns}x{rows}, perhaps drawn {why}. "
                "Export it again."
            )
        if (rows, columns) != (height, width):
            haltwise.notice("a mask of another size than its image was scaled to it.")
        if new := [name for name in regions.names if name not in self._indices]:
            haltwise.notice(f"no training mask has the class {new[0]!r}, so its pixels do not count.")
        share = min(1, math.sqrt(_SCORED_PIXELS / (width * height)))
        shape = math.ceil(height * share), math.ceil(width * share)
        return Truth.of(classes_of(regions, self._indices, shape), (height, width))

    def as_target(self, answer: Mapping[str, Any]) -> dict[str, Any]:
        return {"mask": answer["mask"], "labels": answer["labels"]}

    def attach(self, target: Truth, sample: haltwise.Sample) -> haltwise.Sample:
        counted_from_one = at_shape(target.classes, sample.segments.ids.shape) + np.uint8(1)  # VOID wraps round to 0.
        return replace(sample, mask=torch.from_numpy(counted_from_one))

    def encode(self, target: Truth, sample: haltwise.Sample) -> Tensor:
        moved = (self.attach(target, sample) if sample.mask is None else sample).mask
        assert moved is not None
        return moved.short() - 1

    def decode(self, output: Cells, batch: haltwise.Batch) -> list[dict[str, Any]]:
        return self._decoder.decode(Output.of([output.logits, output.positions, output.is_real], batch, output.stride))

    def _tables(self, answers: _Answers, targets: Sequence[Truth]) -> Iterator[NDArray[np.int64]]:
        """For each image, its pixels by their true class and their answer."""
        for answer, target in zip(answers, targets, strict=True):
            yield _table(target.classes, at_shape(answer["mask"], target.shape), len(self._labels))

    def metrics(self, answers: _Answers, targets: Sequence[Truth]) -> dict[str, float]:
        table = sum(self._tables(answers, targets), np.zeros((len(self._labels),) * 2, np.int64))
        shared, either = overlaps = _overlaps(table)
        return {
            "miou": _mean_iou(overlaps),
            "pixel_accuracy": float(shared.sum() / max(table.sum(), 1)),
            **{f"iou/{self._labels[index]}": float(shared[index] / either[index]) for index in either.nonzero()[0]},
        }

    def resampler(self, answers: _Answers, targets: Sequence[Truth]) -> Callable[[Sequence[int]], float]:
        overlaps = np.array(list(map(_overlaps, self._tables(answers, targets))))
        return lambda drawn: _mean_iou(overlaps[np.asarray(drawn)].sum(axis=0))

    def confusion_counts(self, answers: _Answers, targets: Sequence[Truth]) -> Counter[tuple[str, str]]:
        table, labels = sum(self._tables(answers, targets), np.zeros(1, np.int64)), self._labels
        return Counter({(labels[row], labels[column]): int(table[row, column]) for row, column in np.argwhere(table)})

    def diagnose(self, metrics: Mapping[str, float]) -> str | None:
        if sum(value > 0 for name, value in metrics.items() if name.startswith("iou/")) < 2:
            return (
                "only one class is ever found. See with `haltwise data check` that the masks lie on their images; "
                "then train for longer, or from --init auto."
            )
        return None

    def count(self, target: Truth) -> dict[str, int]:
        """Images, and not pixels."""
        return {self._labels[index]: 1 for index in np.unique(target.classes).tolist() if index != VOID}

    def as_answer(self, target: Truth) -> dict[str, Any]:
        shares = np.bincount((classes := target.classes).ravel(), minlength=VOID)[: len(self._labels)] / classes.size
        return {"mask": Mask(classes, target.source_shape), "labels": self._labels, "shares": shares.tolist()}

    def caption(self, answer: Mapping[str, Any]) -> str:
        return self._decoder.caption(answer)

    def summarise(self, answer: Mapping[str, Any]) -> list[str]:
        return self._decoder.summarise(answer)

    def is_correct(self, answer: Mapping[str, Any], target: Truth) -> None:
        return None

    def risk(self, answer: Mapping[str, Any], full: Mapping[str, Any]) -> float:
        theirs = full["mask"].classes
        return 1 - _mean_iou(_overlaps(_table(theirs, at_shape(answer["mask"], theirs.shape), len(self._labels))))

    def segment_labels(self, answer: Mapping[str, Any], target: Truth, segments: haltwise.Segments) -> list[str]:
        """The class that fills each, or else "boundary"."""
        held = (each.nonzero()[0] for each in self._counts(target.classes, segments))
        return [self._labels[each[0]] if len(each) == 1 else "boundary" if len(each) else "unknown" for each in held]

    def find_regions(
        self, answer: Mapping[str, Any], target: Truth | None, segments: haltwise.Segments
    ) -> list[tuple[str, Sequence[float]]]:
        """Each tile, by the class of most of its pixels, unless that is the background."""
        counts = self._counts(answer["mask"] if target is None else target.classes, segments)
        rows = zip(counts.argmax(axis=1), counts.sum(axis=1), segments.places.tolist(), strict=True)
        return [
            (self._labels[index], place) for index, is_known, place in rows if is_known and index != self._background
        ]

    def _counts(self, mask: Any, segments: haltwise.Segments) -> NDArray[np.int64]:
        """The pixels of each class in each segment."""
        size = max(len(segments.places), len(self._labels))
        return _table(at_shape(mask, segments.ids.shape), segments.ids.numpy(), size).T[: len(segments.places)]

    def draw(self, answer: Mapping[str, Any], axes: "Axes") -> None:
        from matplotlib.patches import Patch

        mask, colours = answer["mask"], np.zeros((VOID + 1, 4))
        height, width = mask.shape if isinstance(mask, Mask) else (len(mask), len(mask[0]))
        colours[: len(self._labels)] = np.c_[palette(len(self._labels) + 1)[1:] / 255, [0.35] * len(self._labels)]
        colours[self._background] = 0
        classes = at_shape(mask, (min(height, _DRAWN_PX), min(width, _DRAWN_PX)))
        axes.imshow(colours[classes], extent=(0, width, height, 0), interpolation="nearest", zorder=2)
        if shown := [index for index in np.unique(classes).tolist() if colours[index, 3]][:10]:
            places = np.linspace(0, width, classes.shape[1]), np.linspace(0, height, classes.shape[0])
            if min(classes.shape) > 1:  # An outline tells a class's tint from that of the depths beneath it.
                for index in shown:
                    axes.contour(*places, classes == index, [0.5], colors="white", linewidths=0.8, zorder=3)
            names = [self._labels[index][:30].replace("$", r"\$").lstrip("_") for index in shown]
            axes.legend(
                [Patch(color=tuple(colours[index, :3])) for index in shown], names, fontsize=7, loc="upper right"
            )


def _is_answer(target: Any) -> bool:
    return isinstance(target, Mapping) and isinstance(target.get("mask"), Mask)


def _table(truth: NDArray[Any], given: NDArray[Any], count: int) -> NDArray[np.int64]:
    is_known = truth != VOID
    pairs = truth[is_known].astype(np.int64) * count + given[is_known]
    return np.bincount(pairs, minlength=count**2).reshape(count, count)


def _overlaps(table: NDArray[np.int64]) -> NDArray[np.int64]:
    """The intersection and the union of each class."""
    return np.stack([table.diagonal(), table.sum(axis=0) + table.sum(axis=1) - table.diagonal()])


def _mean_iou(overlaps: NDArray[np.int64]) -> float:
    """Over the classes that are on either side."""
    shared, either = overlaps[:, overlaps[1] > 0]
    return float((shared / either).mean()) if len(either) else 0.0
