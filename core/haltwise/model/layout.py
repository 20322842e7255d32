"""A padded batch as flat rows, and which of those rows are still running."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, final

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from numpy.typing import NDArray
from torch import Tensor

from haltwise.model.indexing import PaddedIndex, take, to_device, upload
from haltwise.model.tokens import Tokens
from haltwise_runtime.architecture import Architecture, Window
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Flags, Indices, starts_of
from haltwise_runtime.neighbourhood import agreed, corners_of, pooled_tokens, ranks_of, wholly_sure

_PADDING = {"values": 0, "is_padding": True, "segment": 0, "positions": 0, "part": 0, "is_read": False, "_counts": 0}


@final
class Layout:
    """A batch's real tokens, numbered in order of input, segment and column. No step changes it."""

    def __init__(self, tokens: Tokens, options: Architecture, *, pinned: bool) -> None:
        self.tokens, self._options, self._pins = tokens, options, pinned
        self.batch, self.width = tokens.is_padding.shape
        cells = (~tokens.is_padding.numpy(force=True)).ravel().nonzero()[0]
        ids = tokens.segment.numpy(force=True).ravel()[cells].astype(np.int64)
        self.inputs: Indices = cells // self.width  # By token, as are the next two.
        slots = self.inputs * (count := int(ids.max(initial=0)) + 2) + ids + 1
        order = slots.argsort(kind="stable")
        self.cells: Indices = cells[order]  # Its place in the flattened batch.
        self.segments: Indices = ids[order]  # -1 for a token that only the blocks see.
        self.sizes: Indices = np.bincount(slots, minlength=self.batch * count).reshape(-1, count)[:, 1:].copy()
        self.is_dense = len(cells) == self.batch * self.width and bool((self.cells == cells).all())
        self.is_pinned = self._pinned_tokens() if pinned or tokens._unread else None

    def _pinned_tokens(self) -> Flags:
        is_pinned: Flags = self.segments < 0
        if self._pins:
            is_pinned |= pooled_tokens(self.positions, self._columns, self._options) & self.is_prefix
        return is_pinned

    @property
    def _columns(self) -> Indices:
        """In the read-out."""
        return self.cells % self.width - self.tokens._unread

    @cached_property
    def is_leading(self) -> Flags:
        """Whether a token is pooled on its own."""
        return (self._columns >= 0) & (self._columns < self._options.leading_tokens)

    @cached_property
    def positions(self) -> NDArray[Any]:
        return self.tokens.positions.numpy(force=True).reshape(self.batch * self.width, -1)[self.cells]

    @cached_property
    def log_counts(self) -> NDArray[np.float32] | None:
        """What a stand-in's key adds to attention's scores."""
        counts = self.tokens._counts
        return None if counts is None else np.log(counts.numpy(force=True).ravel()[self.cells], dtype=np.float32)

    @cached_property
    def corners(self) -> NDArray[np.float32]:
        """By input, segment and axis."""
        is_own, slots = self.segments >= 0, self.inputs * self.sizes.shape[1] + self.segments
        return corners_of(slots[is_own], self.positions[is_own], self.sizes.size).reshape(*self.sizes.shape, -1)

    @cached_property
    def groups(self) -> Indices:
        """By input and segment: a number for each part of each input."""
        parts = np.zeros_like(self.sizes)
        if self.tokens.part is not None:
            parts[self.inputs, self.segments] = self.tokens.part.numpy(force=True).ravel()[self.cells]
        groups: Indices = np.arange(self.batch)[:, None] * (parts.max() + 1) + parts
        return groups

    @cached_property
    def ranks(self) -> Indices:
        """By input, segment and axis."""
        return ranks_of(self.groups.ravel(), self.corners.reshape(self.sizes.size, -1)).reshape(self.corners.shape)

    @cached_property
    def is_prefix(self) -> Flags:
        return self.cells % self.width < self.width - self.tokens.written

    @cached_property
    def turns(self) -> Indices | None:
        """0 in the prefix, and from 1 on for written tokens. No token sees a later turn."""
        written = self.tokens.written
        return np.maximum(self.cells % self.width + 1 - (self.width - written), 0) if written else None

    @cached_property
    def pool_weights(self) -> list[NDArray[np.float32]]:
        """Each token's weight in each part of its input's pooled read-out."""
        options = self._options
        weights = [self._columns == column for column in range(options.leading_tokens)]
        is_counted = self._columns >= options.unpooled
        means = (
            [is_counted / np.bincount(self.inputs, is_counted).clip(min=1)[self.inputs]] if options.pools_mean else []
        )
        return [each.astype(np.float32) for each in (*weights, *means)]

    def token_depths(self, depths: Indices) -> Indices:
        """From those of the segments. A pinned token went as deep as any other of the prefix."""
        own: Indices = depths[self.inputs, self.segments]
        if self.is_pinned is None:
            return own
        firsts = self.inputs.searchsorted(np.arange(self.batch))
        deepest = np.maximum.reduceat(own * (self.is_prefix & (self.segments >= 0)), firsts)
        return np.where(self.is_pinned, deepest[self.inputs], own)

    def flatten(self, padded: Float[Tensor, "batch column channel"]) -> Float[Tensor, "token channel"]:
        cells = padded.reshape(-1, padded.shape[2])
        return cells if self.is_dense else take(cells, self.cells)

    def pad(self, rows: Tensor) -> Tensor:
        """By input and column of the read-out, with zeros for padding."""
        if not self.is_dense:
            sources = np.full(self.batch * self.width, len(self.cells))
            sources[self.cells] = np.arange(len(self.cells))
            rows = take(F.pad(rows, (0, 0, 0, 1)), sources)
        padded = rows.view(self.batch, self.width, -1)
        return padded[:, self.tokens._unread :] if self.tokens._unread else padded

    def select(self, chosen: Flags) -> "Layout":
        last = int((self.cells[chosen[self.inputs]] % self.width).max())
        inputs, width = to_device(chosen.nonzero()[0], self.tokens.values), last + 1
        width = self.width if self.tokens.written else width
        fields: Any = {name: each[:, :width].index_select(0, inputs) for name, each in self._fields().items()}
        return Layout(replace(self.tokens, **fields), self._options, pinned=self._pins)

    @staticmethod
    def concat(layouts: Sequence["Layout"]) -> "Layout":
        first, width = layouts[0], max(each.width for each in layouts)
        if any(each.tokens.written for each in layouts):
            raise HaltwiseError("batches with written tokens cannot be joined.")
        tables, fields = [each._fields() for each in layouts], dict[str, Any]()
        for name, like in tables[0].items():
            joined = like.new_full((sum(each.batch for each in layouts), width, *like.shape[2:]), _PADDING[name])
            for into, table in zip(joined.split([each.batch for each in layouts]), tables, strict=True):
                into[:, : table[name].shape[1]] = table[name]
            fields[name] = joined
        return Layout(replace(first.tokens, **fields), first._options, pinned=first._pins)

    def _fields(self) -> dict[str, Tensor]:
        """Without the values themselves, which have become a state's rows."""
        fields = {name: each for name in _PADDING if (each := getattr(self.tokens, name)) is not None}
        return fields | {"values": self.tokens.values[..., :0]}


@final
class ActiveSegments:
    """The running segments, in order of input and id, and the running tokens, which are the rows of a step."""

    def __init__(self, layout: Layout, table: Indices, tokens: Indices, members: Indices | None) -> None:
        self.layout, self.table, self.tokens = layout, table, tokens
        self.inputs, self.ids, self.sizes = table[0], table[1], table[2]  # By segment.
        self.members = members  # The rows that lie in these segments, if not all do. The others are pinned.
        self.counts = np.bincount(layout.inputs[tokens], minlength=layout.batch)  # Each input's rows.
        self.running = self.counts.nonzero()[0]  # The inputs that have any.

    @staticmethod
    def of(layout: Layout, is_running: Flags | None = None) -> "ActiveSegments":
        """`is_running` is by input and segment id. By default all are."""
        inputs, ids = (layout.sizes if is_running is None else is_running).nonzero()
        table, everyone = np.array([inputs, ids, layout.sizes[inputs, ids]]), np.arange(len(layout.cells))
        if is_running is None and not layout.tokens._unread:
            return ActiveSegments(layout, table, everyone, None)
        is_member = layout.segments >= 0
        is_member &= True if is_running is None else is_running[layout.inputs, layout.segments]
        return ActiveSegments._with_pinned(layout, table, everyone, is_member)[0]

    def keep(self, stays: Flags) -> tuple["ActiveSegments", Flags]:
        """Without the segments that halt. Also which rows stay."""
        is_member = stays.repeat(self.sizes)
        if self.members is not None:
            is_member, of_members = np.zeros(len(self.tokens), np.bool_), is_member
            is_member[self.members] = of_members
        return self._with_pinned(self.layout, self.table.compress(stays, axis=1), self.tokens, is_member)

    @staticmethod
    def _with_pinned(
        layout: Layout, table: Indices, tokens: Indices, is_member: Flags
    ) -> tuple["ActiveSegments", Flags]:
        """Pinned tokens go on with the prefix alone, or a written token could learn its future from them."""
        if layout.is_pinned is None:
            return ActiveSegments(layout, table, tokens[is_member], None), is_member
        inputs = layout.inputs[tokens]
        goes_on = np.bincount(inputs[is_member & layout.is_prefix[tokens]], minlength=layout.batch) > 0
        stays = is_member | (layout.is_pinned[tokens] & goes_on[inputs])
        members = is_member[stays].nonzero()[0]
        is_everyone = len(members) == np.count_nonzero(stays)
        return ActiveSegments(layout, table, tokens[stays], None if is_everyone else members), stays

    @cached_property
    def index(self) -> PaddedIndex:
        """Of the rows, by running input."""
        return PaddedIndex(self.counts[self.running])

    @cached_property
    def is_free(self) -> Flags:
        """By row: whether it halts with its own segment."""
        pinned = self.layout.is_pinned
        return np.ones(len(self.tokens), np.bool_) if pinned is None else ~pinned[self.tokens]

    @property
    def places(self) -> tuple[Indices, Indices]:
        """The segments' groups and ranks."""
        return self.layout.groups[self.inputs, self.ids], self.layout.ranks[self.inputs, self.ids]

    def agreed(self, is_sure: Flags, window: Window) -> Flags:
        """The sure segments that have no unsure one within the window. A halted segment is sure."""
        if window == "input":
            return wholly_sure(self.inputs, is_sure)
        return agreed(*self.places, is_sure, window) if window else is_sure

    def own_rows(self, rows: Tensor) -> Tensor:
        return rows if self.members is None else take(rows, self.members)

    def means(self, rows: Float[Tensor, "row channel"]) -> Float[Tensor, "running channel"]:
        """From a row for each of the segments' own tokens."""
        if len(self.sizes) == rows.shape[0]:
            return rows
        weights = (1 / self.sizes).astype(np.float32).repeat(self.sizes)
        return weighted_sums(rows, np.arange(rows.shape[0]), starts_of(self.sizes), weights)


def weighted_sums(rows: Tensor, chosen: Indices, starts: Indices, weights: NDArray[np.float32]) -> Tensor:
    """The sum of each run of the `chosen` rows. An embedding bag does this several times faster than `index_add`."""
    indices, offsets = upload(rows, chosen, starts)
    return torch.embedding_bag(rows, indices, offsets, False, 0, False, to_device(weights, rows))[0]
