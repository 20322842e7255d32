"""One set of examples at many depths."""

from collections.abc import Sequence
from typing import Any, final

from haltwise.analysis.evaluation import run_depths
from haltwise.analysis.scoring import score
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.inference import Depth, Outcome, mean_steps
from haltwise.extension.stop_rule import StopRule
from haltwise.halting.untrained import Confidence


@final
class Sweep:
    """Runs each depth once, and always for real, because halting one segment changes what the others compute."""

    def __init__(self, bundle: Bundle, store: SampleStore) -> None:
        self.bundle, self.store, self.cap = bundle, store, bundle.config.core.max_steps
        self._known: dict[Depth, list[Outcome]] = {}

    def at(self, threshold: float, rule: StopRule | None = None) -> list[Outcome]:
        """Under the model's own rule, or another."""
        return self.fixed(self.cap) if threshold >= 1 else self._run(Depth(self.cap, threshold, rule=rule))

    def fixed(self, steps: int) -> list[Outcome]:
        return self._run(Depth(steps))

    def steps_at(self, threshold: float) -> float:
        return mean_steps(self.at(threshold))

    def scores(self, outcomes: Sequence[Outcome]) -> dict[str, Any]:
        return score(self.bundle.task, outcomes, self.store.targets)

    def forget(self, threshold: float) -> None:
        self._known.pop(Depth(self.cap, threshold), None)

    def _run(self, depth: Depth) -> list[Outcome]:
        if depth not in self._known:
            size = self.bundle.config.data.batch_size
            (self._known[depth],) = run_depths(self.bundle, self.store, [depth], size, "Choosing the threshold")
        return self._known[depth]


def confidence_rule(bundle: Bundle) -> StopRule | None:
    """The training-free rival of a model's own rule, if its head allows one."""
    network = bundle.network
    if isinstance(network.stop_rule, Confidence) or network.head.beliefs(network.core.read_out.weight[None]) is None:
        return None
    return Confidence(Confidence.Options())
