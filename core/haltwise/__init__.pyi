# The public names, and where each comes from. `lazy_loader` reads this file.

from .acceleration.run import accelerate
from .benchmark.bench import bench
from .data.problems import checking
from .errors import HaltwiseError, Notice, notice
from .evaluation.calibration import calibrate
from .evaluation.comparing import compare
from .evaluation.scoring import evaluate
from .evaluation.tracing import trace
from .exporting.run import export
from .halting.making import make_objective
from .inference.predictor import Model, load
from .interfaces.decoding import DecoderTask
from .interfaces.head import Adequacy, Head
from .interfaces.modality import Encoder, Modality, NumpyModality
from .interfaces.network import Network, StopRule
from .interfaces.objective import Losses, Objective
from .interfaces.problem import Case, Problem
from .interfaces.reader import Reader, ReadRequest
from .interfaces.samples import Batch, Sample, Segments, stretches, tiles, tubes, windows
from .interfaces.task import Task, WritingTask
from .lab.running import probe
from .model.block import Block, Context, TransformerBlock
from .model.continuation import Continuation
from .model.core import Core
from .model.gate import Gate
from .model.stopping import Running, Scores
from .model.tokens import Readout, Tokens
from .pretrained.conversion import convert
from .pretrained.family import Conversion, Family, Outputs
from .pretrained.hub import Pretrained
from .registry.hooks import Register, hookimpl
from .registry.registry import register
from .shared import (
    CoreOptions,
    Example,
    Excerpt,
    Options,
    Pieces,
    Prediction,
    Wording,
    read_array,
    read_list,
    read_text,
)
from .testing.conformance import check_plugin
from .tracking.publishing import log_model
from .training.checkup import check_data
from .training.run import train

__all__ = [
    "Adequacy",
    "Batch",
    "Block",
    "Case",
    "Context",
    "Continuation",
    "Conversion",
    "Core",
    "CoreOptions",
    "DecoderTask",
    "Encoder",
    "Example",
    "Excerpt",
    "Family",
    "Gate",
    "HaltwiseError",
    "Head",
    "Losses",
    "Modality",
    "Model",
    "Network",
    "Notice",
    "NumpyModality",
    "Objective",
    "Options",
    "Outputs",
    "Pieces",
    "Prediction",
    "Pretrained",
    "Problem",
    "ReadRequest",
    "Reader",
    "Readout",
    "Register",
    "Running",
    "Sample",
    "Scores",
    "Segments",
    "StopRule",
    "Task",
    "Tokens",
    "TransformerBlock",
    "Wording",
    "WritingTask",
    "accelerate",
    "bench",
    "calibrate",
    "check_data",
    "check_plugin",
    "checking",
    "compare",
    "convert",
    "evaluate",
    "export",
    "hookimpl",
    "load",
    "log_model",
    "make_objective",
    "notice",
    "probe",
    "read_array",
    "read_list",
    "read_text",
    "register",
    "stretches",
    "tiles",
    "trace",
    "train",
    "tubes",
    "windows",
]  # fmt: skip
