"""Whisper's tokens: those of text, and the marks that tell it what to write."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, final

from tokenizers import Tokenizer

from haltwise_runtime.errors import HaltwiseError, suggest

_UNSPACED = ("zh", "ja", "th", "lo", "my", "yue")
_CUT_SHORT = "\ufffd"  # What a character decodes to until its last byte has come.
_tokenizer = lru_cache(maxsize=4)(Tokenizer.from_str)


@final
class WhisperTokens:
    def __init__(self, state: Mapping[str, Any]) -> None:
        """The tokenizer knows no marks, so no text can become one."""
        self._tokenizer = _tokenizer(state["tokenizer"])
        self.marks: Mapping[str, int] = state["marks"]
        self.languages: dict[str, int] = {code: token for code, (token, _) in state["languages"].items()}
        """By code. An English-only model has none."""
        self.names: dict[str, str] = {"en": "english"} | {code: name for code, (_, name) in state["languages"].items()}

    def code_of(self, language: str) -> str:
        """From a code, such as "de" or "pt-BR", or an English name."""
        known = {each: code for code, name in self.names.items() for each in (code, name)}
        if (given := language.strip().lower().replace("_", "-").partition("-")[0]) in known:
            return known[given]
        if not self.languages:
            raise HaltwiseError(f"the language is {language[:60]!r}, but this model knows only English.")
        hint = suggest(given[:60], self.names if len(given) <= 3 else self.names.values(), listed_as="It knows")
        raise HaltwiseError(f"this model has no language {language[:60]!r}. {hint}")

    def opening(self, language: str, *, translates: bool) -> list[int]:
        task = (
            [self.languages[language], self.marks["translate" if translates else "transcribe"]]
            if self.languages
            else []
        )
        return [self.marks["start"], *task, self.marks["no_times"]]

    def encode(self, text: str) -> list[int]:
        spaced = "".join(f" {word}" for word in text.encode(errors="replace").decode().split())
        return list(self._tokenizer.encode(spaced).ids)

    def words(self, ids: Sequence[int], language: str) -> Iterator[tuple[str, int]]:
        """Each with the space before it, and its number of tokens. In a script without spaces, each token is one."""
        word, count = "", 0
        for piece, length in self._whole_characters(ids):
            if word.strip() and (piece[:1].isspace() or (language in _UNSPACED and piece[:1].isalpha())):
                yield word, count
                word, count = "", 0
            word, count = word + piece, count + length
        if word.strip():
            yield word, count

    def _whole_characters(self, ids: Sequence[int]) -> Iterator[tuple[str, int]]:
        start = 0
        for end in range(1, len(ids) + 1):
            if not (text := self._tokenizer.decode(ids[start:end])).endswith(_CUT_SHORT) or end == len(ids):
                yield text, end - start
                start = end
