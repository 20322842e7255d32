"""Adaptive-depth Transformers, with halting that saves measured time.

Only the names in `__all__` are public. Each is imported on first use, so that `import haltwise` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haltwise.analysis.benchmark import bench
    from haltwise.analysis.evaluation import evaluate
    from haltwise.data.examples import Example, Excerpt
    from haltwise.data.problems import checking
    from haltwise.data.samples import Batch, Sample, Segments, tiles, windows
    from haltwise.data.textfiles import read_text
    from haltwise.deploy.predictor import Model, Prediction, load
    from haltwise.errors import HaltwiseError, Notice, notice
    from haltwise.extension.hooks import Register, hookimpl
    from haltwise.extension.modality import Encoder, Modality
    from haltwise.extension.objective import Losses, Objective
    from haltwise.extension.options import Options
    from haltwise.extension.reader import Reader, ReadRequest
    from haltwise.extension.task import Adequacy, Head, Task
    from haltwise.halting.network import Network
    from haltwise.model.gate import Gate
    from haltwise.model.recurrence import Core
    from haltwise.model.shape import CoreOptions
    from haltwise.model.tokens import Readout, Tokens
    from haltwise.training.checkup import check_data
    from haltwise.training.run import train

_HOMES = {
    "analysis.benchmark": "bench",
    "analysis.evaluation": "evaluate",
    "data.examples": "Example Excerpt",
    "data.problems": "checking",
    "data.samples": "Batch Sample Segments tiles windows",
    "data.textfiles": "read_text",
    "deploy.predictor": "Model Prediction load",
    "errors": "HaltwiseError Notice notice",
    "extension.hooks": "Register hookimpl",
    "extension.modality": "Encoder Modality",
    "extension.objective": "Losses Objective",
    "extension.options": "Options",
    "extension.reader": "Reader ReadRequest",
    "extension.task": "Adequacy Head Task",
    "halting.network": "Network",
    "model.gate": "Gate",
    "model.recurrence": "Core",
    "model.shape": "CoreOptions",
    "model.tokens": "Readout Tokens",
    "training.checkup": "check_data",
    "training.run": "train",
}

__all__ = [
    "Adequacy", "Batch", "Core", "CoreOptions", "Encoder", "Example", "Excerpt", "Gate", "HaltwiseError", "Head",
    "Losses", "Modality", "Model", "Network", "Notice", "Objective", "Options", "Prediction", "ReadRequest", "Reader",
    "Readout", "Register", "Sample", "Segments", "Task", "Tokens", "bench", "check_data", "checking", "evaluate",
    "hookimpl", "load", "notice", "read_text", "tiles", "train", "windows",
]  # fmt: skip


def __dir__() -> list[str]:
    return __all__


def _import(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names.split():
            globals()[name] = value = getattr(importlib.import_module(f"haltwise.{home}"), name)
            return value
    raise AttributeError(f"module 'haltwise' has no attribute {name!r}")


if not TYPE_CHECKING:  # Hidden from type checkers, which would otherwise accept any misspelt name.
    __getattr__ = _import
