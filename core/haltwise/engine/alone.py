"""The dense path, for one input that is one segment. A cohort's bookkeeping would take it nearly as long as a step."""

from collections.abc import Sequence
from functools import lru_cache
from types import SimpleNamespace
from typing import Any

import numpy as np

from haltwise.engine.backend import Array, Backend, Encoded
from haltwise.engine.cohort import Lines
from haltwise.engine.stages import NONE, Route


def run_alone(
    backend: Backend, routes: Sequence[Route], embeddings: Array | None, encoded: Encoded, threshold: float
) -> tuple[Any, int]:
    """The head's output, and the depth. `routes` go from the first step to this input's cap."""
    states, places = encoded.states, encoded.positions
    feed = SimpleNamespace(**_indices(len(states)), positions=places, kept=backend.nothing_kept, memory=None)
    mixed, shares, least = 0.0, 0.0, float(np.float32(threshold))
    for step, route in enumerate(routes, start=1):
        feed.rows = states if embeddings is None else states + embeddings[step - 1]
        feed.reads = feed.states = states = backend.run("step", route.step, feed)["states"]
        is_asked = least < 1 and step < len(routes) and route.gate != NONE
        if route.read != NONE and (is_asked or step == len(routes)):
            feed.reads = backend.run("read", route.read, feed)["read"]
        if is_asked:
            feed.steps = _step_number(step)
            found = backend.run("gate", route.gate, feed)
            if found["scores"].item() >= least:
                if (output := backend.answer_in(found)) is not None:
                    return output, step
                break
            feed.memory = found.get("remembered")
            if "shares" in found:
                mixed, shares = mixed + (share := found["shares"].item()) * feed.reads, shares + share
    feed.reads = mixed + (1 - shares) * feed.reads if shares else feed.reads
    feed.places, feed.depths = places[None], np.array([[step]])
    return backend.answer(route.head, feed), step


@lru_cache(maxsize=128)
def _indices(length: int) -> dict[str, Any]:
    lines, zero = Lines(sizes := np.array([length])), np.zeros(1, np.int64)
    return {
        **dict.fromkeys(("keys", "queries", "grid", "members"), lines.grid),
        **dict.fromkeys(("grid_weights", "member_weights"), lines.weights),
        **dict.fromkeys(("back", "order"), lines.cells),
        **dict.fromkeys(("inputs", "segments"), zero),
        "key_bias": lines.bias,
        "running_sizes": sizes,
        "sizes": sizes[None],
        "is_padding": ~lines.is_real,
        "segment": np.zeros_like(lines.grid),
    }


@lru_cache(maxsize=128)
def _step_number(step: int) -> Any:
    return np.full((1, 1), step, np.float32)
