"""Adaptive-depth Transformers, with halting that saves measured time.

Only the names in `__all__` are public. Each is imported on first use, so that `import haltwise` costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from haltwise.analysis.calibration import calibrate
    from haltwise.analysis.evaluation import evaluate
    from haltwise.analysis.tracing import trace
    from haltwise.benchmark.rows import bench
    from haltwise.data.cells import read_list
    from haltwise.data.examples import Example, Excerpt
    from haltwise.data.numpyfiles import read_array
    from haltwise.data.problems import checking
    from haltwise.data.samples import Batch, Sample, Segments, stretches, tiles, windows
    from haltwise.data.textfiles import read_text
    from haltwise.deploy.conversion import convert
    from haltwise.deploy.predictor import Model, Prediction, load
    from haltwise.errors import HaltwiseError, Notice, notice
    from haltwise.exporting.run import export
    from haltwise.extension.family import Conversion, Family, Outputs
    from haltwise.extension.hooks import Register, hookimpl
    from haltwise.extension.modality import Encoder, Modality
    from haltwise.extension.objective import Losses, Objective
    from haltwise.extension.options import Options
    from haltwise.extension.pretrained import Pretrained
    from haltwise.extension.problem import Case, Problem
    from haltwise.extension.reader import Reader, ReadRequest
    from haltwise.extension.registry import register
    from haltwise.extension.stop_rule import StopRule
    from haltwise.extension.task import Adequacy, Head, Task
    from haltwise.extension.writing import WritingTask
    from haltwise.halting.network import Network
    from haltwise.kit.conformance import check_plugin
    from haltwise.lab.running import probe
    from haltwise.model.block import Block, Context
    from haltwise.model.continuation import Continuation
    from haltwise.model.gate import Gate
    from haltwise.model.recurrence import Core
    from haltwise.model.shape import CoreOptions
    from haltwise.model.stopping import Running, Scores
    from haltwise.model.tokens import Readout, Tokens
    from haltwise.model.transformer import TransformerBlock
    from haltwise.report.comparison import compare
    from haltwise.training.checkup import check_data
    from haltwise.training.publishing import log_model
    from haltwise.training.run import train

_HOMES = {
    "analysis.calibration": "calibrate",
    "analysis.evaluation": "evaluate",
    "analysis.tracing": "trace",
    "benchmark.rows": "bench",
    "data.cells": "read_list",
    "data.examples": "Example Excerpt",
    "data.numpyfiles": "read_array",
    "data.problems": "checking",
    "data.samples": "Batch Sample Segments stretches tiles windows",
    "data.textfiles": "read_text",
    "deploy.conversion": "convert",
    "deploy.predictor": "Model Prediction load",
    "errors": "HaltwiseError Notice notice",
    "exporting.run": "export",
    "extension.family": "Conversion Family Outputs",
    "extension.hooks": "Register hookimpl",
    "extension.modality": "Encoder Modality",
    "extension.objective": "Losses Objective",
    "extension.options": "Options",
    "extension.pretrained": "Pretrained",
    "extension.problem": "Case Problem",
    "extension.reader": "Reader ReadRequest",
    "extension.registry": "register",
    "extension.stop_rule": "StopRule",
    "extension.task": "Adequacy Head Task",
    "extension.writing": "WritingTask",
    "halting.network": "Network",
    "kit.conformance": "check_plugin",
    "lab.running": "probe",
    "model.block": "Block Context",
    "model.continuation": "Continuation",
    "model.gate": "Gate",
    "model.recurrence": "Core",
    "model.shape": "CoreOptions",
    "model.stopping": "Running Scores",
    "model.tokens": "Readout Tokens",
    "model.transformer": "TransformerBlock",
    "report.comparison": "compare",
    "training.publishing": "log_model",
    "training.checkup": "check_data",
    "training.run": "train",
}

__all__ = [
    "Adequacy", "Batch", "Block", "Case", "Context", "Continuation", "Conversion", "Core", "CoreOptions", "Encoder",
    "Example", "Excerpt", "Family", "Gate", "HaltwiseError", "Head", "Losses", "Modality", "Model", "Network",
    "Notice", "Objective", "Options", "Outputs", "Prediction", "Pretrained", "Problem", "ReadRequest", "Reader",
    "Readout", "Register", "Running", "Sample", "Scores", "Segments", "StopRule", "Task", "Tokens",
    "TransformerBlock", "WritingTask", "bench", "calibrate", "check_data", "check_plugin", "checking", "compare",
    "convert", "evaluate", "export", "hookimpl", "load", "log_model", "notice", "probe", "read_array", "read_list",
    "read_text", "register", "stretches", "tiles", "trace", "train", "windows",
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
