"""Watches the executed depth: holds it to a target in training, and names its collapse afterwards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch

from haltwise.model.gate import Gate

_START = 0.3  # Of training. Until then the objectives warm up, and the depth says nothing.
_RATE = 50.0
_LARGEST_ERROR, _LARGEST_GAIN, _LARGEST_LOG = 0.4, 2.5, 6.0
_NEARLY_ALL = 0.99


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


def depth_collapse(shares: Sequence[float], min_steps: int, max_steps: int) -> str | None:
    """The collapse that these shares of tokens at depths 1, 2, ... show, and its remedy."""
    depth = max(range(len(shares)), key=shares.__getitem__) + 1
    if shares[depth - 1] < _NEARLY_ALL or min_steps == max_steps:
        return None
    nearly = "nearly " if shares[depth - 1] < 1 else ""
    if depth == max_steps:
        return f"{nearly}nothing halts before the cap. Train for longer, or raise halting.max_drop or halting.weight."
    if depth == min_steps:
        return (
            f"{nearly}everything halts at step {depth}. If quality is good, this data needs no more depth; "
            "if not, lower halting.weight or raise core.min_steps."
        )
    return (
        f"{nearly}every segment has the same depth, {depth}, so the gate only counts steps. "
        f"Run --steps {depth}, which is faster, or train for longer."
    )
