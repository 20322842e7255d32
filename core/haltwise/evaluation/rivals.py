"""A query's passages do not affect one another, so one pass at full depth gives its ranking under any threshold."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.pipeline import Pipeline, Windows
from haltwise_runtime.policy import HaltingPolicy, Outcome, on_scale
from haltwise_runtime.ranking import trailing
from haltwise_runtime.running import LongInput


class Rivals(NamedTuple):
    model: Pipeline
    query: Windows
    spans: Sequence[tuple[float, float]]
    outcomes: Sequence[Sequence[Outcome]]  # By step and passage.
    scores: NDArray[np.float32]  # By rule, passage and step.

    def at(self, depths: Sequence[int]) -> Outcome:
        whole = LongInput(self.model, self.query)
        whole.add(self.spans, [self.outcomes[depth - 1][passage] for passage, depth in enumerate(depths)])
        return whole.outcome

    def under(self, policy: HaltingPolicy, rule: int) -> Outcome:
        bar, depths = on_scale(np.array(policy.threshold), are_logits=True), np.full(len(self.spans), policy.max_steps)
        for step in range(self.model.core.min_steps, policy.max_steps):
            running = (depths > step).nonzero()[0]
            gaps = trailing(self.scores[rule, running, step - 1], running, self.model.task.options.top_k)
            depths[running[gaps >= bar]] = step
        return self.at(depths.tolist())

    def gaps(self) -> NDArray[np.float32]:
        """By passage and step, under the first rule, were none to halt."""
        everyone, top_k = np.arange(len(self.spans)), self.model.task.options.top_k
        return np.stack([trailing(each, everyone, top_k) for each in np.nan_to_num(self.scores[0].T)], axis=1)
