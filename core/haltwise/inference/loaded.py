"""A model in memory, and where and in what precision it runs."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, final

import torch

from haltwise.config.schema import Config
from haltwise.data.discovery import read_request
from haltwise.inference.graphs import Graphs
from haltwise.inference.stepping import TorchStepper
from haltwise.interfaces.fusion import Fused
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.network import Network, StopRule
from haltwise.interfaces.objective import Objective
from haltwise.interfaces.reader import ReadRequest
from haltwise.interfaces.runner import Runner
from haltwise.interfaces.task import Task
from haltwise.registry.registry import Registry
from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.calibration import Calibration
from haltwise_runtime.errors import HaltwiseError, suggest
from haltwise_runtime.options import parse_options
from haltwise_runtime.pipeline import Pipeline, Stepper
from haltwise_runtime.policy import Finished, Outcome, Request
from haltwise_runtime.writing.mending import without_gaps

_AUTOCAST = {"32": None, "32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@final
@dataclass(frozen=True, kw_only=True)
class LoadedModel(Pipeline):
    """Everything that a model folder holds, but for its record of the splits. Only its weights ever change."""

    config: Config
    registry: Registry
    modality: Modality
    task: Task
    network: Network
    states: Mapping[str, Any]  # What the modality and the task learned from the training split.
    channels: tuple[int, ...] | None = None  # The shape that every training sample had at each place.
    calibration: Calibration = field(default_factory=Calibration)
    source: Mapping[str, Any] | None = None  # The pretrained `model` that it began as, and whether it `has_head`.
    autocast: torch.dtype | None = None
    graphs: Graphs | None = None  # Of an export, whose network then has no weights in its encoder and its blocks.

    @property
    def device(self) -> torch.device:
        return self.network.core._weight.device

    @property
    def core(self) -> CoreOptions:
        return self.config.core

    @property
    def names(self) -> dict[str, str | None]:
        return {"modality": self.config.modality.name, "task": self.config.task.name}

    @property
    def stop_rule(self) -> StopRule:
        return self.network.stop_rule

    @property
    def parts(self) -> Mapping[str, Modality]:
        return self.modality.parts if isinstance(self.modality, Fused) else {}

    @property
    def runner(self) -> Runner:
        return Runner(
            self.network,
            self.device,
            self.autocast,
            self.graphs and self.graphs.run,
            self.graphs and self.graphs.driver.stack,
        )

    @property
    def stepper(self) -> Stepper | None:
        return (self.graphs or TorchStepper(self.runner)) if self.task._is_one_pass else None

    def _with_task_options(self, changes: Mapping[str, Any]) -> "LoadedModel":
        task = type(self.task)(parse_options(self.task.Options, dict(self.task.options) | dict(changes)))
        task.restore(self.states["task"])
        return replace(self, task=task)

    @torch.inference_mode()
    def run(self, requests: Sequence[Request], targets: Sequence[Any] | None = None) -> list[Outcome]:
        """With checked `targets`, among which each request has its `place`, the outcomes have losses."""
        encoded = None if targets is None else {e: self.task.encode(targets[e.place], e.sample) for e in requests}
        return without_gaps(self, requests, partial(self.task.infer, self.runner, requests, encoded))

    @torch.inference_mode()
    def outcomes(self, finished: Finished) -> list[Outcome]:
        return self.runner.outcomes(finished, self.task.decode)

    @property
    def objective_class(self) -> type[Objective] | None:
        """That of its training, whose plugin need no longer be installed."""
        with suppress(HaltwiseError):
            found: type[Objective] = self.registry.find("objective", self.config.halting.objective).load()
            return found
        return None

    @property
    def read_request(self) -> ReadRequest:
        """To read data as training did, though its format and its headers may differ."""
        kinds = {name: [type(each)] for name, each in self.parts.items()}
        request = read_request(self.config.data, type(self.task), [type(self.modality)], kinds)
        is_paired = self.modality.takes_pairs and request.pair_columns
        pairs = tuple(dict.fromkeys([*request.pair_columns, *self.modality.pair_columns])) if is_paired else ()
        return replace(request, pair_columns=pairs, needs_pairs=self.modality.needs_pairs, is_training=False)


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, tried out; by default the machine's accelerator, or else the CPU."""
    return named_device(name) or torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")


def named_device(name: str | torch.device | None) -> torch.device | None:
    """`None` if the choice is left to us."""
    if name in (None, "auto"):
        return None
    try:
        device = torch.device(name or "")
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        cause = str(error).partition("\n")[0].partition(". ")[0]
        raise HaltwiseError(f"the device {str(name)!r} cannot be used here: {cause}. Try --device cpu.") from error
    return device


def autocast_dtype(precision: str) -> torch.dtype | None:
    if str(precision) not in _AUTOCAST:
        raise HaltwiseError(f"unknown precision {precision!r}. {suggest(str(precision), _AUTOCAST)}")
    return _AUTOCAST[str(precision)]
