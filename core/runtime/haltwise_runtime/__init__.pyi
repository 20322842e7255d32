# The public names, and where each comes from. `lazy_loader` reads this file.

from .errors import HaltwiseError, Notice, notice
from .model import Model, load
from .options import Options
from .predicting import Prediction
from .preprocessing.base import Preprocessor
from .samples import Sample, Segments, stretches, tiles, windows

__all__ = [
    "HaltwiseError", "Model", "Notice", "Options", "Prediction", "Preprocessor", "Sample", "Segments", "load", "notice",
    "stretches", "tiles", "windows",
]  # fmt: skip
