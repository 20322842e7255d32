"""How a model was saved to halt."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, final

from pydantic import Field, PositiveInt

from haltwise_runtime.architecture import MOST_WINDOW, CoreOptions, StoreKind
from haltwise_runtime.options import Component, Options
from haltwise_runtime.policy import HaltingPolicy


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
    merged: PositiveInt | None = None

    def changed(self, **changes: Any) -> "PolicyConfig":
        return self.model_copy(update=changes)

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_defaults=True)

    def build(self, core: CoreOptions, rule: Any) -> HaltingPolicy:
        return HaltingPolicy(
            rule=rule,
            threshold=self.threshold,
            max_steps=self.steps or core.max_steps,
            store=self.store or core.store,
            pinned=core.pinned,
            window=core.window if self.window is None else self.window,
            scale=self.scale,
            retry=self.retry,
            merged=core.merged and (self.merged or core.merged),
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
