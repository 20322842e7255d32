"""A language model's input. It is no prefix: the task writes it, so that each of its tokens sees only the past."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import numpy as np
import torch
from torch import Tensor

import haltwise
from haltwise_generation.vocabulary import as_text

if TYPE_CHECKING:
    from matplotlib.axes import Axes

LONGEST_PROMPT = 4096


@final
class Prompt(haltwise.Modality):
    """Text for a language model to read or to continue. It may be empty."""

    default_encoder, only_task = "prompt", "language_model"
    is_inline = True

    @classmethod
    def recognises(cls, source: object) -> bool:
        """The reader gives passages as UTF-8, which tells them from a table's texts."""
        return isinstance(source, bytes)

    def decode(self, source: Any) -> str:
        if isinstance(source, os.PathLike):
            return haltwise.read_text(Path(source))
        if not isinstance(source, str | bytes):
            raise haltwise.HaltwiseError(f"a language model reads strings, but got {type(source).__name__}.")
        return source.decode(errors="replace") if isinstance(source, bytes) else source

    def read(self, source: Any) -> haltwise.Sample:
        """Code points plus one, and then a zero, which is also what pads."""
        if len(text := self.decode(source)) > LONGEST_PROMPT:
            haltwise.notice(f"only the last {LONGEST_PROMPT:,} characters of a prompt are read.")
        points = np.frombuffer(as_text(text[-LONGEST_PROMPT:]).encode("utf-32-le"), np.int32)
        values = torch.from_numpy(np.append(points + 1, np.int32(0)))
        return haltwise.Sample(values, haltwise.windows(len(values), None, "character"))

    def perturb(self, sample: haltwise.Sample, level: float) -> haltwise.Sample:
        """Characters are drawn anew from the text itself."""
        values, own = sample.values.clone(), len(sample.values) - 1
        (places,) = (torch.rand(own) < level / 2).nonzero(as_tuple=True)
        values[places] = sample.values[torch.randperm(own)[: len(places)]]
        return haltwise.Sample(values, sample.segments)

    def draw(self, source: Any, axes: "Axes") -> None:
        axes.text(0, 1, self.decode(source)[-300:], va="top", wrap=True, parse_math=False)
        axes.set_axis_off()


@final
class NoPrefix(haltwise.Encoder):
    """Gives one token of padding, and so nothing."""

    modality = "prompt"

    def __init__(self, options: object, dim: int) -> None:
        super().__init__()
        self.dim = dim

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        values = torch.zeros(len(batch.values), 1, self.dim, device=batch.values.device)
        return haltwise.Tokens.from_sequences(values, values.new_zeros(len(values), dtype=torch.long))


def text_of(values: Tensor) -> str:
    points = values.numpy(force=True)
    return str((points[points > 0] - 1).astype("<i4").tobytes(), "utf-32-le")
