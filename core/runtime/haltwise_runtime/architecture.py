"""The core's settings. Apart from the core, so that a config can be checked without importing torch."""

import math
from dataclasses import dataclass
from typing import Literal, Protocol, final, get_args, runtime_checkable

from haltwise_runtime.errors import HaltwiseError

Execution = Literal["packed", "masked"]
StoreKind = Literal["keep", "hide", "merge"]
Window = int | Literal["input"]
MOST_WINDOW = 64
_MOST_FILLERS = 4096


class Unsupported(HaltwiseError):
    """A block or a task does not allow this store or window."""


@runtime_checkable
class Halting(Protocol):
    """What becomes of segments that a stop rule is sure of. A core's options say it, and so does a policy."""

    @property
    def store(self) -> StoreKind: ...
    @property
    def window(self) -> Window: ...
    @property
    def pinned(self) -> bool: ...


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """What a core computes."""

    dim: int = 128
    heads: int = 4
    mlp_ratio: float = 2.0
    rotary: bool = True
    norm: Literal["before", "after"] = "before"
    """Whether a block normalises what goes into each layer, or its sum with what comes out, as BERT does."""
    norm_eps: float = 1e-5
    activation: Literal["gelu", "gelu_tanh", "relu"] = "gelu"
    layer_scale: bool = False
    """Multiply each layer's output by a learned weight for each channel."""
    final_norm: bool = True
    """Where norms come before their layers, one more follows the last step."""
    bias_reach: int = 0
    """If set, each head learns a bias for each offset from query to key. Longer offsets count as this one."""
    min_steps: int = 1
    max_steps: int = 4
    step_embedding: bool = True
    """Tell the block which step it is on. Without it, steps beyond those of training are like any other."""
    schedule: str | None = None
    """The block that each step uses, as letters: "ABCD" shares nothing. By default one block serves every step."""
    own_norms: bool = False
    """Steps with the same letter share only their matrices, and each keeps its own norms and biases."""
    pooling: Literal["mean", "first", "first+mean", "first+second"] = "mean"
    """What stands for a whole input, side by side: the mean of its tokens, or leading ones such as a class token."""
    unpooled: int = 0
    """How many leading tokens, such as registers, that mean leaves out."""
    exits: Literal["none", "auto", "pooled", "token"] = "none"
    """Give each step before the cap a small network of its own, on the pooled read-out or on every token's."""
    exit_ratio: float = 0.5
    """That network's width, as a share of its input's."""
    last_exit: bool = False
    """The cap has such a network too, as it does once later steps have been cut off."""
    drift: bool = False
    """Give each step a network that predicts how a halted state would have moved on, for the keys that it projects."""
    salience: bool = False
    """Give each step before the cap a probe for how much a token bears on the answer, which `accelerate` fits."""
    matching: bool = False
    """Likewise, a measure of how well a segment matches the first text of its pair."""
    store: StoreKind = "keep"
    """Running tokens still attend to a halted segment's keys, see nothing of it, or take its tokens into their own."""
    window: Window = 0
    """A segment halts only when all within this many segments, along each axis, are sure too; or all of its input."""
    pinned: bool = False
    """Tokens that stand for a whole input, such as a class token, halt with that input and not with a segment."""
    merged: int = 0
    """In a segment that is idle, as Whisper's padding is, one token stands in for up to so many from the start."""

    def __post_init__(self) -> None:
        for name in ("dim", "heads", "min_steps", "max_steps"):
            _require(self, name, getattr(self, name) >= 1, "be at least 1")
        for name in ("bias_reach", "unpooled", "merged"):
            _require(self, name, getattr(self, name) >= 0, "be at least 0")
        is_scheduled = self.schedule is None or len(self.schedule) == self.max_steps
        _require(self, "schedule", is_scheduled, f"have a letter for each of the {self.max_steps} steps")
        multiple = f"be a multiple of {2 * self.heads}, which is twice core.heads"
        _require(self, "dim", not self.dim % (2 * self.heads), multiple)
        _require(self, "mlp_ratio", 1 <= self.dim * self.mlp_ratio < math.inf, "give the feed-forward layer a width")
        _require(self, "store", self.store in get_args(StoreKind), f"be {' or '.join(get_args(StoreKind))}")
        is_window = self.window == "input" or self.window in range(MOST_WINDOW + 1)
        _require(self, "window", is_window, f"be from 0 to {MOST_WINDOW}, or input")
        if self.min_steps > self.max_steps:
            raise HaltwiseError(f"core.min_steps is {self.min_steps}, above core.max_steps, which is {self.max_steps}.")
        if not (1 <= self.dim * self.exit_ratio < math.inf and 0 < self.norm_eps < 1):
            raise HaltwiseError("core.exit_ratio must give an exit a width, and core.norm_eps must lie from 0 to 1.")
        if self.own_norms and self.schedule is None:
            raise HaltwiseError("core.own_norms needs a core.schedule, such as AAAA.")

    @property
    def leading_tokens(self) -> int:
        """How many are pooled one by one."""
        return self.pooling.count("first") + self.pooling.count("second")

    @property
    def _least_steps(self) -> int:
        """That a segment may be reported to take. An idle one shares those of its stand-ins."""
        return 1 if self.merged else self.min_steps

    @property
    def pools_mean(self) -> bool:
        return self.pooling.endswith("mean")

    @property
    def pooled_dim(self) -> int:
        return self.dim * len(self.pooling.split("+"))

    @property
    def block_count(self) -> int:
        return self.max_steps if self.own_norms else len(set(self.schedule or "A"))

    def check_steps(self, steps: int) -> None:
        if self.schedule and steps > self.max_steps:
            raise HaltwiseError(f"this core has no block for step {steps}: it is a stack of {self.max_steps} layers.")

    def changes_block(self, step: int) -> bool:
        return step > 1 and self.block_at(step) != self.block_at(step - 1)

    def block_at(self, step: int) -> int:
        """The index of the block that takes a step, in order of first use. Steps count from 1."""
        if self.schedule is None:
            return 0
        if self.own_norms:
            return step - 1
        return list(dict.fromkeys(self.schedule)).index(self.schedule[step - 1])


@dataclass(frozen=True, kw_only=True)
class TrainingOptions:
    """How a core is initialised and differentiated. None of them changes what given weights answer."""

    dropout: float = 0.0
    locality: float = 0.0
    checkpointing: bool = False
    """Compute each step again in the backward pass, rather than keep what lies inside it."""
    backprop_steps: int | None = None
    """Differentiate only this many steps before the cap. The gradient passes the others unchanged."""

    def __post_init__(self) -> None:
        _require(self, "backprop_steps", self.backprop_steps is None or self.backprop_steps >= 1, "be at least 1")
        _require(self, "dropout", 0 <= self.dropout < 1, "be at least 0 and below 1")


@dataclass(frozen=True, kw_only=True)
class LabOptions:
    """What the probes vary, to set a core beside the theory."""

    cap: Literal["constant", "log", "linear"] = "constant"
    """How an input's own cap grows with its number of tokens. It never passes `max_steps`."""
    cap_rate: float = 1.0
    """A growing cap's steps for each token, or for each doubling."""
    injection: bool = False
    """Add a token's input to its state again at every step, so that it is not worn away in a long loop."""
    fillers: int = 0
    """Learned tokens that hold nothing of the input, and give it room to compute. They run for as long as it does."""
    attention: Literal["softmax", "average_hard"] = "softmax"
    """Average-hard attention takes the mean of the values with the top score. It learns by softmax's gradient."""
    bits: int | None = None
    """Round a block's activations to this many significant bits. float32 has 24, and bfloat16 has 8."""

    def __post_init__(self) -> None:
        _require(self, "cap_rate", 0 < self.cap_rate < math.inf, "be above 0")
        _require(self, "fillers", 0 <= self.fillers <= _MOST_FILLERS, f"be from 0 to {_MOST_FILLERS}")
        _require(self, "bits", self.bits is None or 1 <= self.bits <= 23, "be from 1 to 23, or null for full precision")


@final
@dataclass(frozen=True, kw_only=True)
class CoreOptions(LabOptions, TrainingOptions, Architecture):
    """The `core` section of a config."""

    def __post_init__(self) -> None:
        for group in (Architecture, TrainingOptions, LabOptions):
            group.__post_init__(self)
        is_local = 0 <= self.locality < math.inf and (self.rotary or not self.locality)
        _require(self, "locality", is_local, "be at least 0, and 0 without core.rotary")

    def cap_for(self, length: int) -> int:
        """The most steps for an input of `length` tokens."""
        if self.cap == "constant":
            return self.max_steps
        steps = math.ceil(round(self.cap_rate * (length if self.cap == "linear" else math.log2(length)), 6))
        return min(max(steps, self.min_steps), self.max_steps)


def _require(options: object, name: str, is_met: bool, demand: str) -> None:
    if not is_met:
        raise HaltwiseError(f"core.{name} is {getattr(options, name)!r}; it must {demand}.")


def letters(count: int) -> str:
    """The schedule that shares nothing."""
    return "".join(chr(ord("A") + index) for index in range(count))
