"""The spelling in which transcripts are learned and scored."""

import re
import unicodedata

import haltwise

MAX_CHARACTERS = 2_000_000  # A day of speech is about 1.3 million.
_APOSTROPHES = "'\u2019\u02bc"
# Terminal colours, control characters, soft hyphens and marks of direction. Joiners stay: some scripts spell with them.
_UNSPOKEN = re.compile(r"\x1b\[[0-9;]*m|[\x00-\x08\x0e-\x1f\x7f\xad\u200b\u200e\u200f\u202a-\u202e\ufeff]")


def normalise(transcript: object, *, lowercase: bool, keep_punctuation: bool) -> str:
    """Any script keeps its letters, marks, digits and symbols. An apostrophe inside a word is no punctuation."""
    if not isinstance(transcript, str):
        raise haltwise.HaltwiseError(f"a transcript must be text, but one is {str(transcript)[:40]}.")
    if len(transcript) > MAX_CHARACTERS:
        raise haltwise.HaltwiseError(f"this transcript is over the limit of {MAX_CHARACTERS:,} characters. Split it.")
    text = unicodedata.normalize("NFKC", _UNSPOKEN.sub("", transcript).encode(errors="replace").decode())
    if lowercase:
        text = unicodedata.normalize("NFKC", text.lower())
    if not keep_punctuation:
        text = "".join(map(_without_punctuation, f" {text}", text, f"{text[1:]} "))
    return " ".join(text.split())


def _without_punctuation(before: str, character: str, after: str) -> str:
    if character in _APOSTROPHES and before.isalnum() and after.isalnum():
        return "'"
    return " " if unicodedata.category(character).startswith("P") else character
