"""The decoder of an export."""

from collections.abc import Sequence
from typing import Any, final

import numpy as np

from haltwise_runtime.engine.sessions import Sessions
from haltwise_runtime.indexing import Indices
from haltwise_runtime.writing.stack import DecoderShape, Floats

STORE = "store_"
"""Begins the name of each store among the graph's inputs."""


@final
class GraphStack:
    def __init__(self, sessions: Sessions, shape: DecoderShape) -> None:
        self._sessions, self.shape = sessions, shape

    def zeros(self, *shape: int, like: Any) -> Floats:
        return np.zeros(shape, np.float32)

    def run(
        self, ids: Indices, positions: Indices, past_bias: Floats, key_bias: Floats, stores: Sequence[Any]
    ) -> tuple[Floats, Floats, Any]:
        given = {"ids": ids, "positions": positions, "past_bias": past_bias, "key_bias": key_bias}
        found = self._sessions.run("decoder", 0, given | {f"{STORE}{n}": each for n, each in enumerate(stores)})
        return found["logs"], found["alignment"], found["fresh"]
