"""What the commands share: their arguments, and output in which users' text is never read as markup."""

import json
import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import haltwise
from haltwise_runtime.errors import HaltwiseError


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file or a preset: classify, transcribe, detect, ...")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as trainer.max_time=2m")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    add_stream(parser)
    parser.add_argument("--precision", default="32", choices=["32", "bf16-mixed", "16-mixed"], help="default: 32")
    parser.add_argument(
        "--set", action="append", default=[], metavar="key=value", help="a decoding setting, such as task.beam=8"
    )


def load_model(arguments: Namespace) -> "haltwise.Model":
    options = passed(arguments, "stream", "device", "precision", "plugins")
    return haltwise.load(arguments.model, overrides=arguments.set, **options)


def passed(arguments: Namespace, *names: str) -> dict[str, Any]:
    """Those options that the command's Python function takes under the same name."""
    return {name: getattr(arguments, "plugin" if name == "plugins" else name) for name in names}


def add_data(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--data",
        required=True,
        action="append",
        metavar="PATH",
        help="a table or a folder; if joint, NAME=PATH for each stream",
    )


def add_stream(parser: ArgumentParser) -> None:
    parser.add_argument("--stream", metavar="NAME", help="one stream of a joint model")


def given_data(arguments: Namespace, name: str = r"\w[\w-]*") -> str | dict[str, str]:
    """A path, or paths by the name of their stream or split. A file that is really called `a=b` is a path."""
    pairs = [None if os.path.lexists(each) else re.fullmatch(f"({name})=(.+)", each) for each in arguments.data]
    named = {pair[1]: pair[2] for pair in pairs if pair}
    if len(named) < len(pairs) > 1:
        raise HaltwiseError("--data is given more than once. Give each a name of its own, as in --data NAME=PATH.")
    return named or str(arguments.data[0])


def add_split(parser: ArgumentParser) -> None:
    parser.add_argument("--split", metavar="NAME", help="default: test, or all of new data that has no splits")


def show(arguments: Namespace, report: Mapping[str, Any], plainly: Callable[[Mapping[str, Any]], None]) -> None:
    """Print a report, which for a joint model may hold one for each stream."""
    if arguments.json:
        print_json(report)
    elif "streams" in report:
        for number, (name, each) in enumerate(report["streams"].items()):
            print("\n" * bool(number) + f"{name}:")
            plainly(each)
    else:
        plainly(report)


def tell(arguments: Namespace, report: Mapping[str, Any], *lines: str) -> None:
    """Print a report as JSON, or these lines for it."""
    print(json.dumps(report) if arguments.json else "\n".join(lines))


def print_json(value: object) -> None:
    print(json.dumps(value))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], *, text_columns: int = 1) -> None:
    """Plain columns that are never wrapped or cut: the first `text_columns` to the left, the others to the right."""
    lines = [[str(cell) for cell in row] for row in (header, *rows) if row]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.ljust(width) if index < text_columns else cell.rjust(width)
            for index, (cell, width) in enumerate(zip(line, widths, strict=True))
        )
        print("  ".join(cells).rstrip())
