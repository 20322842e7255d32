"""Arrays as a modality: which axis is time, and each channel's statistics."""

import statistics
from collections.abc import Sequence
from typing import Any, Literal, final

import numpy as np
from numpy.typing import NDArray

import haltwise
from haltwise_runtime.preprocessing.array import ArrayPreprocessor

_FITTED_ARRAYS = 2000


@final
class Array(haltwise.NumpyModality):
    """Arrays and .npy files of shape (time,) or (time, channel), where no other modality claims them."""

    Preprocessor = ArrayPreprocessor
    default_encoder = "array_conv"
    is_fallback = True

    class Options(ArrayPreprocessor.Options):
        channel_axis: Literal[0, 1] | None = None
        """By default the axis whose length never varies, and of two such, the shorter."""

    options: Options
    preprocessor: ArrayPreprocessor

    @classmethod
    def recognises(cls, source: object) -> bool:
        is_numbers = isinstance(source, list) and len(source) > 2 and not isinstance(source[0], str)
        return is_numbers or super().recognises(source)

    def toy_sources(self) -> list[NDArray[Any]]:
        channels = len(self.preprocessor.mean)
        series = (np.random.default_rng(index).normal(size=(9 + 3 * index, channels)) for index in range(8))
        return [each if self.preprocessor.axis else each.T for each in series]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        arrays = [self.decode(source) for source in sources[:: 1 + len(sources) // _FITTED_ARRAYS]]
        axis = _channel_axis(arrays) if self.options.channel_axis is None else self.options.channel_axis
        channels = statistics.mode(each.shape[axis] for each in arrays)
        series = [each if axis else each.T for each in arrays if each.shape[axis] == channels]
        places = sum(map(len, series))
        mean = sum(each.sum(axis=0, dtype=np.float64) for each in series) / places
        deviation = np.sqrt(sum(np.square(each - mean).sum(axis=0) for each in series) / places)
        return {
            "channel_axis": axis,
            "length": statistics.median_low(map(len, series)),
            "mean": np.asarray(mean).tolist(),
            "deviation": np.where(deviation > 0, deviation, 1).tolist(),
        }

    def encoder_options(self) -> dict[str, Any]:
        return {"channels": len(self.preprocessor.mean), "length": self.preprocessor.length}


def _channel_axis(arrays: Sequence[NDArray[Any]]) -> int:
    heights, widths = ({each.shape[axis] for each in arrays} for axis in (0, 1))
    if len(heights) > 1 or max(heights) >= max(widths) or len(arrays) == 1:
        return 1
    haltwise.notice(
        "these arrays are read as (channel, time). If they are (time, channel), set modality.channel_axis=1."
    )
    return 0
