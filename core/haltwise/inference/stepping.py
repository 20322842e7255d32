"""Which models can run in stages."""

import numpy as np
import torch

from haltwise.engine.cohort import Lines
from haltwise.engine.eager import Eager
from haltwise.engine.feeds import step_feed
from haltwise.errors import HaltwiseError
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.writing import WritingTask


@torch.no_grad()
def eager_backend(loaded: LoadedModel) -> Eager:
    """The stages in torch. Raises with the reason if the model has none."""
    network, options = loaded.network, loaded.config.core
    if isinstance(loaded.task, WritingTask):
        raise HaltwiseError("it writes its answers token by token.")
    if loaded.config.parts:
        raise HaltwiseError("its inputs are fused from several parts.")
    if options.fillers or options.bits:
        raise HaltwiseError("it has core.fillers or core.bits, which are for the lab.")
    backend, lines = Eager(network, is_gated=loaded.threshold is not None), Lines(np.ones(1, np.int64))
    rows, positions = network.core.zeros(1, options.dim), np.zeros((1, 1), np.float32)
    backend.run("step", 0, step_feed(rows, positions, backend.nothing_kept, lines.grid, lines, lines))
    return backend
