"""Reads folders laid out as LibriSpeech is."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import final

import haltwise

_SUFFIX = ".trans.txt"
_DEEPEST = 4  # LibriSpeech/train-clean-100/speaker/chapter
_SPLITS = {"train": "train", "dev": "validation", "val": "validation", "validation": "validation", "test": "test"}


@final
class LibriSpeech(haltwise.Reader):
    """LibriSpeech folders: SPEAKER/CHAPTER/*.trans.txt beside the audio, under train-*, dev-* and test-*."""

    target_kind = "transcript"
    priority = 20
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        return any(_transcripts(path))

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        for file in _transcripts(path):
            named = (re.split(r"[-_]", part.lower())[0] for part in file.relative_to(path).parts[:-1])
            split = next((_SPLITS[name] for name in named if name in _SPLITS), None)
            with haltwise.checking(str(file)):
                yield from _chapter(file, split, request.suffixes)


def _chapter(file: Path, split: str | None, suffixes: frozenset[str]) -> Iterator[haltwise.Example]:
    clips = {each.stem: each for each in sorted(file.parent.iterdir()) if each.suffix.lower() in suffixes}
    named = set()
    for number, line in enumerate(haltwise.read_text(file).split("\n"), start=1):
        if not line.strip():
            continue
        (name, *text), where = line.split(maxsplit=1), f"{file}:{number}"
        with haltwise.checking(where):
            if name not in clips:
                raise haltwise.HaltwiseError(
                    f"no audio file beside it is called {name[:60]!r}. Add it, or remove the line."
                )
            if name in named:
                raise haltwise.HaltwiseError(f"{name!r} has a transcript on an earlier line too. Remove one.")
            named.add(name)
            yield haltwise.Example(clips[name], "".join(text), where, split, group=name.partition("-")[0])
    for name in sorted(clips.keys() - named):
        if not name.startswith("."):
            haltwise.notice("a clip with no transcript was passed over.", where=str(clips[name]))


def _transcripts(path: Path) -> Iterator[Path]:
    if path.is_file() and path.name.lower().endswith(_SUFFIX):
        yield path
    for parent, folders, names in os.walk(path, followlinks=True):
        is_deepest = len(Path(parent).relative_to(path).parts) >= _DEEPEST
        folders[:] = [] if is_deepest else sorted(name for name in folders if not name.startswith("."))
        found = (name for name in sorted(names) if name.lower().endswith(_SUFFIX) and not name.startswith("."))
        yield from (Path(parent, name) for name in found)
