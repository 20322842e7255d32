"""When each written token was said, from the decoder's cross-attention."""

from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.decoding.speech.transcript import Emitted
from haltwise_runtime.indexing import Indices
from haltwise_runtime.samples import Sample

_FRAME_S = 0.02
_PAUSE, _LONGEST_WORD, _USUAL_WORD = 15, 100, 40  # In frames.
_DB = 1 / 40  # Of a window's values.
_SMOOTHED = np.array([1, 2, 3, 2, 1], np.float32) / 9


@final
class Alignment:
    def __init__(self, attention: Sequence[NDArray[np.float32]], counts: Indices, window: Sample) -> None:
        """For each token and the end: its `attention` by head and key. Keys stand for `counts` frames."""
        places, idle = np.asarray(window.segments.places, np.float64), window.segments.idle
        has_padding = len(places) > 1 and idle is not None and idle[-1] == 1
        self._start, self._end = places[0, 0], places[-1 - has_padding, 1]
        frames = max(round((self._end - self._start) / _FRAME_S), 1)
        self._keys = keys = np.arange(len(counts)).repeat(counts)[:frames]
        self._weights = np.array(attention)[:, :, : keys[-1] + 1] / counts[: keys[-1] + 1].astype(np.float32)
        levels = np.asarray(window.values)[: 2 * frames : 2].max(axis=1)
        floor, peak = np.percentile(levels, [10, 99])
        self._is_loud = levels > np.clip(floor + 6 * _DB, peak - 35 * _DB, peak - 10 * _DB)

    @property
    def unheard_s(self) -> float:
        """The longest stretch of sound at which no token looks, not counting the pauses in it."""
        peaks = np.sort(self._keys.searchsorted(self._weights[:-1].mean(axis=1).argmax(axis=1)))
        sounded = np.append(0, self._is_loud.cumsum())
        return float(np.diff(sounded[[0, *peaks, -1]]).max() * _FRAME_S)

    def timed(self, words: Iterable[tuple[str, int]]) -> list[Emitted]:
        """Words, given with their numbers of tokens, by dynamic time warping (Radford et al., 2022)."""
        centred = self._weights - self._weights.mean(axis=0)
        scores = (centred / np.sqrt(np.square(centred).mean(axis=0) + 1e-20)).mean(axis=1)[:, self._keys]
        padded = np.pad(scores, ((0, 0), (len(_SMOOTHED) // 2,) * 2), "edge")
        starts = best_path(sum(weight * padded[:, at : at + scores.shape[1]] for at, weight in enumerate(_SMOOTHED)))
        found, at = list[Emitted](), 0
        for text, count in words:
            first, last = self._sounded(*starts[[at, at := at + count]].tolist())
            if last - first > _LONGEST_WORD:  # Music lies before a phrase, or after it.
                opens = not (found and found[-1].text[-1].isalnum())
                first, last = (last - _USUAL_WORD, last) if opens else (first, first + _USUAL_WORD)
            found.append(Emitted(text, *(float(min(self._start + _FRAME_S * e, self._end)) for e in (first, last))))
        return found

    def _sounded(self, first: int, last: int) -> tuple[int, int]:
        """The warping gives every frame to some word, which keeps only its longest sound between pauses."""
        if not len(loud := first + self._is_loud[first:last].nonzero()[0]):
            return first, last
        cuts = [0, *(np.diff(loud) > _PAUSE).nonzero()[0] + 1, len(loud)]
        start, end = max(pairwise(cuts), key=lambda each: each[1] - each[0])
        return int(loud[start]), int(loud[end - 1]) + 1


def best_path(scores: Any) -> Indices:
    """The column at which each row begins, on the path of the highest sum. A row may begin where the last ended."""
    sums = np.cumsum(scores, axis=1, dtype=np.float64)
    best, entries = sums[0], []
    for own, row in zip(scores[1:], sums[1:], strict=True):
        diagonal = np.append(-np.inf, best[:-1])
        gains = np.maximum(best, diagonal) + own - row  # Of beginning at each column.
        entries.append((gains, diagonal > best))
        best = np.maximum.accumulate(gains) + row
    starts, end = np.zeros(len(scores), np.int64), scores.shape[1] - 1
    for index, (gains, is_diagonal) in reversed(list(enumerate(entries, start=1))):
        starts[index] = start = gains[: end + 1].argmax()
        end = start - is_diagonal[start]
    return starts
