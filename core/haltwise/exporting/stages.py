"""A network as pure functions of tensors, with every gather given to them as an index. These are what is exported.

The names of their parameters are the graphs' inputs, and so a part of the exported format.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NoReturn, final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from haltwise.engine.sessions import NONE, OUTPUT, Route, with_tensors
from haltwise.errors import HaltwiseError
from haltwise.interfaces.network import Network
from haltwise.model.attention import onnx_attention
from haltwise.model.block import Context, Weigh
from haltwise.model.options import CoreOptions
from haltwise.model.positions import offset_bias, rotation
from haltwise.model.stopping import Running, as_scores
from haltwise.model.tokens import Readout


class Stage(nn.Module):
    """Variants of one `form` differ in nothing but the weights of `own`."""

    def __init__(self, network: Network, own: Any, form: Hashable = None) -> None:
        super().__init__()
        self.own: Any = own if isinstance(own, nn.Module) else nn.Identity()
        self.network, self.form = network, (type(self.own), form)
        self.options = network.core.options


@final
class StepStage(Stage):
    """One pass through a block. `rows` are the running tokens, and then halted ones whose keys must be renewed."""

    def forward(
        self,
        rows: Float[Tensor, "row dim"],
        positions: Float[Tensor, "row axis"],
        kept: Float[Tensor, "halted channel"],
        keys: Int[Tensor, "input key"],
        key_bias: Float[Tensor, "input key"],
        queries: Int[Tensor, "input query"],
        back: Int[Tensor, " running"],
    ) -> dict[str, Tensor]:
        """`keys` index the rows' keys followed by what is `kept`, `queries` the rows, and `back` that grid."""
        options = self.options
        turn = rotation(positions, options.dim // options.heads) if options.rotary else None
        asked, kv = self.own.project(rows, turn)
        kv = torch.cat([kv, positions], dim=1) if options.bias_reach else kv  # So that a kept key has its position.
        if options.block_count > 1:
            rows, asked = (each.narrow(0, 0, back.shape[0]) for each in (rows, asked))
        context = _Attention(torch.cat([kv, kept]), keys, key_bias, queries, back)
        return {"states": self.own.update(rows, asked, context), "offered": kv}


@final
@dataclass(frozen=True)
class _Attention(Context):
    """The part of a `Context` that needs nothing but indices."""

    kv: Tensor
    keys: Tensor
    key_bias: Tensor
    queries: Tensor
    back: Tensor
    by_offset: Tensor | None = None

    def _biased(self, by_offset: Tensor) -> Context:
        return replace(self, by_offset=by_offset)

    def attend(self, queries: Tensor, heads: int, *, is_rotated: bool = False, weigh: Weigh | None = None) -> Tensor:
        if weigh is not None:
            raise HaltwiseError("its attention is not plain softmax.")
        halves = self.kv[:, : 2 * (dim := queries.shape[1])].reshape(-1, dim)
        asked, keys = F.embedding(self.queries, queries), F.embedding(2 * self.keys, halves)
        places = (F.embedding(each, self.kv[:, -1:])[..., 0] for each in (self.queries, self.keys))
        added = None if self.by_offset is None else offset_bias(self.by_offset, *places)
        attended = onnx_attention(asked, keys, F.embedding(2 * self.keys + 1, halves), self.key_bias, heads, added)
        return F.embedding(self.back, attended.reshape(-1, dim))

    def neighbours(self, *given: object, **named: object) -> NoReturn:
        raise HaltwiseError("its block reads other tokens in another way than by attention.")

    sequences = rows = neighbours


@final
class ReadStage(Stage):
    """From states to read-outs."""

    def forward(self, states: Float[Tensor, "row dim"]) -> dict[str, Tensor]:
        return {"read": self.own(self.network.core.read_out(states)).float()}


@final
class GateStage(Stage):
    """The stop rule. `reads` has the latest read-out of every token, and `order` the running ones, by segment."""

    answers = False  # Whether it also gives the head's tensors, which its rule may have worked out anyway.

    def __init__(self, network: Network, own: Any, step: int, memory: Tensor | None) -> None:
        """`memory` is an example of what the rule has kept by this step."""
        super().__init__(network, own, (memory is None, network.stop_rule._takes_mixed_steps or step))
        self.step, self.memory_shape = step, None if memory is None else memory.shape[1:]

    def forward(
        self,
        reads: Float[Tensor, "token dim"],
        grid: Int[Tensor, "input width"],
        grid_weights: Float[Tensor, "input width"],
        steps: Float[Tensor, "input 1"],
        order: Int[Tensor, " row"],
        members: Int[Tensor, "running member"],
        member_weights: Float[Tensor, "running member"],
        inputs: Int[Tensor, " running"],
        segments: Int[Tensor, " running"],
        running_sizes: Int[Tensor, " running"],
        memory: Float[Tensor, "running *kept"],
    ) -> dict[str, Tensor]:
        def average(values: Tensor) -> Tensor:
            return _weighted_sums(values, members, member_weights)

        tokens, pooled = F.embedding(order, reads), self.own(_pooled(self.options, reads, grid, grid_weights))
        given = (inputs, segments, average(tokens), pooled, self.step, tokens, average, running_sizes)
        scores = as_scores(self.network.rule(Running(*given, None if self.memory_shape is None else memory, steps)))
        found = {"scores": scores.values.float(), "remembered": scores.memory, "shares": scores.shares}
        if self.answers and scores.shares is None:
            ids, values = grid[:, :1], F.embedding(grid[:, :1], reads)  # Placeholders: such a head reads only `pooled`.
            readout = Readout(values, ids < 0, ids, steps[..., None], ids + 1, ids, 1, lambda *_: pooled)
            found |= as_outputs(self.network.head(readout))
        return {name: each for name, each in found.items() if each is not None}


@final
class HeadStage(Stage):
    """The task's head, on the inputs that `grid` picks out of `reads`."""

    def __init__(self, network: Network, own: Any, stride: int) -> None:
        super().__init__(network, own)
        self.stride = stride

    def forward(
        self,
        reads: Float[Tensor, "token dim"],
        grid: Int[Tensor, "input width"],
        grid_weights: Float[Tensor, "input width"],
        is_padding: Bool[Tensor, "input width"],
        segment: Int[Tensor, "input width"],
        places: Float[Tensor, "input width axis"],
        sizes: Int[Tensor, "input segment"],
        depths: Int[Tensor, "input segment"],
    ) -> Any:
        def pool(*_: Tensor) -> Tensor:
            pooled: Tensor = self.own(_pooled(self.options, reads, grid, grid_weights))
            return pooled

        values = F.embedding(grid, reads) * ~is_padding[..., None]
        return self.network.head(Readout(values, is_padding, segment, places, sizes, depths, self.stride, pool))


def _weighted_sums(rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None] @ F.embedding(chosen, rows).to(weights.dtype)).flatten(1).to(rows.dtype)


def _pooled(options: CoreOptions, reads: Tensor, grid: Tensor, weights: Tensor) -> Tensor:
    parts = [F.embedding(grid[:, index], reads) for index in range(options.leading_tokens)]
    if options.unpooled:
        grid, weights = grid[:, options.unpooled :], F.normalize(weights[:, options.unpooled :], p=1)
    parts += [_weighted_sums(reads, grid, weights)] if options.pools_mean else []
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def stages_of(network: Network, stride: int, *, is_gated: bool) -> tuple[dict[str, list[Stage]], list[Route]]:
    """Each stage's variants, and the route of each step up to the cap. Later steps take the cap's."""
    core, options = network.core, network.core.options
    found: dict[str, dict[object, Stage]] = defaultdict(dict)

    def variant(name: str, own: object, stage: Stage) -> int:
        found[name].setdefault(key := (own, stage.form), stage)
        return list(found[name]).index(key)

    memory, routes = _memory(network) if is_gated else None, list[Route]()
    is_read = isinstance(core.read_out, nn.LayerNorm) or options.exits == "token"
    for step in range(1, options.max_steps + 1):
        of_token, of_input = (core.exits.at(step if options.exits == kind else 0) for kind in ("token", "pooled"))
        block, gate = core.blocks[options.block_at(step)], NONE
        if is_gated and options.min_steps <= step < options.max_steps:
            remembered = memory if step > options.min_steps else None
            gate = variant("gate", of_input, GateStage(network, of_input, step, remembered))
        elif routes and step == options.max_steps and options.exits == "none":
            gate = routes[-1].gate  # Its answer is ignored, and inputs at the cap need not be set apart.
        read = variant("read", of_token, ReadStage(network, of_token)) if is_read else NONE
        head = variant("head", of_input, HeadStage(network, of_input, stride))
        routes.append(Route(variant("step", block, StepStage(network, block)), read, gate, head))
    return {name: list(variants.values()) for name, variants in found.items()}, routes


@torch.no_grad()
def _memory(network: Network) -> Tensor | None:
    options, zeros = network.core.options, network.core.zeros
    ids, rows = zeros(1).long(), zeros(1, options.dim)
    running = Running(ids, ids, rows, zeros(1, options.pooled_dim), 1, rows, torch.clone, ids + 1)
    return as_scores(network.rule(running)).memory


def tensors_in(output: Any) -> list[Tensor]:
    found: list[Tensor] = []
    with_tensors(output, lambda each: found.append(each) or each)  # type: ignore[func-returns-value]
    return found


def as_outputs(output: Any) -> dict[str, Tensor]:
    """By their names in a graph."""
    return {f"{OUTPUT}{index}": each for index, each in enumerate(tensors_in(output))}
