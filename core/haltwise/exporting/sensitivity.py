"""Which layers suffer most in int8."""

from collections.abc import Sequence
from copy import copy
from typing import cast, final

import numpy as np
import torch

from haltwise.exporting.building import Layer, Traced
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.samples import Sample
from haltwise.progress import tracked
from haltwise_runtime.engine.manifest import Route
from haltwise_runtime.engine.sessions import Array, Arrays, Graph, Sessions
from haltwise_runtime.policy import Request


def most_sensitive_first(traced: Traced, exact: LoadedModel, samples: Sequence[Sample]) -> list[Layer]:
    """By the error in the head's output with that layer alone in int8, for each of its weights.

    `exact` runs in the graphs in float32.
    """
    assert exact.graphs is not None
    driver, policy = copy(exact.graphs.driver), exact.halting.fixed(exact.core.max_steps)
    requests, sessions, errors = [Request(each, policy) for each in samples], driver.sessions, dict[Layer, float]()

    def output() -> Array:
        return np.concatenate([each.output[0].ravel() for each in driver.run(requests)])

    wanted = output()
    for (variant, index), size in tracked(list(traced.layers.items()), "Finding the sensitive layers"):
        graph = Graph(traced.steps[variant].rewritten([index]).SerializeToString(), torch.get_num_threads())
        driver.sessions = cast("Sessions", _Swapped(sessions, variant, graph))
        errors[variant, index] = float(np.square(output() - wanted).sum()) / size
    return sorted(errors, key=errors.__getitem__, reverse=True)


@final
class _Swapped:
    """Sessions with another graph for one variant of the step."""

    def __init__(self, sessions: Sessions, variant: int, graph: Graph) -> None:
        self._sessions, self._variant, self._graph = sessions, variant, graph
        self.encode, self.run = sessions.encode, sessions.run

    def step(self, route: Route, given: Arrays) -> Arrays:
        if route.step != self._variant:
            return self._sessions.step(route, given)
        found = self._graph(given | dict.fromkeys(("stale", "added"), given["rows"][:0]))
        return found | self._sessions.read_and_gate(route, found["states"], given)
