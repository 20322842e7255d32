"""The command `haltwise-runtime`."""

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import haltwise_runtime
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.examples import Example, files_in
from haltwise_runtime.serving.settings import add_settings
from haltwise_runtime.terminal import (
    add_depth,
    add_speech,
    answer_line,
    asked_of,
    check_all_answered,
    run_command,
    typed_inputs,
    typed_pairs,
)

if TYPE_CHECKING:
    from haltwise_runtime.export import Export
    from haltwise_runtime.pipeline import Pipeline
    from haltwise_runtime.running import Progress

_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx", ".conll", ".npz", ".zip", ".gz")


def main(argv: Sequence[str] | None = None) -> int:
    parser = ArgumentParser(prog="haltwise-runtime", description="Run what `haltwise export` wrote, without torch.")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, add_arguments, run in (("predict", _add_predict, _predict), ("serve", add_settings, _serve)):
        command = commands.add_parser(name, help=run.__doc__, description=run.__doc__, allow_abbrev=False)
        command.set_defaults(run=run)
        command.add_argument("model", metavar="DIR", help="an export's folder")
        add_arguments(command)
        command.add_argument("--threads", type=int, metavar="N", help="default: OMP_NUM_THREADS, or every core")
        command.add_argument(
            "--set", action="append", default=[], metavar="key=value", help="a decoding setting, such as task.beam=8"
        )
        command.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        command.add_argument("--debug", action="store_true", help="show tracebacks")
    argv = list(sys.argv[1:] if argv is None else argv)
    if argv and argv[0] in commands.choices:  # Only a command's own parser lets inputs stand among the options.
        return run_command(commands.choices[argv[0]].parse_intermixed_args(argv[1:]))
    return run_command(parser.parse_args(argv or ["--help"]))


def _add_predict(parser: ArgumentParser) -> None:
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="text for a text model; else a path")
    parser.add_argument("--from", dest="lines", metavar="FILE", help="a file or a pipe with an input on each line")
    parser.add_argument("--skip-errors", action="store_true", help="give a bad input a line of its own, and go on")
    parser.add_argument("--format", metavar="NAME", help="srt, vtt or txt for speech, and png for masks")
    add_speech(parser)
    add_depth(parser)


def _predict(arguments: Namespace) -> None:
    """Answer for each input, with the steps that each of its segments took."""
    if bool(arguments.inputs) == bool(arguments.lines):
        raise HaltwiseError("give either inputs or --from FILE.")
    from haltwise_runtime.answerfiles import AnswerFiles
    from haltwise_runtime.predicting import answers_by_chunk, input_examples

    export, errors, count = _load(arguments).asking(**asked_of(arguments)), list[str](), 0
    files = AnswerFiles(export, arguments) if arguments.format else None

    def watch(progress: "Progress") -> None:
        if files:
            files.watch(progress)
        if progress.share is not None and sys.stderr.isatty() and not (files and sys.stdout.isatty()):
            print(f"{progress.share:4.0%}" if progress.share < 1 else "    ", end="\r", file=sys.stderr, flush=True)

    if arguments.inputs and export.modality.needs_pairs:
        typed = typed_pairs(arguments.inputs, export)
    else:
        typed = [each for given in arguments.inputs for each in typed_inputs(given, export.modality)]
    examples = _listed(Path(arguments.lines), export) if arguments.lines else input_examples(export, typed)
    policy = export.policy_for(arguments.threshold, arguments.steps)
    chunks = answers_by_chunk(export, examples, policy, arguments.batch_size, arguments.skip_errors, watch=watch)
    for _, prediction, outcome in chain.from_iterable(chunks):
        answer, count = vars(prediction), count + 1
        errors += [] if outcome else [answer["error"]]
        if files:
            files.add(answer)
        if not (files and outcome):
            summary = outcome and export.task.summarise(answer)
            line = json.dumps(answer) if arguments.json else answer_line(answer, summary, outcome)
            print(line, file=sys.stderr if files else sys.stdout, flush=True)
    if not count:
        raise HaltwiseError(f"{arguments.lines}: holds no inputs that this model reads.")
    check_all_answered(errors, count)


def _listed(path: Path, export: "Pipeline") -> Iterator[Example]:
    """The files in a folder, or the lines of a file or a pipe. A path in a file counts from that file's folder.

    Tabs part the texts of a pair, and a query from its passages.
    """
    from haltwise_runtime.textfiles import Lines, read_text

    if path.is_dir():
        yield from (Example(each, None, str(each)) for each in files_in(path, export.modality.suffixes))
        return
    if path.suffix.lower() in _TABLES:
        raise HaltwiseError(f"{path}: the runtime reads one input from each line of a text file. Tables need haltwise.")
    lines, home = (Lines(path), path.parent) if path.is_file() else (read_text(path).split("\n"), Path())
    empty = list[Example]()  # Those at the end are no inputs.
    for number, line in enumerate(lines, start=1):
        if text := line.strip():
            source: Any = text if export.modality.is_inline else home / text
            if export.modality.takes_pairs and "\t" in text:
                first, *others = text.split("\t")
                source = (first, others) if export.task._ranks else (first, *others)
            yield from (*empty, Example(source, None, f"{path}:{number}"))
            empty.clear()
        else:
            empty.append(Example("", None, f"{path}:{number}", error="this line is empty."))


def _serve(arguments: Namespace) -> None:
    """Answer over HTTP."""
    from haltwise_runtime.serving.run import serve

    serve(arguments, lambda: _load(arguments))


def _load(arguments: Namespace) -> "Export":
    overrides = {}
    for key, equals, value in (each.partition("=") for each in arguments.set):
        if not (key and equals):
            raise HaltwiseError(f"{key + equals + value!r} is not a setting. Write key=value, such as task.beam=32.")
        with suppress(ValueError):
            value = json.loads(value)
        overrides[key] = value
    return haltwise_runtime.load(arguments.model, threads=arguments.threads, overrides=overrides)._export
