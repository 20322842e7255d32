"""Reads an array as a sequence of standardised channels."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, final

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import Field

import haltwise

_FITTED_ARRAYS = 2000
_SEGMENTS = 8


@final
class Array(haltwise.Modality):
    """Arrays and .npy files of shape (time,) or (time, channel), where no other modality claims them."""

    default_encoder = "array_conv"
    suffixes = (".npy",)
    is_fallback = True
    adjustable = ("max_length",)

    class Options(haltwise.Options):
        channel_axis: Literal[0, 1] | None = None
        """By default the axis whose length never varies, and of two such, the shorter."""
        segment: Literal["auto", "input"] | Annotated[int, Field(ge=1)] = "auto"
        """What halts together: an eighth of the usual length, the whole input, or this many places."""
        max_length: int = Field(default=100_000, ge=1)
        """A longer input is refused."""

    options: Options
    _axis, _mean = 1, np.zeros(2)

    @classmethod
    def recognises(cls, source: object) -> bool:
        is_numbers = isinstance(source, list) and len(source) > 2 and not isinstance(source[0], str)
        return is_numbers or super().recognises(source)

    def toy_sources(self) -> list[NDArray[Any]]:
        series = (np.random.default_rng(index).normal(size=(9 + 3 * index, len(self._mean))) for index in range(8))
        return [each if self._axis else each.T for each in series]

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

    def restore(self, state: Mapping[str, Any]) -> None:
        self._axis, self._length = state["channel_axis"], state["length"]
        self._mean, self._deviation = np.array(state["mean"]), np.array(state["deviation"])
        sizes: dict[object, int | None] = {
            "auto": 2 ** max(0, round(math.log2(self._length / _SEGMENTS))),
            "input": None,
        }
        self._segment: Any = sizes.get(self.options.segment, self.options.segment)

    def encoder_options(self) -> dict[str, Any]:
        return {"channels": len(self._mean), "length": self._length}

    def decode(self, source: Any) -> NDArray[Any]:
        array = haltwise.read_array(source)
        if array.ndim > 2 or array.size == 0:
            raise haltwise.HaltwiseError(
                f"this array has shape {array.shape}, but one input is (time,) or (time, channel). "
                "For a file of many inputs, use --data or --from."
            )
        if max(array.shape) > self.options.max_length:
            raise haltwise.HaltwiseError(f"this input is longer than modality.max_length, {self.options.max_length:,}.")
        if not np.isfinite(array).all():
            raise haltwise.HaltwiseError("this input holds NaN or infinite values. Fill them in, or leave it out.")
        return array.reshape(len(array), -1)

    def read(self, source: Any) -> haltwise.Sample:
        array = self.decode(source)
        series = array if self._axis or array.shape[1] == len(self._mean) == 1 else array.T
        if series.shape[1] != len(self._mean):
            raise haltwise.HaltwiseError(
                f"this input has {series.shape[1]} channels, but the training inputs have {len(self._mean)}."
            )
        values = torch.from_numpy(((series - self._mean) / self._deviation).astype(np.float32))
        return haltwise.Sample(values, haltwise.windows(len(values), self._segment, "sample"))


def _channel_axis(arrays: Sequence[NDArray[Any]]) -> int:
    heights, widths = ({each.shape[axis] for each in arrays} for axis in (0, 1))
    if len(heights) > 1 or max(heights) >= max(widths) or len(arrays) == 1:
        return 1
    haltwise.notice(
        "these arrays are read as (channel, time). If they are (time, channel), set modality.channel_axis=1."
    )
    return 0
