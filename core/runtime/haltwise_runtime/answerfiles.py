"""What the two command lines do with a `--format` that gives each input a file: a transcript, or a mask."""

import re
import sys
from argparse import Namespace
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import final

from haltwise_runtime.decoding.masks import as_png
from haltwise_runtime.decoding.speech.subtitles import FORMATS, as_file
from haltwise_runtime.errors import HaltwiseError, notice, suggest
from haltwise_runtime.pipeline import Answer, Pipeline
from haltwise_runtime.predicting import Growth
from haltwise_runtime.running import Progress


def formats_of(model: Pipeline) -> Collection[str]:
    return FORMATS if model.task._transcribes else ("png",) if model.task._has_masks else ()


@final
class AnswerFiles:
    """Saves each in the folder of `--out`, or else prints a transcript as it grows."""

    def __init__(self, model: Pipeline, arguments: Namespace) -> None:
        format, folder = arguments.format, arguments.out
        if arguments.json or format == "json":
            raise HaltwiseError("give either --format or --json.")
        if format not in (offered := formats_of(model)):
            raise HaltwiseError(
                f"this model cannot write {format!r}. {suggest(format, offered, listed_as='Its formats')}"
            )
        if format == "png" and not folder:
            raise HaltwiseError("--format png needs --out DIR, for the masks' files.")
        self._format, self._folder, self._count = format, folder and Path(folder).expanduser(), 0
        self._growth = Growth(partial(as_file, format), partial(print, end="", flush=True))
        if self._folder:
            if self._folder.is_file() or (self._folder.suffix == f".{format}" and not self._folder.exists()):
                way_out = f" For one file, leave it out and write `> NAME.{format}`." * (format != "png")
                raise HaltwiseError(f"--out names a folder.{way_out}")
            self._folder.mkdir(parents=True, exist_ok=True)

    def watch(self, progress: Progress) -> None:
        if not self._folder:
            self._growth.watch(progress)

    def add(self, answer: Answer) -> None:
        """An input's whole answer, or its `error`."""
        if self._folder and "error" not in answer:
            content = as_png(answer) if self._format == "png" else f"{as_file(self._format, answer)}\n".encode()
            _save(self._folder, answer, self._format, content)
        elif not self._folder and self._growth.end(answer):
            print(flush=True)
            self._count += 1
            if self._count == 2 and self._format != "txt":
                notice("the subtitles of several inputs follow one another. For a file each, give --out DIR.")


def _save(folder: Path, answer: Answer, format: str, content: bytes) -> None:
    """Under its input's name, and never over another file."""
    stem = re.sub(r"[\x00-\x1f]", " ", Path(str(answer["input"])).stem)
    for number in count(1):
        path = folder / f"{stem}{f'-{number}' * (number > 1)}.{format}"
        with suppress(FileExistsError), path.open("xb") as file:
            file.write(content)
            print(f"wrote {path}", file=sys.stderr)
            return
