"""Every setting that is not a plugin's own."""

import re
from collections.abc import Iterator, Mapping
from datetime import timedelta
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.options import Component, Options

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


def _seconds(time: object) -> object:
    """Lightning's forms of a duration ("DD:HH:MM:SS", a timedelta or its keywords), and "90s", "10m" or "2h"."""
    if isinstance(time, dict):
        try:
            time = timedelta(**time)
        except TypeError as error:
            raise ValueError("its keys must be among days, hours, minutes and seconds") from error
    if isinstance(time, timedelta):
        return time.total_seconds()
    if isinstance(time, str):
        if match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smhd]?)", time):
            return float(match[1]) * _SECONDS[match[2] or "s"]
        if re.fullmatch(r"\d+(:\d+){1,3}", time):
            parts = reversed(time.split(":"))
            return sum(int(part) * unit for part, unit in zip(parts, _SECONDS.values(), strict=False))
        raise ValueError("write a time as 90s, 10m, 2h or DD:HH:MM:SS")
    return time


class Part(Options):
    """One of the modalities in a fused input."""

    modality: Component = Component()
    encoder: Component = Component()


class Halting(Options):
    objective: str = "supervised"
    options: dict[str, Any] = Field(default_factory=dict)
    weight: float | None = Field(default=None, ge=0)
    target_steps: float | None = Field(default=None, ge=1)
    sampled_depth: float = Field(default=0.0, ge=0, lt=1)
    gates: Literal["both", "segment", "input"] = "both"
    threshold: float | None = Field(default=None, ge=0, le=1)
    max_drop: float = Field(default=0.005, ge=0, le=1)
    choose_cap: bool = False


class Data(Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    reader: str | None = None
    options: dict[str, Any] = Field(default_factory=dict)
    input_column: str | tuple[str, str] | None = None
    target_column: str | tuple[str, ...] | None = None
    group_column: str | None = None
    validation_share: float = Field(default=0.1, gt=0, lt=0.5)
    test_share: float = Field(default=0.1, ge=0, lt=0.5)
    split_seed: int = 0
    weight: float = Field(default=1.0, gt=0)
    batch_size: int = Field(default=64, ge=1)
    batch_tokens: int = Field(default=8192, ge=1)
    workers: int = Field(default=0, ge=0)
    cache_mb: int = Field(default=64, ge=0)
    disk_cache_mb: int = Field(default=8192, ge=0)
    labels: Literal["given", "model"] = "given"
    class_names: bool = False


class Optimizer(Options):
    lr: float = Field(default=2e-3, gt=0)
    matrix_lr: float | None = Field(default=4e-3, gt=0)
    embedding_lr: float = Field(default=2e-2, gt=0)
    pretrained_lr: float = Field(default=1e-4, gt=0)
    weight_decay: float = Field(default=0.05, ge=0)
    warmup: float = Field(default=0.05, ge=0, lt=1)


class Trainer(Options):
    """The arguments of Lightning's Trainer. Those not named here pass through."""

    model_config = ConfigDict(extra="allow")
    max_epochs: int | None = Field(default=None, ge=1)
    max_steps: int | None = Field(default=None, ge=1)
    max_time: Annotated[Annotated[float, Field(gt=0)] | None, BeforeValidator(_seconds)] = None
    precision: Literal[32, "32", "32-true", "bf16-mixed", "16-mixed", "auto"] = "32-true"
    accelerator: str = "auto"
    devices: Annotated[int, Field(ge=1)] | Annotated[list[int], Field(min_length=1)] | Literal["auto", -1] = 1
    num_nodes: int = Field(default=1, ge=1)
    strategy: Literal["auto", "ddp"] = "auto"
    accumulate_grad_batches: int = Field(default=1, ge=1)
    limit_train_batches: Annotated[int, Field(ge=1)] | Annotated[float, Field(gt=0, le=1)] | None = None
    gradient_clip_val: float | None = Field(default=1.0, ge=0)


class Checkpoint(Options):
    every: Annotated[float, Field(ge=0), BeforeValidator(_seconds)] = 60


class Tracking(Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    uri: str | None = None
    experiment: str = Field(default="haltwise", min_length=1)


class Trace(Options):
    examples: int = Field(default=3, ge=0, le=20)
    curves: bool = True


class Fold(Options):
    blocks: int | None = Field(default=None, ge=1)
    fit_share: float = Field(default=0.3, ge=0, lt=1)
    weight: float = Field(default=1.0, ge=0)


class Config(Options):
    seed: int = Field(default=0, ge=0, lt=2**32)
    requires: tuple[str, ...] = ()
    init: str | None = None
    freeze: tuple[Literal["backbone", "encoder", "core", "exits", "gate", "head"], ...] = ()
    fold: Fold = Fold()
    task: Component = Component()
    modality: Component = Component()
    encoder: Component = Component()
    parts: dict[str, Part] = Field(default_factory=dict)
    core: CoreOptions = CoreOptions()
    block: Component = Component()
    stop_rule: Component = Component()
    halting: Halting = Halting()
    data: Data = Data()
    optimizer: Optimizer = Optimizer()
    trainer: Trainer = Trainer()
    checkpoint: Checkpoint = Checkpoint()
    tracking: Tracking = Tracking()
    trace: Trace = Trace()


def flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """By dotted keys."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value
