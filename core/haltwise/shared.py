"""The public names that the runtime defines. `lazy_loader` can take names only from within a package."""

from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.cells import read_list
from haltwise_runtime.examples import Example, Excerpt
from haltwise_runtime.numpyfiles import read_array
from haltwise_runtime.options import Options
from haltwise_runtime.predicting import Prediction
from haltwise_runtime.samples import Pieces, Wording
from haltwise_runtime.textfiles import read_text

__all__ = [
    "CoreOptions", "Example", "Excerpt", "Options", "Pieces", "Prediction", "Wording", "read_array", "read_list",
    "read_text",
]  # fmt: skip
