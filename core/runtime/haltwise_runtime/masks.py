"""A class for each pixel of an image."""

from dataclasses import dataclass
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

Classes = NDArray[np.uint8]  # row, column


@final
@dataclass(frozen=True, eq=False)
class Mask:
    """It is held at the model's resolution, and read at the source's."""

    classes: Classes
    shape: tuple[int, int]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(at_shape(self, self.shape), dtype)

    def tolist(self) -> list[list[int]]:
        """Rows that repeat are one list, so that a large photo's mask takes about a byte a pixel."""
        rows = at_shape(self, (len(self.classes), self.shape[1])).tolist()
        return [rows[each] for each in _nearest(len(rows), self.shape[0]).tolist()]


def at_shape(mask: Any, shape: tuple[int, ...]) -> NDArray[Any]:
    """A `Mask`, an array or a list of rows, scaled by the nearest pixel."""
    classes = mask.classes if isinstance(mask, Mask) else np.asarray(mask)
    return classes.take(_nearest(classes.shape[0], shape[0]), 0).take(_nearest(classes.shape[1], shape[1]), 1)


def _nearest(old: int, new: int) -> NDArray[np.int64]:
    return (2 * np.arange(new) + 1) * old // (2 * new)
