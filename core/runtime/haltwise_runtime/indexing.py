"""Indices into sequences that lie end to end in flat rows."""

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Flags = NDArray[np.bool_]

_VISIBLE, _HIDDEN = np.float32(0), np.float32(-np.inf)


class PaddedIndex:
    """Sequences that lie end to end in flat rows, and the way to a padded batch of them and back."""

    def __init__(self, lengths: Indices, starts: Indices | None = None) -> None:
        """Give `starts` for sequences that have gaps between them."""
        counts = lengths.tolist()
        self.lengths, self.width = lengths, max(counts)
        self.is_even = starts is None and min(counts) == self.width
        self._starts = starts
        self._is_real: Flags | None = None
        self._rows: Indices | None = None

    @property
    def cu_seqlens(self) -> Indices:
        return np.concatenate([[0], self.lengths.cumsum()])

    @property
    def is_real(self) -> Flags:
        if self._is_real is None:
            self._is_real = np.arange(self.width) < self.lengths[:, None]
        return self._is_real

    @property
    def rows(self) -> Indices:
        """The row in each cell. Padding repeats its sequence's first, which saves zeroing it."""
        if self._rows is None:
            starts = starts_of(self.lengths) if self._starts is None else self._starts
            self._rows = starts[:, None] + np.arange(self.width) * self.is_real
        return self._rows

    @property
    def cells(self) -> Indices:
        """The place of each row in the flattened batch."""
        return self.is_real.ravel().nonzero()[0]


def starts_of(lengths: Indices) -> Indices:
    starts: Indices = lengths.cumsum() - lengths
    return starts


def as_bias(is_visible: Flags) -> NDArray[np.float32]:
    """What to add to attention's scores."""
    return np.where(is_visible, _VISIBLE, _HIDDEN)
