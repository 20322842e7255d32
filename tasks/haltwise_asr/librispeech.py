"""Reads folders laid out as LibriSpeech is."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import final

import haltwise

_SUFFIX = ".trans.txt"
_DEEPEST = 4  # LibriSpeech/train-clean-100/speaker/chapter
_NOTES = re.compile(r"(readme|licen[cs]e|books|chapters|speakers)(\.\w+)?", re.IGNORECASE)
_LOSSLESS = (".flac", ".wav")
_SPLITS = {"train": "train", "dev": "validation", "val": "validation", "validation": "validation", "test": "test"}


@final
class LibriSpeech(haltwise.Reader):
    """LibriSpeech folders: SPEAKER/CHAPTER/*.trans.txt beside the audio, under train-*, dev-* and test-*."""

    target_kind = "transcript"
    priority = 20
    finds_splits = True

    def recognises(self, path: Path, request: haltwise.ReadRequest) -> bool:
        return any(_is_transcript(file) for files in _folders(path, _DEEPEST) for file in files)

    def read(self, path: Path, request: haltwise.ReadRequest) -> Iterator[haltwise.Example]:
        unused = []
        for files in _folders(path, None):
            named = (re.split(r"[-_]", part.lower())[0] for part in files[0].relative_to(path).parts[:-1])
            split = next((_SPLITS[name] for name in named if name in _SPLITS), None)
            transcripts, used = list(filter(_is_transcript, files)), set[Path]()
            beside = files if path.is_dir() else sorted(path.parent.glob("[!.]*"))
            clips = [each for each in beside if each.suffix.lower() in request.suffixes - {".txt"}]
            for file in transcripts:
                with haltwise.checking(str(file)):
                    yield from _chapter(file, clips, used, split)
            for clip in clips:
                if clip not in used:
                    haltwise.notice("a clip that no transcript's line takes was passed over.", where=str(clip))
            spoken_for = {*clips, *transcripts}
            unused += [each for each in files if each not in spoken_for and not _NOTES.fullmatch(each.name)]
        if unused and request.is_training:
            cause = f"{len(unused):,} file(s) are neither sound nor *{_SUFFIX}, and are not used, such as {unused[0]}."
            haltwise.notice(cause, where=str(path))


def _chapter(file: Path, clips: Sequence[Path], used: set[Path], split: str | None) -> Iterator[haltwise.Example]:
    """Adds to `used`. Of one clip in several formats, a lossless one is taken."""
    by_name = {each.stem: each for each in sorted(clips, key=lambda each: each.suffix.lower() in _LOSSLESS)}
    for number, line in enumerate(haltwise.read_text(file).split("\n"), start=1):
        if not line.strip():
            continue
        (name, *text), where = line.split(maxsplit=1), f"{file}:{number}"
        with haltwise.checking(where):
            if name not in by_name:
                raise haltwise.HaltwiseError(
                    "no audio file beside it has this line's name. Add it, or remove the line."
                )
            if by_name[name] in used:
                raise haltwise.HaltwiseError("this clip has a transcript on an earlier line too. Remove one.")
            used.add(by_name[name])
            yield haltwise.Example(by_name[name], "".join(text), where, split, group=name.partition("-")[0])


def _is_transcript(file: Path) -> bool:
    return file.name.lower().endswith(_SUFFIX)


def _folders(path: Path, deepest: int | None) -> Iterator[list[Path]]:
    """The visible files of each folder that has some. Links are followed, to each folder once."""
    if path.is_file():
        yield [path]
    seen = set()
    for parent, folders, names in os.walk(path, followlinks=True):
        if (real := Path(parent).resolve()) in seen:
            folders.clear()
            continue
        seen.add(real)
        is_deepest = len(Path(parent).relative_to(path).parts) == deepest
        folders[:] = [] if is_deepest else sorted(name for name in folders if not name.startswith("."))
        if files := [Path(parent, name) for name in sorted(names) if not name.startswith(".")]:
            yield files
