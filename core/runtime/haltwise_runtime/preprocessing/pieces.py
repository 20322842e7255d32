"""What goes into a tokenizer, and which of its tokens a head reads."""

from collections.abc import Mapping, Sequence
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from haltwise_runtime.preprocessing.segmenting import Span

_MOST_CHARACTERS_A_TOKEN = 32


def encodable(text: str) -> str:
    """With a question mark for each lone surrogate, which the tokenizer refuses."""
    return text.encode(errors="replace").decode()


def head_of(text: str, tokens: int, start: int = 0) -> str:
    """Enough for so many tokens. A huge text is cut before it is tokenised."""
    return encodable(text[start : start + tokens * _MOST_CHARACTERS_A_TOKEN])


def among_marks(values: NDArray[Any], marks: tuple[int, int], fill: int) -> NDArray[Any]:
    """With so many rows before them, and after. Several times faster than np.pad."""
    padded = np.full((sum(marks) + len(values), *values.shape[1:]), fill, values.dtype)
    padded[marks[0] : marks[0] + len(values)] = values
    return padded


@final
class PieceFinder:
    """Groups tokens into the words of transformers' pipeline for entities, quirks included."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        """`model` is that part of a tokenizer's JSON."""
        self._marks_subwords = bool(model.get("continuing_subword_prefix"))
        self._unknown = model["vocab"].get(model["unk_token"]) if "unk_token" in model else model.get("unk_id")

    def begins(self, text: str, ids: Sequence[int], tokens: Sequence[str], spans: Sequence[Span]) -> list[bool]:
        """Whether each token begins a piece. Without a mark such as WordPiece's ##, only a space parts two."""
        if self._marks_subwords:
            found = [len(token) == end - start for token, (start, end) in zip(tokens, spans, strict=True)]
        else:
            found = [start == 0 or " " in text[start - 1 : start + 1] for start, _ in spans]
        return [begins or not index or ids[index] == self._unknown for index, begins in enumerate(found)]


def leads(text: str, segments: Sequence[int], spans: Sequence[Span], places: Sequence[Span]) -> list[bool]:
    """Whether each token answers for its segment: the first does, unless marks come before a letter or a digit."""
    chosen, is_settled = dict[int, int](), set[int]()
    for index, (segment, (start, end)) in enumerate(zip(segments, spans, strict=True)):
        if segment not in is_settled:
            chosen.setdefault(segment, index)
            if text[places[segment][0] : places[segment][0] + 1].isalnum() or any(map(str.isalnum, text[start:end])):
                chosen[segment] = index
                is_settled.add(segment)
    return [chosen[segment] == index for index, segment in enumerate(segments)]
