"""Reads an array as a sequence of standardised channels."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, final

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from haltwise_runtime import options as base
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.numpyfiles import read_array
from haltwise_runtime.preprocessing.base import Preprocessor
from haltwise_runtime.samples import Sample, windows

_SEGMENTS = 8


@final
class ArrayPreprocessor(Preprocessor):
    suffixes = (".npy",)
    adjustable = ("max_length",)

    class Options(base.Options):
        segment: Literal["auto", "input"] | Annotated[int, Field(ge=1)] = "auto"
        """What halts together: an eighth of the usual length, the whole input, or this many places."""
        max_length: int = Field(default=100_000, ge=1)
        """A longer input is refused."""

    options: Options
    axis, mean = 1, np.zeros(2)

    def restore(self, state: Mapping[str, Any]) -> None:
        self.axis, self.length = state["channel_axis"], state["length"]
        self.mean, self._deviation = np.array(state["mean"]), np.array(state["deviation"])
        sizes: dict[object, int | None] = {
            "auto": 2 ** max(0, round(math.log2(self.length / _SEGMENTS))),
            "input": None,
        }
        self._segment: Any = sizes.get(self.options.segment, self.options.segment)

    def decode(self, source: Any) -> NDArray[Any]:
        array = read_array(source)
        if array.ndim > 2 or array.size == 0:
            raise HaltwiseError(
                f"this array has shape {array.shape}, but one input is (time,) or (time, channel). "
                "For a file of many inputs, use --data or --from."
            )
        if max(array.shape) > self.options.max_length:
            raise HaltwiseError(f"this input is longer than modality.max_length, {self.options.max_length:,}.")
        if not np.isfinite(array).all():
            raise HaltwiseError("this input holds NaN or infinite values. Fill them in, or leave it out.")
        return array.reshape(len(array), -1)

    def read(self, source: Any) -> Sample:
        array = self.decode(source)
        series = array if self.axis or array.shape[1] == len(self.mean) == 1 else array.T
        if series.shape[1] != len(self.mean):
            raise HaltwiseError(
                f"this input has {series.shape[1]} channels, but the training inputs have {len(self.mean)}."
            )
        values = ((series - self.mean) / self._deviation).astype(np.float32)
        return Sample(values, windows(len(values), self._segment, "sample"))
