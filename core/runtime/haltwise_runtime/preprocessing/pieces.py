"""Which tokens of a pretrained tokenizer a tagger reads."""

from collections.abc import Mapping, Sequence
from typing import Any, final

_Span = tuple[int, int]


@final
class PieceFinder:
    """Groups tokens into the words of transformers' pipeline for entities, quirks included."""

    def __init__(self, model: Mapping[str, Any]) -> None:
        """`model` is that part of a tokenizer's JSON."""
        self._marks_subwords = bool(model.get("continuing_subword_prefix"))
        self._unknown = model["vocab"].get(model["unk_token"]) if "unk_token" in model else model.get("unk_id")

    def begins(self, text: str, ids: Sequence[int], tokens: Sequence[str], spans: Sequence[_Span]) -> list[bool]:
        """Whether each token begins a piece. Without a mark such as WordPiece's ##, only a space parts two."""
        if self._marks_subwords:
            found = [len(token) == end - start for token, (start, end) in zip(tokens, spans, strict=True)]
        else:
            found = [start == 0 or " " in text[start - 1 : start + 1] for start, _ in spans]
        return [begins or not index or ids[index] == self._unknown for index, begins in enumerate(found)]


def leads(text: str, segments: Sequence[int], spans: Sequence[_Span], places: Sequence[_Span]) -> list[bool]:
    """Whether each token answers for its segment: the first does, unless marks come before a letter or a digit."""
    chosen, is_settled = dict[int, int](), set[int]()
    for index, (segment, (start, end)) in enumerate(zip(segments, spans, strict=True)):
        if segment not in is_settled:
            chosen.setdefault(segment, index)
            if text[places[segment][0] : places[segment][0] + 1].isalnum() or any(map(str.isalnum, text[start:end])):
                chosen[segment] = index
                is_settled.add(segment)
    return [chosen[segment] == index for index, segment in enumerate(segments)]
