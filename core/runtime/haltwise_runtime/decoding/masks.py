"""From the scores of a dense head's cells to a class for each of the source's pixels."""

import colorsys
import io
from collections.abc import Mapping
from functools import partial
from typing import Any, final

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from haltwise_runtime.decoding.base import Decoder, Output
from haltwise_runtime.masks import Mask
from haltwise_runtime.pipeline import Answer
from haltwise_runtime.samples import Segments

_SHOWN_CLASSES = 8
_GOLDEN = 0.618  # Hues that are this far apart never repeat.


def palette(count: int) -> NDArray[np.uint8]:
    """A colour for each class. The first, which is usually the background, is black."""
    colours = [colorsys.hsv_to_rgb(index * _GOLDEN % 1, 0.85, 1 - index % 2 / 4) for index in range(count - 1)]
    return np.asarray(255 * np.array([(0, 0, 0), *colours]), np.uint8)


def as_png(answer: Answer) -> bytes:
    """Its palette's indices are the classes."""
    image = PIL.Image.fromarray(np.asarray(answer["mask"], np.uint8))
    image.putpalette(palette(len(answer["labels"])).tobytes())
    image.save(content := io.BytesIO(), "png")
    return content.getvalue()


@final
class MaskDecoder(Decoder):
    _has_masks = True

    def decode(self, output: Output) -> list[dict[str, Any]]:
        return list(map(partial(self._answer, stride=output.stride), *output.arrays, output.segments))

    def _answer(
        self, logits: NDArray[Any], positions: NDArray[Any], is_real: NDArray[Any], segments: Segments, stride: int
    ) -> dict[str, Any]:
        """`logits` are by token, row and column of its cells, and class."""
        (rows, columns), cells = positions[is_real].astype(np.int64).T, logits.shape[1]
        grid = np.zeros((rows.max() + 1, columns.max() + 1, *logits.shape[1:]), np.float32)
        grid[rows, columns] = logits[is_real]
        grid = grid.transpose(4, 0, 2, 1, 3).reshape(len(self.labels), len(grid) * cells, -1)
        (height, width), winners = segments.ids.shape, np.unique(grid.argmax(axis=0)).astype(np.uint8)
        box = 0, 0, min(width * cells / stride, grid.shape[2]), min(height * cells / stride, grid.shape[1])
        scaled = [
            PIL.Image.fromarray(grid[each]).resize((width, height), PIL.Image.Resampling.BILINEAR, box)
            for each in winners
        ]
        classes, (across, down) = winners[np.argmax(np.array(scaled), axis=0)], segments.bounds[1]
        shares = np.bincount(classes.ravel(), minlength=len(self.labels)) / classes.size
        mask = Mask(classes, (round(down), round(across)))
        return {"mask": mask, "labels": list(self.labels), "shares": shares.round(5).tolist()}

    def caption(self, answer: Mapping[str, Any]) -> str:
        largest = sorted(zip(answer["shares"], answer["labels"], strict=True), reverse=True)[:_SHOWN_CLASSES]
        return ", ".join(f"{share:.1%} {label}" for share, label in largest if share)

    def summarise(self, answer: Answer) -> list[str]:
        return [self.caption(answer)]
