"""An export under haltwise: the runtime's driver, with outputs as the model's own head gives them."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, final

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from haltwise.interfaces.network import Network
from haltwise.model.tokens import Readout
from haltwise_runtime.engine.driver import Driver
from haltwise_runtime.policy import Finished, Request

_IN_GRAPHS = ("encoder.", "core.block.", "core.other_blocks.")


@final
class Graphs:
    holds_lock: ClassVar[bool] = False

    def __init__(self, driver: Driver, network: Network) -> None:
        self.driver, self.manifest, self._network = driver, driver.manifest, network

    def run(self, requests: Sequence[Request]) -> Iterator[Finished]:
        return map(self._in_torch, self.driver.run(requests))

    def queue_of(self, step: int) -> Hashable:
        return self.driver.queue_of(step)

    def start(self, requests: Sequence[Request]) -> Any:
        return self.driver.start(requests)

    def advance(self, batches: Sequence[Any]) -> tuple[list[Finished], list[tuple[Hashable, Any]]]:
        finished, left = self.driver.advance(batches)
        return list(map(self._in_torch, finished)), left

    def _in_torch(self, finished: Finished) -> Finished:
        arrays = iter(finished.output)
        return finished._replace(output=with_tensors(self._output, lambda _: torch.from_numpy(next(arrays))))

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


def in_graphs(network: Network) -> tuple[str, ...]:
    """How the names begin of the weights that only the graphs hold. The others are stored as ever."""
    return (*_IN_GRAPHS, "head.") if network.head._is_decoder else _IN_GRAPHS


def hollow(network: Network) -> set[str]:
    """Free the weights that lie in the graphs, and return their names. They can still count FLOPs, but not answer."""
    weights = network.state_dict(keep_vars=True)
    hollowed = {name: each for name, each in weights.items() if name.startswith(in_graphs(network))}
    for each in (each for each in hollowed.values() if each.is_floating_point()):
        each.data = torch.tensor(math.nan).expand(each.shape)
    return set(hollowed)
