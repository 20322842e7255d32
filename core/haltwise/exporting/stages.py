"""A network as pure functions of tensors, with every gather given to them as an index. These are what is exported.

The names of their parameters are the graphs' inputs, and so a part of the exported format.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from haltwise.inference.graphs import with_tensors
from haltwise.interfaces.head import least_leads
from haltwise.interfaces.network import Network
from haltwise.model.attention import onnx_attention
from haltwise.model.block import Context, Weigh
from haltwise.model.merging import directions
from haltwise.model.positions import offset_bias, rotation
from haltwise.model.stopping import Peers, Running
from haltwise.model.tokens import Readout
from haltwise_runtime.architecture import CoreOptions
from haltwise_runtime.engine.manifest import NONE, OUTPUT, Manifest, Route
from haltwise_runtime.errors import HaltwiseError


@final
@dataclass(frozen=True, kw_only=True)
class Traits:
    """What a model's encoder and its policy ask of its graphs."""

    stride: int = 1
    axes: int = 1
    is_gated: bool = True
    has_is_read: bool = False  # Whether its tokens say at which of them the head answers.
    merges: bool = False
    retries: bool = False


class Stage(nn.Module):
    """Variants of one `form` differ in nothing but the weights of `own`."""

    def __init__(self, network: Network, traits: Traits, own: Any, form: Hashable = None) -> None:
        super().__init__()
        self.own: Any = own if isinstance(own, nn.Module) else nn.Identity()
        self.network, self.traits, self.form = network, traits, (type(self.own), form)
        self.options = network.core.options


@final
class StepStage(Stage):
    """One pass through a block. `rows` are the tokens that it updates, and then others that only give their keys."""

    def __init__(self, network: Network, traits: Traits, block: nn.Module, drift: nn.Module | None) -> None:
        parts = {"block": block} if drift is None else {"block": block, "drift": drift}
        super().__init__(network, traits, nn.ModuleDict(parts), drift is None)
        self.updates_all = self.options.block_count == 1 and not trims(network)

    def forward(
        self,
        rows: Float[Tensor, "row dim"],
        positions: Float[Tensor, "placed axis"],
        kept: Float[Tensor, "halted channel"],
        keys: Int[Tensor, "input key"],
        key_bias: Float[Tensor, "input key"],
        queries: Int[Tensor, "input query"],
        back: Int[Tensor, " running"],
        stale: Float[Tensor, "stale dim"],
        added: Float[Tensor, "stale dim"],
    ) -> dict[str, Tensor]:
        """`stale` states drift, have something `added`, and then give keys too. `positions` covers rows and those.

        `keys` index all those keys followed by what is `kept`, `queries` the rows, and `back` that grid.
        """
        options, block = self.options, self.own["block"]
        turn = rotation(positions, options.dim // options.heads) if options.rotary else None
        if self.updates_all:
            asked, kv = block.project(rows, turn)
        else:  # The graph keeps only what is used of each projection.
            seen = torch.cat([rows, self.own["drift"](stale) + added]) if "drift" in self.own else rows
            kv, rows = block.project(seen, turn)[1], rows.narrow(0, 0, back.shape[0])
            asked = block.project(rows, None if turn is None else turn.narrow(0, 0, back.shape[0]))[0]
        kv = torch.cat([kv, positions], dim=1) if options.bias_reach else kv  # So that a kept key has its position.
        context = _Attention(torch.cat([kv, kept]), keys, key_bias, queries, back)
        return {"states": block.update(rows, asked, context), "offered": kv}


def trims(network: Network) -> bool:
    """Whether the last step needs to update only the leading tokens."""
    return network.head.reads_pooled_only and not network.core.options.pools_mean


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
@dataclass(frozen=True)
class _Given:
    """A stop rule's surroundings, as a graph's inputs. It notes the windows that it is asked for."""

    corners: Tensor
    is_read: Tensor | None
    peers: Peers
    windows: list[int]
    by_window: Tensor

    def neighbours(self, window: int) -> Tensor:
        self.windows.extend({window} - {*self.windows})
        return self.by_window[min(self.windows.index(window), self.by_window.shape[0] - 1)]


class RuleFacts(NamedTuple):
    memory: Tensor | None  # An example of what it keeps.
    windows: list[int]
    has_logits: bool


@final
class GateStage(Stage):
    """The stop rule. `reads` has the latest read-out of every token, and `order` the running ones, by segment."""

    answers = False  # Whether it also gives the head's tensors, which its rule may have worked out anyway.

    def __init__(self, network: Network, traits: Traits, own: Any, step: int, facts: RuleFacts) -> None:
        memory = facts.memory if step > network.core.options.min_steps else None
        super().__init__(network, traits, own, (memory is None, network.stop_rule._takes_mixed_steps or step))
        self.step, self.windows, self.memory_shape = step, facts.windows, None if memory is None else memory.shape[1:]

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
        is_read: Bool[Tensor, " row"],
        corners: Float[Tensor, "running axis"],
        neighbours: Int[Tensor, "window running neighbour"],
        peers: Int[Tensor, "input query"],
        peer_sizes: Float[Tensor, "input query"],
        is_free: Bool[Tensor, "input query"],
        cells: Int[Tensor, " row"],
        lengths: Int[Tensor, " input"],
        is_segment: Bool[Tensor, "input segment"],
    ) -> dict[str, Tensor]:
        """From `is_read` on, these are the rule's `Surroundings`."""

        def average(values: Tensor) -> Tensor:
            return _weighted_sums(values, members, member_weights)

        tokens, pooled = F.embedding(order, reads), self.own(_pooled(self.options, reads, grid, grid_weights))
        others = Peers(F.embedding(peers, reads), peer_sizes, is_free, cells, lengths, is_segment)
        around = _Given(corners, is_read if self.traits.has_is_read else None, others, self.windows, neighbours)
        given = (inputs, segments, average(tokens), pooled, self.step, tokens, average, running_sizes)
        running = Running(*given, None if self.memory_shape is None else memory, steps, around)
        scores = self.network.stop_rule._scores(self.network, running)
        values = scores.values.float()
        found = {"scores": values.sigmoid(), "logits": values} if scores._are_logits else {"scores": values}
        kept = {"remembered": scores.memory, "shares": scores.shares}
        found |= {name: each for name, each in kept.items() if each is not None}
        if self.traits.merges:
            found["likeness"] = (units := directions(others.reads, is_free)) @ units.mT
        if self.answers and scores.shares is None:
            ids, values = grid[:, :1], F.embedding(grid[:, :1], reads)  # Placeholders: such a head reads only `pooled`.
            readout = Readout(values, ids < 0, ids, steps[..., None], ids + 1, ids, 1, lambda *_: pooled)
            found |= _answers(self, readout, None)
        return found


@final
class HeadStage(Stage):
    """The task's head, on the inputs that `grid` picks out of `reads`."""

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
        is_passed: Bool[Tensor, "input width"],
        counts: Int[Tensor, "input width"],
    ) -> dict[str, Tensor]:
        def pool(*_: Tensor) -> Tensor:
            pooled: Tensor = self.own(_pooled(self.options, reads, grid, grid_weights))
            return pooled

        values = F.embedding(grid, reads) * ~is_padding[..., None]
        readout = Readout(values, is_padding, segment, places, sizes, depths, self.traits.stride, pool, _counts=counts)
        return _answers(self, readout, is_passed if self.traits.has_is_read else None)


def _answers(stage: Stage, readout: Readout, is_passed: Tensor | None) -> dict[str, Tensor]:
    head = stage.network.head
    found = {f"{OUTPUT}{index}": each for index, each in enumerate(tensors_in(head(readout)))}
    return found | {"leads": least_leads(head, readout, is_passed)} if stage.traits.retries else found


def _weighted_sums(rows: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
    return (weights[:, None] @ F.embedding(chosen, rows).to(weights.dtype)).flatten(1).to(rows.dtype)


def _pooled(options: CoreOptions, reads: Tensor, grid: Tensor, weights: Tensor) -> Tensor:
    parts = [F.embedding(grid[:, index], reads) for index in range(options.leading_tokens)]
    if options.unpooled:
        grid, weights = grid[:, options.unpooled :], F.normalize(weights[:, options.unpooled :], p=1)
    parts += [_weighted_sums(reads, grid, weights)] if options.pools_mean else []
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


def stages_of(network: Network, traits: Traits) -> tuple[dict[str, list[Stage]], Manifest]:
    """Each stage's variants, and a manifest with the route of each step up to the cap. Later steps take the cap's."""
    core, options = network.core, network.core.options
    found: dict[str, dict[object, Stage]] = defaultdict(dict)

    def variant(name: str, own: object, stage: Stage) -> int:
        found[name].setdefault(key := (own, stage.form), stage)
        return list(found[name]).index(key)

    facts, routes = _rule_facts(network, traits), list[Route]()
    is_read = isinstance(core.read_out, nn.LayerNorm) or options.exits == "token"
    for step in range(1, options.max_steps + 1):
        of_token, of_input = (core.exits.at(step if options.exits == kind else 0) for kind in ("token", "pooled"))
        block, gate = core.blocks[options.block_at(step)], NONE
        drift = core.drift.layers[step - 3] if options.drift and step > 2 and options.changes_block(step) else None
        if traits.is_gated and options.min_steps <= step < options.max_steps:
            gate = variant("gate", of_input, GateStage(network, traits, of_input, step, facts))
        elif routes and step == options.max_steps and options.exits == "none":
            gate = routes[-1].gate  # Its answer is ignored, and inputs at the cap need not be set apart.
        read = variant("read", of_token, ReadStage(network, traits, of_token)) if is_read else NONE
        head = variant("head", of_input, HeadStage(network, traits, of_input))
        routes.append(
            Route(variant("step", (block, drift), StepStage(network, traits, block, drift)), read, gate, head)
        )
    with torch.no_grad():
        offered = core.block.project(core.zeros(1, options.dim), None)[1].shape[1] + bool(options.bias_reach)
    shape: dict[str, Any] = {"routes": routes, "stride": traits.stride, "axes": traits.axes, "offered": offered}
    shape["ranks"] = network.stop_rule._ranks
    manifest = Manifest(crc32={}, **shape, trims=trims(network), has_logits=facts.has_logits, windows=facts.windows)
    return {name: list(variants.values()) for name, variants in found.items()}, manifest


@torch.no_grad()
def _rule_facts(network: Network, traits: Traits) -> RuleFacts:
    """From asking it at each step about one made-up token."""
    options, zeros, facts = network.core.options, network.core.zeros, RuleFacts(None, [], False)
    ids, rows, yes = zeros(1).long(), zeros(1, options.dim), zeros(1, 1) == 0
    peers = Peers(rows[None], yes.float(), yes, ids, ids + 1, yes)
    around = _Given(zeros(1, traits.axes), None, peers, facts.windows, ids[None, None] - 1)
    for step in range(options.min_steps, options.max_steps) if traits.is_gated else ():
        given = ids, ids, rows, zeros(1, options.pooled_dim), step, rows, torch.clone, ids + 1, facts.memory
        scores = network.stop_rule._scores(network, Running(*given, None, around))
        facts = facts._replace(memory=scores.memory, has_logits=scores._are_logits)
    return facts


def tensors_in(output: Any) -> list[Tensor]:
    found: list[Tensor] = []
    with_tensors(output, lambda each: found.append(each) or each)  # type: ignore[func-returns-value]
    return found
