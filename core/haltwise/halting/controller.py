"""Moves the termination weight until the executed depth meets a target."""

import math
from dataclasses import dataclass
from typing import final

import torch

from haltwise.model.gate import Gate

_START = 0.3  # Of training. Until then the objectives warm up, and the depth says nothing.
_RATE = 50.0
_LARGEST_ERROR, _LARGEST_GAIN, _LARGEST_LOG = 0.4, 2.5, 6.0


@final
@dataclass
class DepthController:
    """Integrates the depth's error into the weight's logarithm. Its time is the share of the run, so any length suits.

    Depth answers to the weight late, and ACT has no gradient left once all halts at the first step. So the error also
    shifts the gate's bias at once, which holds the depth near the target while the weight catches up.
    """

    target: float
    _log_factor: float = 0.0
    _progress: float = _START

    @property
    def factor(self) -> float:
        return math.exp(self._log_factor)

    @property
    def state(self) -> list[float]:
        return [self._log_factor, self._progress]

    @state.setter
    def state(self, state: list[float]) -> None:
        self._log_factor, self._progress = state

    @torch.no_grad()
    def observe(self, mean_steps: float, progress: float, gate: Gate) -> None:
        if progress <= self._progress:
            return
        error = min(max(math.log(mean_steps / self.target), -_LARGEST_ERROR), _LARGEST_ERROR)
        moved = self._log_factor + error * min(_RATE * (progress - self._progress), _LARGEST_GAIN)
        self._log_factor, self._progress = min(max(moved, -_LARGEST_LOG), _LARGEST_LOG), progress
        for bias in (gate.segment_out.bias, gate.input_out.bias):
            bias.add_(error * bias.requires_grad)
