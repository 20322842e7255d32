"""Several modalities as one input, which goes through the core as one sequence."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

import torch
from torch import nn

from haltwise.interfaces.modality import Encoder, Modality
from haltwise.interfaces.samples import Batch, Sample, Segments
from haltwise.model.tokens import Tokens
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import located

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FUSED = "fused"


@final
class Fused(Modality):
    """Its source is a dict with a source for each part. Its segments are those of the parts, one part after another."""

    def __init__(self, parts: Mapping[str, Modality]) -> None:
        super().__init__(self.Options())
        self.parts = parts

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        return {name: part.fit(_Column(self, sources, name)) for name, part in self.parts.items()}

    def restore(self, state: Mapping[str, Any]) -> None:
        for name, part in self.parts.items():
            part.restore(state[name])

    def source_of(self, source: Any, name: str) -> Any:
        found = part_of(source, name, list(self.parts))
        return Path(found) if isinstance(found, str) and not self.parts[name].is_inline else found

    def decode(self, source: Any) -> dict[str, Any]:
        return {name: part.decode(self.source_of(source, name)) for name, part in self.parts.items()}

    def read(self, source: Any) -> Sample:
        samples = []
        for name, part in self.parts.items():
            its_source = self.source_of(source, name)
            with located(name):
                samples.append(part.read(its_source))
        return _joined(samples)

    def augment(self, sample: Sample) -> Sample:
        return _joined([part.augment(each) for part, each in zip(self.parts.values(), sample.parts, strict=True)])

    def perturb(self, sample: Sample, level: float) -> Sample:
        return _joined(
            [part.perturb(each, level) for part, each in zip(self.parts.values(), sample.parts, strict=True)]
        )

    def draw(self, source: Any, axes: "Axes") -> None:
        axes.set_axis_off()
        for index, (name, part) in enumerate(self.parts.items()):
            share = 1 / len(self.parts)
            part.draw(self.source_of(source, name), axes.inset_axes((0, 1 - (index + 1) * share, 1, 0.9 * share)))


@final
class FusedEncoder(Encoder):
    """Each part's own encoder, and an embedding that tells the parts apart."""

    def __init__(self, parts: Sequence[Encoder], dim: int) -> None:
        super().__init__()
        self.parts = nn.ModuleList(parts)
        self.marks = nn.Parameter(0.1 * torch.randn(len(parts), dim))

    def forward(self, batch: Batch) -> Tokens:
        encoded: list[Tokens] = [encoder(part) for encoder, part in zip(self.parts, batch.parts, strict=True)]
        counts = torch.tensor([[len(each.places) for each in part.segments] for part in batch.parts])
        firsts, axes = (
            (counts.cumsum(0) - counts).to(self.marks.device),
            max(each.positions.shape[2] for each in encoded),
        )
        return Tokens(
            torch.cat([each.values + mark for each, mark in zip(encoded, self.marks, strict=True)], dim=1),
            torch.cat([each.is_padding for each in encoded], dim=1),
            torch.cat([each.segment + first[:, None] for each, first in zip(encoded, firsts, strict=True)], dim=1),
            # A sequence's position, repeated on every axis, turns its tokens just as it would alone.
            torch.cat([each.positions.repeat(1, 1, axes)[..., :axes] for each in encoded], dim=1),
            part=torch.cat([torch.full_like(each.segment, index) for index, each in enumerate(encoded)], dim=1),
        )


def part_of(source: Any, name: str, names: Sequence[str]) -> Any:
    spelt = {str(key).casefold(): key for key in source} if isinstance(source, Mapping) else {}
    if name.casefold() not in spelt:
        raise HaltwiseError(
            f"this input has no {name!r}. A fused input is a dict or a JSON object of {', '.join(names)}."
        )
    return source[spelt[name.casefold()]]


def _joined(parts: Sequence[Sample]) -> Sample:
    counts = [len(part.segments.places) for part in parts]
    ids = torch.cat([part.segments.ids.flatten() + sum(counts[:index]) for index, part in enumerate(parts)])
    places = torch.arange(float(sum(counts)))[:, None] + torch.arange(2)
    return Sample(torch.zeros_like(ids, dtype=torch.bool), Segments(ids, places, "segment"), parts=tuple(parts))


class _Column(Sequence[Any]):
    """One part of each source, fetched only when it is asked for."""

    def __init__(self, fused: Fused, sources: Sequence[Any], name: str) -> None:
        self._fused, self._sources, self._name = fused, sources, name

    def __len__(self) -> int:
        return len(self._sources)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return _Column(self._fused, self._sources[index], self._name)
        return self._fused.source_of(self._sources[index], self._name)
