"""The ONNX graphs of an exported folder. They hold the encoder and the blocks; its other weights are stored as ever."""

import math
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from haltwise.engine.driver import Driver
from haltwise.engine.sessions import Manifest, Sessions
from haltwise.errors import HaltwiseError
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.network import Network

_IN_GRAPHS = ("encoder.", "core.block.", "core.other_blocks.")
_STAGES = ("encoder", "step", "read", "gate", "head")


def stored_weights(loaded: LoadedModel) -> dict[str, Tensor]:
    weights = loaded.network.distinct_weights()
    return {name: each for name, each in weights.items() if not (loaded.driver and name.startswith(_IN_GRAPHS))}


def manifest_of(loaded: LoadedModel) -> dict[str, Any]:
    return {} if loaded.driver is None else {"onnx": loaded.driver.sessions.manifest.model_dump(mode="json")}


def hollow(network: Network) -> set[str]:
    """Free the weights that lie in the graphs, and return their names. They can still count FLOPs, but not answer."""
    hollowed = {name: each for name, each in network.state_dict(keep_vars=True).items() if name.startswith(_IN_GRAPHS)}
    for each in (each for each in hollowed.values() if each.is_floating_point()):
        each.data = torch.tensor(math.nan).expand(each.shape)
    return set(hollowed)


def open_graphs(folder: Path, manifest: Manifest, loaded: LoadedModel) -> Driver:
    graphs = dict[str, bytes]()
    for name in (each for each in _STAGES if each in manifest.crc32):
        path = folder / f"{name}.onnx"
        if not path.is_file() or zlib.crc32(graphs.setdefault(name, path.read_bytes())) != manifest.crc32[name]:
            raise HaltwiseError(f"{path} is missing, damaged or from another model. Export the model again.")
    return Driver(Sessions(graphs, manifest, loaded.network), loaded.network.core)
