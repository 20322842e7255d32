"""An export's graphs in ONNX Runtime."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from itertools import groupby
from types import SimpleNamespace
from typing import Any, NamedTuple, final

import numpy as np
import torch
from numpy.typing import NDArray
from pydantic import BaseModel, NonNegativeInt, PositiveInt
from torch import Tensor
from torch.utils._pytree import tree_map

from haltwise.errors import HaltwiseError, import_extra
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Sample
from haltwise.model.indexing import Indices
from haltwise.model.tokens import Readout

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # By default it reports usage. It reads this as it starts.

Array = Any
OUTPUT = "output_"
VARIANT = "variant"
"""The input by which a graph is told which block, or which step's exit, to use."""
_SPIN_MICROSECONDS = 2000  # Long enough to span a gate, or the reading of the next text.
NONE = -1


class Route(NamedTuple):
    """The variant of each stage that follows one step, or `NONE`."""

    step: int
    read: int
    gate: int
    head: int


class Encoded(NamedTuple):
    """The real tokens of some inputs, end to end."""

    states: Array
    segment: Indices
    positions: NDArray[np.float32]
    lengths: Indices


class Manifest(BaseModel):
    """What a model's description says of its graphs."""

    crc32: dict[str, int]
    """By stage."""
    routes: list[Route]
    stride: PositiveInt
    axes: PositiveInt
    offered: NonNegativeInt
    """The channels of a token's keys and values."""
    is_step_heavy: bool = False
    """Whether the other stages are so small beside a step that they need no threads of their own."""


@final
class _Graph:
    def __init__(self, content: bytes, threads: int, *, spins: bool) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_mem_pattern = False  # It plans anew for every shape, and ours seldom repeat.
        options.add_session_config_entry("session.force_spinning_stop", "0" if spins else "1")
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
        self._session = runtime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self.shapes = {each.name: each.shape for each in self._session.get_inputs()}
        self._inputs = [name for name in self.shapes if name != VARIANT]
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, feed: object, variant: int = 0) -> dict[str, Array]:
        given = {name: getattr(feed, name) for name in self._inputs}
        if given.get("memory", ()) is None:  # A graph needs every input, also one that this variant does not read.
            shape = [side if isinstance(side, int) else 0 for side in self.shapes["memory"]]
            given["memory"] = np.zeros(shape, np.float32)
        if VARIANT in self.shapes:
            given[VARIANT] = np.array(variant)
        return dict(zip(self._outputs, self._session.run(self._outputs, given), strict=True))


@final
class Sessions:
    def __init__(self, graphs: Mapping[str, bytes], manifest: Manifest, network: Network) -> None:
        """Each graph has its own threads. Waking them costs a tenth of a short step, but if they keep spinning they
        hold up those of the next graph. So they spin only where the step alone has any.
        """
        threads, spins = torch.get_num_threads(), manifest.is_step_heavy
        self._graphs = {
            name: _Graph(content, 1 if spins and name != "step" else threads, spins=spins)
            for name, content in graphs.items()
        }
        self.manifest, self.routes, self._network = manifest, manifest.routes, network
        self.nothing_kept = np.zeros((0, manifest.offered), np.float32)
        self._sides = [each if isinstance(each, int) else None for each in self._graphs["encoder"].shapes["values"]]

    def encode(self, samples: Sequence[Sample]) -> Encoded:
        """The graph takes no padding, so each run of inputs of one shape goes through it together."""
        found = [self._graphs["encoder"](batch).values() for batch in self._batches(samples)]
        joined = found[0] if len(found) == 1 else map(np.concatenate, zip(*found, strict=True))
        states, segment, positions, is_real, lengths = joined
        if sum(lengths.tolist()) < len(is_real):
            states, segment, positions = states[is_real], segment[is_real], positions[is_real]
        return Encoded(states, segment, positions, lengths)

    def _batches(self, samples: Sequence[Sample]) -> Iterator[object]:
        for shape, group in groupby(samples, lambda each: each.values.shape):
            if any(side not in (None, given) for side, given in zip(self._sides[1:], shape, strict=True)):
                sides = tuple(side or "any" for side in self._sides[1:])
                raise HaltwiseError(f"this input has the shape {tuple(shape)}, but the export takes only {sides}.")
            alike = list(group)
            for batch in [[each] for each in alike] if self._sides[0] == 1 else [alike]:
                values, ids = ([each.values.numpy() for each in batch], [each.segments.ids.numpy() for each in batch])
                yield SimpleNamespace(values=np.array(values), segment_ids=np.array(ids))

    def run(self, stage: str, variant: int, feed: object) -> Mapping[str, Array]:
        """A graph's inputs are attributes of `feed`, of which only those that it needs are read."""
        return self._graphs[stage](feed, variant)

    def answer(self, variant: int, feed: object) -> Any:
        return self.answer_in(self.run("head", variant, feed))

    def answer_in(self, found: Mapping[str, Array]) -> Any:
        """The head's output, as the task decodes it. A gate may give it beside its scores."""
        if f"{OUTPUT}0" not in found:
            return None
        arrays = (each for name, each in found.items() if name.startswith(OUTPUT))
        return with_tensors(self._output, lambda _: torch.from_numpy(next(arrays)))

    @cached_property
    def _output(self) -> Any:
        """A head's output may be a class of its plugin's. One is made here, so that the folder need name no class."""
        options, ids = self._network.core.options, torch.zeros(1, 2, dtype=torch.long)
        placing = ids.bool(), ids, torch.zeros(1, 2, self.manifest.axes), ids + 2, ids + 1, self.manifest.stride
        pooled = torch.zeros(1, options.pooled_dim)
        return self._network.head(Readout(torch.zeros(1, 2, options.dim), *placing, lambda *_: pooled))


def with_tensors(output: Any, change: Callable[[Tensor], Any]) -> Any:
    """A head's output, with each of its tensors changed in turn. To pytree, a plugin's own classes are leaves."""

    def visit(leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return change(leaf)
        if is_dataclass(leaf) and not isinstance(leaf, type):
            return replace(leaf, **{each.name: with_tensors(getattr(leaf, each.name), change) for each in fields(leaf)})
        return with_tensors(dict(leaf), change) if isinstance(leaf, dict) else leaf

    return change(output) if isinstance(output, Tensor) else tree_map(visit, output)
