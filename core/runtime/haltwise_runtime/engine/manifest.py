"""What a model's description says of its graphs."""

from typing import Literal, NamedTuple

from pydantic import BaseModel, NonNegativeInt, PositiveInt

from haltwise_runtime.writing.stack import DecoderShape

NONE = -1
STAGES = ("encoder", "step", "read", "gate", "head", "decoder")
OUTPUT = "output_"
"""Begins the name of each of the head's tensors."""
VARIANT = "variant"
"""The input by which a graph is told which block, or which step's exit, to use."""


class Route(NamedTuple):
    """The variant of each stage for one step, or `NONE`."""

    step: int
    read: int
    gate: int
    head: int


class Manifest(BaseModel):
    """The defaults describe an export of format 1."""

    crc32: dict[str, int]
    """By stage."""
    routes: list[Route]
    stride: PositiveInt
    axes: PositiveInt
    offered: NonNegativeInt
    """The channels of a token's keys and values."""
    is_step_heavy: bool = False
    """Whether the other stages are so small beside a step that they need no threads of their own."""
    is_fused: bool = False
    """Whether the step's graph can also read and gate, in the same call."""
    trims: bool = False
    """Whether the last step may pass over the tokens that the head does not read."""
    has_logits: bool = False
    """Whether the gate gives its scores as logits too."""
    ranks: bool = False
    """Whether those are the inputs' own scores, and what counts is how far each trails the best."""
    windows: list[int] = []
    """Those within which the stop rule asks for neighbours."""
    shapes: list[tuple[int, ...]] = []
    """Of an input, for each of the encoder's variants, if it has one for a lower resolution."""
    decoder: DecoderShape | None = None
    precision: Literal["float32", "int8"] = "float32"
