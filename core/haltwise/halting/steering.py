"""Moves the termination weight until the executed depth meets a target."""

import math
from dataclasses import dataclass
from typing import final

_START = 0.3  # Of training. Until then the objectives warm up, and the depth says nothing.
_INTEGRAL, _PROPORTIONAL = 60.0, 2.0
_LARGEST_ERROR, _LARGEST_MOVE, _LARGEST_LOG = 0.4, 1.0, 7.0


@final
@dataclass
class Steering:
    """A PI controller on the weight's logarithm. It counts time in shares of the run, so it suits any length."""

    target: float
    _integral: float = 0.0
    _error: float = 0.0
    _progress: float = _START

    @property
    def factor(self) -> float:
        return math.exp(self._integral + _PROPORTIONAL * self._error)

    def observe(self, mean_steps: float, progress: float) -> None:
        if progress > self._progress:
            self._error = min(max(math.log(mean_steps / self.target), -_LARGEST_ERROR), _LARGEST_ERROR)
            move = self._error * min(_INTEGRAL * (progress - self._progress), _LARGEST_MOVE / _LARGEST_ERROR)
            self._integral, self._progress = min(max(self._integral + move, -_LARGEST_LOG), _LARGEST_LOG), progress
