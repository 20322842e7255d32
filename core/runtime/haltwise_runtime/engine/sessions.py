"""An export's graphs in ONNX Runtime."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any, final

import numpy as np

from haltwise_runtime.engine.manifest import NONE, VARIANT, Manifest, Route
from haltwise_runtime.errors import HaltwiseError, import_extra
from haltwise_runtime.samples import Sample

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # By default it reports usage. It reads this as it starts.

Array = Any
Arrays = dict[str, Array]
_SPIN_MICROSECONDS = 2000  # Long enough to span a gate, or the reading of the next text.


@final
class Graph:
    def __init__(self, source: Path | bytes, threads: int, *, spins: bool = False) -> None:
        runtime = import_extra("onnxruntime", "onnx")
        options = runtime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 4
        options.enable_mem_pattern = False  # It plans anew for every shape, and ours seldom repeat.
        options.add_session_config_entry("session.force_spinning_stop", "0" if spins else "1")
        options.add_session_config_entry("session.intra_op.spin_duration_us", str(_SPIN_MICROSECONDS))
        is_named = isinstance(source, bytes) or str(source).isprintable()  # It takes only a path in UTF-8.
        self._session = runtime.InferenceSession(
            source if is_named else Path(str(source)).read_bytes(), options, ["CPUExecutionProvider"]
        )
        inputs = *self._session.get_inputs(), *self._session.get_overridable_initializers()
        self.shapes = {each.name: each.shape for each in inputs}
        self._outputs = [each.name for each in self._session.get_outputs()]

    def __call__(self, given: Arrays) -> Arrays:
        """What it does not take is passed over."""
        taken = {name: each for name, each in given.items() if name in self.shapes}
        return dict(zip(self._outputs, self._session.run(self._outputs, taken), strict=True))


class Sessions:
    def __init__(self, sources: Mapping[str, Path | bytes], manifest: Manifest, threads: int) -> None:
        """Each graph has its own threads. Waking them costs a tenth of a short step, but if they keep spinning they
        hold up those of the next graph. So they spin only where the step alone has any.
        """
        self.manifest, self._threads = manifest, threads
        self._graphs: dict[str, Graph] = {}
        self._unopened: dict[str, bytes] = {}  # Only a server needs these, for inputs at different steps.
        for stage, source in sources.items():
            if manifest.is_fused and stage in ("read", "gate"):
                self._unopened[stage] = source if isinstance(source, bytes) else source.read_bytes()
            else:
                self._open(stage, source)

    def _open(self, stage: str, source: Path | bytes) -> Graph:
        spins = self.manifest.is_step_heavy
        return self._graphs.setdefault(
            stage, Graph(source, 1 if spins and stage != "step" else self._threads, spins=spins)
        )

    def inputs(self, stage: str) -> Iterable[str]:
        """At least those that it takes."""
        return self._graphs[stage if stage in self._graphs else "step"].shapes

    def run(self, stage: str, variant: int, given: Arrays) -> Arrays:
        graph = self._graphs.get(stage) or self._open(stage, self._unopened[stage])
        if stage == "gate" and "memory" in graph.shapes and "memory" not in given:  # Though this variant reads none.
            given["memory"] = np.zeros([each if isinstance(each, int) else 0 for each in graph.shapes["memory"]], "f4")
        given[VARIANT] = np.array(variant)
        return graph(given)

    def step(self, route: Route, given: Arrays) -> Arrays:
        """A pass through the block, and those stages after it that the route has."""
        if not self.manifest.is_fused:
            found = self.run("step", route.step, given)
            return found | self.read_and_gate(route, found["states"], given)
        for name, variant in (("read", route.read), ("gate", route.gate)):
            if variant != NONE:
                given[f"{name}_{VARIANT}"] = np.array(variant)
        return self.run("step", route.step, given)

    def read_and_gate(self, route: Route, states: Array, given: Arrays) -> Arrays:
        """Those later stages alone."""
        found = {} if route.read == NONE else self.run("read", route.read, {"states": states})
        if route.gate == NONE:
            return found
        reads = found.get("read", states)
        given["reads"] = np.concatenate([reads, given["settled"]]) if "settled" in given else reads
        return found | self.run("gate", route.gate, given)

    def encode(self, samples: Sequence[Sample]) -> Arrays:
        """The real tokens' `states`, `segment` and `positions`, end to end, and the inputs' `lengths`."""
        parts = [self.run("encoder", *each) for each in self._batches(samples)]
        found = parts[0] if len(parts) == 1 else {name: np.concatenate([e[name] for e in parts]) for name in parts[0]}
        is_real, lengths = found.pop("is_real"), found.pop("lengths")
        if np.count_nonzero(is_real) < len(is_real):
            found = {name: each[is_real] for name, each in found.items()}
        return found | {"lengths": lengths}

    def _batches(self, samples: Sequence[Sample]) -> Iterator[tuple[int, Arrays]]:
        """The graph takes no padding, so each run of inputs of one shape goes through it together."""
        size, *sides = self._graphs["encoder"].shapes["values"]
        for shape, group in groupby(samples, lambda each: tuple(each.values.shape)):
            variant, alike = _variant_for(shape, self.manifest.shapes or [sides]), list(group)
            for batch in [[each] for each in alike] if size == 1 else [alike]:
                values = np.array([np.asarray(each.values) for each in batch])
                yield variant, {"values": values, "segment_ids": np.array([np.asarray(e.segments.ids) for e in batch])}


def _variant_for(shape: tuple[int, ...], known: Sequence[Sequence[object]]) -> int:
    for variant, sides in enumerate(known):
        pairs = zip(sides, shape, strict=False)
        if len(sides) == len(shape) and all(side == given or not isinstance(side, int) for side, given in pairs):
            return variant
    takes = " or ".join(str(tuple(each if isinstance(each, int) else "any" for each in sides)) for sides in known)
    raise HaltwiseError(f"this input has the shape {shape}, but the export takes only {takes}.")
