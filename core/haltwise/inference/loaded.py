"""A model in memory, and where and in what precision it runs."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Annotated, Any, Literal, final

import torch
from pydantic import Field, PositiveInt

from haltwise.config.schema import Component, Config
from haltwise.data.discovery import read_request
from haltwise.data.store import Input, read_input
from haltwise.engine.driver import Driver
from haltwise.errors import HaltwiseError, notice, suggest
from haltwise.interfaces.fusion import Fused
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.network import Network, StopRule
from haltwise.interfaces.options import Options
from haltwise.interfaces.policy import HaltingPolicy
from haltwise.interfaces.reader import ReadRequest
from haltwise.interfaces.runner import Runner
from haltwise.interfaces.samples import Sample, check_values
from haltwise.interfaces.task import Task
from haltwise.model.options import MOST_WINDOW, CoreOptions, StoreKind
from haltwise.registry.registry import Registry

_AUTOCAST = {"32": None, "32-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


@final
class PolicyConfig(Options):
    """A halting policy as JSON. What it leaves out is as the model's config has it."""

    stop_rule: Component | None = None
    threshold: float | None = Field(default=None, ge=0, le=1)
    steps: PositiveInt | None = None
    store: StoreKind | None = None
    window: Annotated[int, Field(ge=0, le=MOST_WINDOW)] | Literal["input"] | None = None
    scale: float = Field(default=1.0, gt=0, le=1)
    retry: float | None = Field(default=None, ge=0)

    def changed(self, **changes: Any) -> "PolicyConfig":
        return self.model_copy(update=changes)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def build(self, core: CoreOptions, rule: StopRule) -> HaltingPolicy:
        return HaltingPolicy(
            rule=rule,
            threshold=self.threshold,
            max_steps=self.steps or core.max_steps,
            store=self.store or core.store,
            pinned=core.pinned,
            window=core.window if self.window is None else self.window,
            scale=self.scale,
            retry=self.retry,
        )


@final
@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What was chosen after training, and on what evidence."""

    threshold: float | None = None  # None for a model that does not halt.
    steps: int | None = None  # A fixed depth that the user saved. By default it runs in place of halting.
    scale: float = 1.0  # The resolution of any fixed depth.
    policy: PolicyConfig = field(default_factory=PolicyConfig)  # The rest of how it halts, if that was searched for.
    has_gate: bool = True  # Whether training taught the gate anything.
    validation: Mapping[str, Any] = field(default_factory=dict)
    report: Mapping[str, Any] = field(default_factory=dict)  # What `calibrate` last returned.


@final
@dataclass(frozen=True, kw_only=True)
class LoadedModel:
    """Everything that a model folder holds, but for its record of the splits. Only its weights ever change."""

    config: Config
    registry: Registry
    modality: Modality
    task: Task
    network: Network
    states: Mapping[str, Any]  # What the modality and the task learned from the training split.
    channels: tuple[int, ...] | None = None  # The shape that every training sample had at each place.
    calibration: Calibration = Calibration()
    source: Mapping[str, Any] | None = None  # The pretrained `model` that it began as, and whether it `has_head`.
    autocast: torch.dtype | None = None
    driver: Driver | None = None  # Of an export, whose network then has no weights in its encoder and its blocks.

    @property
    def device(self) -> torch.device:
        return self.network.core._weight.device

    @property
    def runner(self) -> Runner:
        return Runner(self.network, self.device, self.autocast, None if self.driver is None else self.driver.run)

    @property
    def read_request(self) -> ReadRequest:
        """To read data as training did, though its format and its headers may differ."""
        parts = self.modality.parts if isinstance(self.modality, Fused) else {}
        kinds = {name: [type(each)] for name, each in parts.items()}
        return replace(read_request(self.config.data, type(self.task), [type(self.modality)], kinds), is_training=False)

    def read(self, source: Any) -> Input:
        """A checked sample, or the windows of a long input."""
        if isinstance(item := read_input(self.modality, self.task, source), Sample):
            check_values(item, self.channels)
        return item

    @cached_property
    def halting(self) -> HaltingPolicy:
        """Under its own rule, threshold and cap, even where a fixed depth has been saved."""
        return self.calibration.policy.build(self.config.core, self.network.stop_rule).at(self.calibration.threshold)

    @property
    def policy(self) -> HaltingPolicy:
        """What it was saved with."""
        return self.policy_for(None, None)

    def policy_for(self, threshold: float | None, steps: int | None) -> HaltingPolicy:
        """The user's choice, checked."""
        cap = self.config.core.max_steps
        if threshold is not None and steps is not None:
            raise HaltwiseError("give either a threshold or a number of steps, not both.")
        if (steps := self.calibration.steps if threshold is None and steps is None else steps) is not None:
            if not isinstance(steps, int) or steps < 1:
                raise HaltwiseError(f"steps is {steps!r}; it must be a whole number of at least 1.")
            if steps > cap and not self.config.core.schedule:
                notice(f"running {steps} steps, but the model was trained for at most {cap}: quality may fall.")
            return self.halting.fixed(steps, self.calibration.scale)
        if threshold is None:
            return self.halting
        if not 0 <= threshold <= 1:
            raise HaltwiseError(f"the threshold is {threshold!r}; it must be between 0 and 1.")
        if self.calibration.threshold is None and threshold < 1:
            raise HaltwiseError("this model runs at a fixed depth, so it has no threshold. Give steps instead.")
        return self.halting.at(threshold)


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
