"""A plain modality, encoder and task, to go with the one component that is being checked."""

from collections.abc import Mapping, Sequence
from typing import Any, final

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.interfaces.head import Adequacy, Head
from haltwise.interfaces.modality import Encoder, Modality
from haltwise.interfaces.samples import Batch, Sample, tiles, windows
from haltwise.interfaces.task import Task
from haltwise.model.tokens import Readout, Tokens
from haltwise.registry.plugins import Entry, Plugin

NAME = "stand-in"
_CHANNELS = 6


def noise(axes: int) -> list[Tensor]:
    """Eight inputs of different sizes."""
    generator = torch.Generator().manual_seed(0)
    shapes = ([9 + 2 * index] if axes == 1 else [4 + index % 3, 4 + index % 4] for index in range(8))
    return [torch.randn(*shape, _CHANNELS, generator=generator) for shape in shapes]


@final
class _Noise(Modality):
    default_encoder = NAME

    def read(self, source: Tensor) -> Sample:
        return Sample(source, windows(len(source), 3, "place") if source.dim() == 2 else tiles(*source.shape[:2], 2))


@final
class _Linear(Encoder):
    def __init__(self, options: object, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(_CHANNELS, dim)

    def forward(self, batch: Batch) -> Tokens:
        return batch.tokens(self.project(batch.values))


@final
class _TwoWayHead(Head):
    is_pooled = True

    def __init__(self, dim: int) -> None:
        super().__init__()
        self.project = nn.Linear(dim, 2)

    def forward(self, readout: Readout) -> Any:
        return self.project(readout.pooled())

    def loss(self, output: Tensor, targets: Sequence[int]) -> Tensor:
        return F.cross_entropy(output, torch.tensor(targets, device=output.device), reduction="none")

    def beliefs(self, values: Tensor) -> Tensor:
        return torch.softmax(self.project(values), dim=-1)[..., None, :]

    def marked_tokens(self, readout: Readout, targets: Sequence[int]) -> Tensor:
        return (readout.segment == 0) & ~readout.is_padding

    def adequacy(self, early: Readout, final: Readout) -> Adequacy:
        agreement = 1 - (self.forward(early).softmax(dim=1) - self.forward(final).softmax(dim=1))[:, 0].abs()
        return Adequacy(agreement[:, None].expand_as(final.sizes), agreement)


@final
class _TwoWay(Task):
    metric = "accuracy"

    def head(self, dim: int) -> Head:
        return _TwoWayHead(dim)

    def encode(self, target: str, sample: Sample) -> int:
        return int(target)

    def decode(self, output: Tensor, batch: Batch) -> list[dict[str, Any]]:
        return [{"label": str(index)} for index in output.argmax(dim=1).tolist()]

    def metrics(self, answers: Sequence[Mapping[str, Any]], targets: Sequence[str]) -> dict[str, float]:
        right = sum(answer["label"] == target for answer, target in zip(answers, targets, strict=True))
        return {"accuracy": right / len(targets)}


_PLUGIN = Plugin(NAME, NAME, origin="program")
ENTRIES = (
    Entry("modality", NAME, _Noise, _PLUGIN),
    Entry("encoder", NAME, _Linear, _PLUGIN),
    Entry("task", NAME, _TwoWay, _PLUGIN),
)
