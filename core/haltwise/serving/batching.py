"""Which inputs go through the model next."""

import heapq
import math
import time
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import cast, final

from haltwise.engine.cohort import Cohort, Job
from haltwise.engine.driver import Driver, Finished
from haltwise.inference.depths import Depth, Outcome
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.running import infer, outcomes_of, precision

# An input that has waited twice as long as others outweighs four of them. By age alone, no two batches would meet.
_URGENCY = 2
_FULL_STEP = 100  # With so many tokens, a step is not worth putting off for more.


@final
@dataclass(eq=False, kw_only=True)
class Ticket(Job):
    arrived: float = field(default_factory=time.monotonic)
    is_dropped: bool = False


Results = list[tuple[Ticket, Outcome | Exception]]


class Batcher(ABC):
    """One thread may add to `waiting`, while another calls `turn`."""

    def __init__(self, loaded: LoadedModel, driver: Driver | None, batch_size: int) -> None:
        self.waiting: deque[Ticket] = deque()
        self._loaded, self._driver, self._batch_size = loaded, driver, batch_size

    @property
    def has_work(self) -> bool:
        return bool(self.waiting)

    @abstractmethod
    def turn(self) -> Results:
        """Do a piece of work, and return the inputs that it ended."""

    def _admitted(self, count: int) -> list[Ticket]:
        """The oldest, in order of length."""
        tickets = list[Ticket]()
        while self.waiting and len(tickets) < count:
            tickets += [] if (ticket := self.waiting.popleft()).is_dropped else [ticket]
        return sorted(tickets, key=lambda each: each.sample.values.shape)

    def _results(self, finished: Sequence[Finished]) -> Results:
        tickets = cast("list[Ticket]", [job for each in finished for job in each.jobs])
        return list(
            zip(tickets, [outcome for each in finished for outcome in outcomes_of(self._loaded, each)], strict=True)
        )

    def _to_end(self, tickets: Sequence[Ticket]) -> Results:
        """An input that fails takes no other with it."""
        try:
            if self._driver is not None:
                with precision(self._loaded):
                    finished = list(self._driver.run(tickets))
                return self._results(finished)
            alike, results = defaultdict[Depth, list[Ticket]](list), Results()
            for each in tickets:
                alike[Depth(each.cap, each.threshold)].append(each)
            for depth, group in alike.items():
                results += zip(
                    group, infer(self._loaded, [each.sample for each in group], depth, len(group)), strict=True
                )
            return results
        except Exception as error:
            return [(tickets[0], error)] if len(tickets) == 1 else self._one_by_one(tickets)

    def _one_by_one(self, tickets: Sequence[Ticket]) -> Results:
        return [result for each in tickets for result in self._to_end([each])]


@final
class WholeBatches(Batcher):
    """A batch sheds its halted work, but takes no new inputs, and all are answered at its end."""

    def turn(self) -> Results:
        tickets = self._admitted(self._batch_size)
        return self._to_end(tickets) if tickets else []


@final
class DepthWise(Batcher):
    """A turn is one step of one block, for running and new inputs together. An input is answered when it halts."""

    _driver: Driver

    def __init__(self, loaded: LoadedModel, driver: Driver, batch_size: int) -> None:
        super().__init__(loaded, driver, batch_size)
        self._running: dict[int, list[Cohort]] = {}  # By the block that they need next.
        self._length = 1.0  # The tokens of a recent input.

    @property
    def has_work(self) -> bool:
        return bool(self.waiting or self._running)

    def turn(self) -> Results:
        if not self._running and len(self.waiting) == 1:  # There is nothing to batch, and it may take the dense path.
            return self._one_by_one(self._admitted(1))
        driver, block = self._driver, self._most_awaited()
        cohorts = self._running.pop(block, [])
        tickets = cast("list[Ticket]", [job for each in cohorts for job in each.jobs])
        new = self._admitted(self._room(len(tickets))) if block == driver.blocks[1] else []
        if not (tickets or new):
            return []
        try:
            with precision(self._loaded):
                every = Cohort.joined([*cohorts, driver.start(new)] if new else cohorts)
                self._length = len(every.owners) / len(every.jobs)
                finished, left = driver.advance(every)
            results = self._results(finished)
        except Exception:
            return self._one_by_one([*tickets, *new])
        for cohort in left:
            for part in cohort.split(driver.blocks[cohort.inputs["steps"] + 1]):
                self._running.setdefault(int(driver.blocks[part.inputs["steps"][0] + 1]), []).append(part)
        return results

    def _room(self, taken: int) -> int:
        """For new inputs. No more than two batches are ever under way, which bounds both memory and any one step."""
        elsewhere = sum(len(each.jobs) for cohorts in self._running.values() for each in cohorts)
        return self._batch_size - taken - max(0, elsewhere - self._batch_size)

    def _most_awaited(self) -> int:
        """The block whose inputs have waited longest. A few may yield to many, whose step is of more use."""
        awaiting = {block: [job for each in cohorts for job in each.jobs] for block, cohorts in self._running.items()}
        if new := [self.waiting[index] for index in range(min(len(self.waiting), self._room(0)))]:
            awaiting.setdefault(int(self._driver.blocks[1]), []).extend(new)
        now, counted = time.monotonic(), math.ceil(_FULL_STEP / self._length)

        def urgency(block: int) -> float:
            return sum(
                heapq.nlargest(counted, ((now - cast("Ticket", job).arrived) ** _URGENCY for job in awaiting[block]))
            )

        return max(awaiting, key=urgency)
