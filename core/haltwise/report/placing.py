"""Gives each depth of an outcome back to its segment in the source."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, final

import torch

from haltwise.data.datasets import source_of
from haltwise.data.store import Input, windows_of
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.examples import Example
from haltwise.interfaces.fusion import Fused
from haltwise.interfaces.modality import Modality
from haltwise.interfaces.policy import Outcome
from haltwise.interfaces.samples import Segments


@final
@dataclass(frozen=True)
class Placed:
    """An input, or one part or window of it."""

    part: str
    kind: str
    modality: Modality | None  # None for what was written, whose source is its text.
    source: Any
    segments: Segments
    depths: list[int]
    sizes: list[int]

    @property
    def text(self) -> str | None:
        """The text whose characters its places count, if they do."""
        if self.modality is None:
            return str(self.source)
        decoded = self.modality.decode(self.source) if self.segments.unit == "character" else None
        return decoded if isinstance(decoded, str) else None


def placed(loaded: LoadedModel, example: Example, item: Input, outcome: Outcome) -> Iterator[Placed]:
    config, modality, source, start = loaded.config, loaded.modality, source_of(example), 0
    written = outcome.written
    given = len(outcome.depths) - len(written)
    for window in windows_of(item) if given else ():
        pieces = [("", config.modality.name, modality, source, window)]
        if isinstance(modality, Fused):
            pieces = [
                (name, config.parts[name].modality.name, part, modality.source_of(source, name), sample)
                for (name, part), sample in zip(modality.parts.items(), window.parts, strict=True)
            ]
        for name, kind, its_modality, its_source, sample in pieces:
            own = slice(start, min(start := start + len(sample.segments.places), given))
            yield Placed(
                name, kind or "", its_modality, its_source, sample.segments, outcome.depths[own], outcome.sizes[own]
            )
    if written:
        edges = torch.tensor([0, *accumulate(map(len, written))]).float()
        segments = Segments(torch.arange(len(written)), edges.unfold(0, 2, 1), "character")
        yield Placed("written", "text", None, "".join(written), segments, outcome.depths[given:], outcome.sizes[given:])


def short_name(example: Example) -> str:
    """Its file's name or its row, without the folders of the machine that it was read on."""
    sources = example.source.values() if isinstance(example.source, Mapping) else [example.source]
    file = next((Path(each) for each in sources if isinstance(each, os.PathLike)), None)
    return file.name if file else example.where.replace("\\", "/").rpartition("/")[2]
