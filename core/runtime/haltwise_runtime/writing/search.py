"""Beam search, of which greedy search is the case of one beam."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, final

import numpy as np

from haltwise_runtime.indexing import Indices
from haltwise_runtime.writing.stack import Floats
from haltwise_runtime.writing.stores import Stores

_LEAST_REPEATS, _LEAST_LOOPED, _LONGEST_PERIOD = 4, 24, 40  # People repeat themselves too, but less.


class Hypothesis(NamedTuple):
    ids: tuple[int, ...] = ()  # Without the end.
    total: float = 0.0  # Their log-probability, with the end's.
    alignment: tuple[Floats, ...] = ()  # For each choice, the end too: by aligned head and key.
    is_stuck: bool = False  # It was stopped in a loop, or at the limit.

    @property
    def mean_log(self) -> float:
        return self.total / (len(self.ids) + 1)


@final
@dataclass(frozen=True, kw_only=True)
class Search:
    end: int
    banned: Indices
    banned_first: Sequence[int]
    limit: int  # Of a prefix and what follows it.
    beams: int

    def run(self, stores: Stores, prefixes: Indices, stops_loops: Sequence[bool]) -> dict[int, Hypothesis]:
        """The best for each input. `prefixes` has a row for each row of the stores, and `stops_loops` is by input."""
        logs, alignment = stores.add(prefixes[:, None])
        live = {each: [Hypothesis()] for each in stores.inputs.tolist()}
        ended: dict[int, list[Hypothesis]] = {each: [] for each in live}
        logs[..., self.banned_first] = -np.inf
        while True:
            logs[..., self.banned], parents = -np.inf, {}
            for row, index in enumerate(stores.inputs.tolist()):
                options = self._extended(live[index], logs[row], alignment[row])
                going_on = self._sorted_out(options, ended[index], stores.length + 1, stops_loops[index])
                if len(ended[index]) < self.beams:
                    parents[index], live[index] = [beam for beam, _ in going_on], [each for _, each in going_on]
            if not parents:
                return {n: max(each, key=lambda one: (not one.is_stuck, one.mean_log)) for n, each in ended.items()}
            stores.keep(parents)
            logs, alignment = stores.add(np.array([[e.ids[-1:] for e in live[n]] for n in stores.inputs.tolist()]))

    def _extended(self, live: Sequence[Hypothesis], logs: Floats, alignment: Floats) -> list[tuple[int, Hypothesis]]:
        """The likeliest first, each with its parent. Twice the beams leave enough, however many of them end."""
        if self.beams == 1:
            best = [int(logs.argmax())]
        else:
            costs = -(logs + np.array([[each.total] for each in live], np.float32)).ravel()
            best = sorted(costs.argpartition(2 * self.beams)[: 2 * self.beams].tolist(), key=costs.__getitem__)
        found = []
        for beam, token in (divmod(each, logs.shape[1]) for each in best):
            ids, total, earlier, _ = live[beam]
            found.append((beam, Hypothesis((*ids, token), total + logs.item(beam, token), (*earlier, alignment[beam]))))
        return found

    def _sorted_out(
        self, options: Sequence[tuple[int, Hypothesis]], ended: list[Hypothesis], length: int, stops_loops: bool
    ) -> list[tuple[int, Hypothesis]]:
        """Those that go on. Better ones that do not are added to `ended`."""
        going_on = list[tuple[int, Hypothesis]]()
        for beam, each in options:
            if each.ids[-1] == self.end:
                ended.append(each._replace(ids=each.ids[:-1]))
            elif stops_loops and (kept := before_loop(each.ids)):
                total = each.mean_log * (kept + 1)
                ended.append(Hypothesis(each.ids[:kept], total, each.alignment[: kept + 1], is_stuck=True))
            elif length == self.limit:
                ended.append(each._replace(alignment=(*each.alignment, each.alignment[-1]), is_stuck=True))
            else:
                going_on.append((beam, each))
            if len(going_on) == self.beams:
                break
        return going_on


def before_loop(ids: Sequence[int]) -> int:
    """If they end in a loop, how many come up to the end of its first turn. Otherwise 0."""
    for period in range(1, min(len(ids) // _LEAST_REPEATS, _LONGEST_PERIOD) + 1):
        looped = max(period * _LEAST_REPEATS, _LEAST_LOOPED)
        if ids[-1] == ids[-1 - period] and looped <= len(ids) and ids[-looped:-period] == ids[period - looped :]:
            return len(ids) - looped + period
    return 0
