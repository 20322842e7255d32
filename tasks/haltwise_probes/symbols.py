"""The input of the problems: a token for each symbol, and nothing that could solve a part of them."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, final

import torch
from pydantic import Field
from torch import nn

import haltwise

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_ABSENT, _UNKNOWN = 0, 1
_MOST_SYMBOLS = 8192
_MOST_FIELDS = 16


@final
class Symbols(haltwise.Modality):
    """Symbols between spaces, each a segment. A symbol may have several fields, as in `key:value`."""

    default_encoder = "symbols"
    is_inline = True

    @classmethod
    def recognises(cls, source: object) -> bool:
        """Only when it is named, since any text would do."""
        return False

    def toy_sources(self) -> list[str]:
        return [
            " ".join(f"{'abc'[(count + place) % 3]}:{count % 2}" for place in range(count)) for count in range(3, 11)
        ]

    def fit(self, sources: Sequence[Any]) -> dict[str, Any]:
        symbols = [each.split(":") for each in {symbol for source in sources for symbol in str(source).split()}]
        fields = min(max(map(len, symbols), default=1), _MOST_FIELDS)
        return {"names": sorted({name for each in symbols for name in each}), "fields": fields}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._ids = {name: number for number, name in enumerate(state["names"], start=_UNKNOWN + 1)}
        self._fields: int = state["fields"]

    def encoder_options(self) -> dict[str, Any]:
        return {"names": len(self._ids) + 2, "fields": self._fields}

    def read(self, source: Any) -> haltwise.Sample:
        if not isinstance(source, str):
            raise haltwise.HaltwiseError(f"symbols are given as a string, but this is a {type(source).__name__}.")
        symbols = [each.split(":") for each in source.split(maxsplit=_MOST_SYMBOLS)]
        if not 0 < len(symbols) <= _MOST_SYMBOLS:
            raise haltwise.HaltwiseError(f"an input must have from 1 to {_MOST_SYMBOLS:,} symbols.")
        if (most := max(map(len, symbols))) > self._fields:
            raise haltwise.HaltwiseError(f"a symbol has {most} fields, but this model reads {self._fields}.")
        ids = [
            [self._ids.get(name, _UNKNOWN) for name in each] + [_ABSENT] * (self._fields - len(each))
            for each in symbols
        ]
        if any(_UNKNOWN in each for each in ids):
            haltwise.notice("an input has a symbol that training never saw.")
        return haltwise.Sample(torch.tensor(ids, dtype=torch.int32), haltwise.windows(len(ids), 1, "symbol"))

    def draw(self, source: Any, axes: "Axes") -> None:
        symbols = source.split()
        for place, symbol in enumerate(symbols):
            axes.text(place + 0.5, 0.5, symbol, ha="center", va="center", rotation=90, fontsize=7, parse_math=False)
        axes.set(xlim=(0, len(symbols)), ylim=(0, 1), yticks=[], xlabel="symbol")


@final
class SymbolEmbedding(haltwise.Encoder):
    """A name has one code in every field, so that matching a pointer to its target is learned once for all names."""

    modality = "symbols"

    class Options(haltwise.Options):
        names: int = Field(default=2, ge=1)
        """Filled in by the modality."""
        fields: int = Field(default=1, ge=1)
        """Likewise."""
        width: int = Field(default=32, ge=1)
        """Of a name's code."""

    def __init__(self, options: Options, dim: int) -> None:
        super().__init__()
        self.codes = nn.Embedding(options.names, options.width)
        self.project = nn.Linear(options.fields * options.width, dim)

    def forward(self, batch: haltwise.Batch) -> haltwise.Tokens:
        return batch.tokens(self.project(self.codes(batch.values).flatten(2)))
