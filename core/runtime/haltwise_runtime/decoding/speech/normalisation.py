"""The spelling in which transcripts are learned and scored."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Literal

from haltwise_runtime.errors import HaltwiseError

MAX_CHARACTERS = 2_000_000  # A day of speech is about 1.3 million.
_APOSTROPHES = "'\u2019\u02bc\uff07"
# Terminal colours, control characters, soft hyphens and marks of direction. Joiners stay: some scripts spell with them.
_UNSPOKEN = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\u202a-\u202e\ufeff]")
_GLYPHS = re.compile(r"[\ufb00-\ufdff\ufe70-\ufefc]+")  # Ligatures and Arabic letter shapes, as copied from a PDF.
_DOTTED_I = str.maketrans({"\u0130": "i"})  # Python lowers it to two characters.
_TURKISH_I = str.maketrans({"\u0130": "i", "I": "\u0131"})
_TURKISH_SHARE = 0.1  # Of all i's. In Turkish, over a third are of the kinds that English lacks.

Spelling = Literal["typed", "turkish", "nfkc"]
"""The last is that of models that saved none. It splits some letters, such as Thai U+0E33."""


def spelling_of(transcripts: Iterable[object]) -> Spelling:
    """Turkish and Azerbaijani pair their capital and small i's in a way of their own."""
    text = "".join(each for each in transcripts if isinstance(each, str))
    own, shared = (sum(map(text.count, letters)) for letters in ("\u0130\u0131", "Ii"))
    return "turkish" if own > _TURKISH_SHARE * (own + shared) else "typed"


def normalise(
    transcript: object, *, lowercase: bool, keep_punctuation: bool, capitals: bool = False, spelling: Spelling = "typed"
) -> str:
    """Any script keeps its letters, marks, digits and symbols. An apostrophe inside a word is no punctuation."""
    if not isinstance(transcript, str):
        raise HaltwiseError(f"a transcript must be text, but one is {str(transcript)[:40]}.")
    if len(transcript) > MAX_CHARACTERS:
        raise HaltwiseError(f"this transcript is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    form: Literal["NFC", "NFKC"] = "NFKC" if spelling == "nfkc" else "NFC"
    text = _UNSPOKEN.sub("", transcript).encode(errors="replace").decode()
    text = unicodedata.normalize(form, _GLYPHS.sub(lambda glyphs: unicodedata.normalize("NFKC", glyphs[0]), text))
    if lowercase:
        text = text.translate({"typed": _DOTTED_I, "turkish": _TURKISH_I, "nfkc": {}}[spelling])
        text = unicodedata.normalize(form, text.lower())
    if not keep_punctuation:
        text = "".join(map(_without_punctuation, f" {text}", text, f"{text[1:]} "))
    if capitals:
        text = (text.replace("i", "\u0130") if spelling == "turkish" else text).upper()
    return " ".join(text.split())


def _without_punctuation(before: str, character: str, after: str) -> str:
    if character in _APOSTROPHES and before.isalnum() and after.isalnum():
        return "'"
    return " " if unicodedata.category(character).startswith("P") else character
