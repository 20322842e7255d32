"""What the two command lines share. It imports nothing heavy, so that `--help` answers at once."""

import io
import os
import re
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from haltwise_runtime.errors import HaltwiseError, Notice, describe, notice
from haltwise_runtime.examples import files_in

if TYPE_CHECKING:
    from haltwise_runtime.pipeline import Pipeline, Reading
    from haltwise_runtime.policy import Outcome

_LISTED_SEGMENTS = 20


def run_command(arguments: Namespace) -> int:
    """Its exit status. A failure is told in a line."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A terminal may not know the script of a transcript or a label.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            _show_notices_plainly()
            arguments.run(arguments)
            sys.stdout.flush()
    except BrokenPipeError:  # The reader, such as `head`, has had enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130
    except Exception as error:
        if arguments.debug:
            raise
        is_plain = isinstance(error, HaltwiseError) or (isinstance(error, OSError) and not hasattr(error, "__notes__"))
        message = error if is_plain else f"{describe(error)}\nRun with --debug to see the traceback."
        print(f"error: {message}", file=sys.stderr)
        return 1
    return 0


def _show_notices_plainly() -> None:
    shown: set[str] = set()
    show_others = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *where: Any, **details: Any) -> None:
        if not issubclass(category, Notice):
            show_others(message, category, *where, **details)
        elif str(message) not in shown:
            shown.add(str(message))
            print(f"notice: {message}", file=sys.stderr)

    warnings.simplefilter("always", Notice)
    warnings.showwarning = show


def add_depth(parser: ArgumentParser) -> None:
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--threshold", type=float, metavar="T", help="0 to 1, higher is deeper; default: the model's")
    depth.add_argument("--steps", type=int, metavar="K", help="run exactly K steps, with no gate")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="default: 32")


def add_speech(parser: ArgumentParser) -> None:
    """With `--format`, which each command line describes in its own way."""
    parser.add_argument("--out", metavar="DIR", help="with --format srt, vtt, txt or png: save a file for each input")
    parser.add_argument("--language", metavar="CODE", help="Whisper: the language that is spoken; default: detected")
    parser.add_argument("--translate", action="store_true", default=None, help="Whisper: write English")
    parser.add_argument("--prompt", metavar="TEXT", help="Whisper: names and terms, as they are to be spelt")


def asked_of(arguments: Namespace) -> dict[str, Any]:
    if arguments.out and not arguments.format:
        raise HaltwiseError("--out goes with --format srt, vtt, txt or png.")
    return {name: getattr(arguments, name) for name in ("language", "translate", "prompt")}


def typed_pairs(texts: Sequence[str], model: "Pipeline") -> list[Any]:
    """For a model of pairs: a query and then its passages, or the texts two by two."""
    if len(texts) < 2 or (len(texts) % 2 and not model.task._ranks):
        usage = "a query and then its passages" if model.task._ranks else "two texts for each input"
        raise HaltwiseError(f"this model takes {usage}, each in quotes of its own.")
    texts = [str(each) for given in texts for each in typed_inputs(given, model.modality)]
    return [(texts[0], list(texts[1:]))] if model.task._ranks else list(zip(texts[::2], texts[1::2], strict=True))


def typed_inputs(given: str, modality: "Reading") -> Iterator[str | Path]:
    """What an argument stands for: itself, or the inputs in a folder."""
    if modality.is_inline:
        if os.path.isfile(given):  # noqa: PTH113  # Unlike pathlib's, this takes a text of any length.
            notice(f"{given!r} is taken as the input itself, not as the file of that name. For a file, use --from.")
        yield given
    elif Path(given).is_dir():
        if not (found := files_in(Path(given), modality.suffixes)):
            raise HaltwiseError(f"{given}: this folder holds no inputs itself. For a data set, use --from.")
        yield from found
    elif re.match(r"(task|modality)\.\w+=", given):
        raise HaltwiseError(f"{given!r} is a setting, not an input. Write --set {given}.")
    else:
        yield given


def check_all_answered(errors: Sequence[str], count: int) -> None:
    if errors:
        raise HaltwiseError(f"{len(errors):,} of {count:,} inputs have no answer. The first: {one_line(errors[0])}")


def answer_line(answer: Mapping[str, Any], summary: list[str] | None, outcome: "Outcome | None") -> str:
    """An input that failed has no summary."""
    if summary is None:
        cells = [f"error={answer['error']}"]
    elif len(steps := answer["steps"]) <= _LISTED_SEGMENTS:
        cells = [*summary, f"steps={steps}"]
    elif outcome and (outcome.parts or [outcome])[0].stand_ins:
        cells = [*summary, f"steps={outcome.mean_steps:.2f} a token, with its padding"]
    else:
        cells = [*summary, f"steps={sum(steps) / len(steps):.2f} on average over {len(steps):,} segments"]
    given = answer["input"]
    texts = [each for each in given if isinstance(each, str)] if isinstance(given, list) else [str(given)]
    return "\t".join(map(one_line, [*texts, *cells]))


def one_line(text: str) -> str:
    """Escape tabs, line breaks and terminal codes."""
    return "".join(char if char.isprintable() else char.encode("unicode_escape").decode() for char in text)
