"""Answer for each input, with the steps that each of its segments took."""

import json
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import haltwise
from haltwise.cli.common import add_depth, add_model, load_model, one_line, passed
from haltwise.errors import HaltwiseError, describe, notice, suggest
from haltwise.outputs import check_writable

_LISTED_SEGMENTS = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="text for a text model; else a path")
    parser.add_argument("--from", dest="table", metavar="FILE", help="read the inputs from a table or a data set")
    parser.add_argument("--format", metavar="NAME", help="print one file in a task's own format: coco for a detector")
    parser.add_argument("--draw", metavar="DIR", help="also save a picture of each input with its answer")
    parser.add_argument("--explain", metavar="FILE.html", help="also write a page that shows the depth over each input")
    parser.add_argument("--skip-errors", action="store_true", help="give a bad input a line of its own, and go on")
    add_depth(parser)


def run(arguments: Namespace) -> None:
    if bool(arguments.inputs) == bool(arguments.table):
        raise HaltwiseError("give either inputs or --from FILE.")
    from haltwise.inference.predictor import answers, input_examples, row_examples
    from haltwise.interfaces.examples import located

    model = load_model(arguments)
    loaded, task = model._loaded, model._loaded.task
    if arguments.format and arguments.format not in task.formats:
        offered = suggest(arguments.format, task.formats, listed_as="Its formats")
        raise HaltwiseError(f"this model cannot write {arguments.format!r}. {offered}")
    examples: Iterable[haltwise.Example]
    if arguments.table:
        examples = row_examples(model, arguments.table)
    else:
        examples = input_examples(model, _expanded(arguments.inputs, loaded.modality))
    if arguments.draw or arguments.explain:
        from haltwise.report.pictures import check_explainable, draw_answer, explain
    if arguments.draw:
        check_writable(Path(arguments.draw), Path(arguments.draw), "--draw")
    if arguments.explain:
        check_explainable(Path(arguments.explain), len(examples := list(examples)))

    answered = answers(model, examples, **passed(arguments, "batch_size", "threshold", "steps", "skip_errors"))
    held, failures, first_error = [], 0, None
    for number, (example, prediction, outcome) in enumerate(answered, start=1):
        answer = vars(prediction)
        try:
            with located(example.where):
                if outcome and arguments.format:  # Alone, so that one input cannot cost the whole file.
                    task.write(arguments.format, [example], [answer])
                if outcome and arguments.draw:
                    path = draw_answer(loaded, example, answer, Path(arguments.draw), number)
                    print(f"drew {one_line(str(path))}", file=sys.stderr)
        except Exception as error:
            if not arguments.skip_errors:
                raise
            answer, outcome = {"input": answer["input"], "error": describe(error)}, None
        if outcome is None:
            failures, first_error = failures + 1, first_error or answer["error"]
        elif arguments.format or arguments.explain:
            held.append((example, answer, outcome))
        if outcome is None or not arguments.format:
            line = json.dumps(answer) if arguments.json else _line(answer, outcome and task.summarise(answer))
            print(line, file=sys.stderr if arguments.format else sys.stdout, flush=True)
    if arguments.format:
        print(task.write(arguments.format, [each[0] for each in held], [each[1] for each in held]))
    if arguments.explain and held:
        cap = arguments.steps or max(model.max_steps, loaded.policy_for(arguments.threshold, None).most_steps)
        explain(loaded, [(example, outcome) for example, _, outcome in held], cap, Path(arguments.explain))
        print(f"explained in {one_line(arguments.explain)}", file=sys.stderr)
    if failures:
        raise HaltwiseError(
            f"{failures:,} of {number:,} inputs have no answer. The first: {one_line(first_error or '')}"
        )


def _expanded(inputs: list[str], modality: "haltwise.Modality") -> Iterator[object]:
    """A folder stands for the inputs in it."""
    from haltwise.data.formats.archives import ARCHIVE_SUFFIXES
    from haltwise.data.layouts import files_in
    from haltwise.interfaces.fusion import Fused

    for each in inputs:
        if isinstance(modality, Fused):
            try:
                yield json.loads(each)
            except ValueError as error:
                parts = " and ".join(modality.parts)
                raise HaltwiseError(f"an input here is a JSON object of {parts}. Or use --from FILE.jsonl.") from error
        elif modality.is_inline:
            if os.path.isfile(each):  # noqa: PTH113  # Unlike pathlib's, this takes a text of any length.
                notice(f"{each!r} is taken as the input itself, not as the file of that name. For a file, use --from.")
            yield each
        elif Path(each).is_dir():
            if not (found := files_in(Path(each), modality.suffixes)):
                raise HaltwiseError(f"{each}: this folder holds no inputs itself. For a data set, use --from.")
            yield from found
        elif Path(each).suffix.lower() in ARCHIVE_SUFFIXES and not each.lower().endswith(tuple(modality.suffixes)):
            raise HaltwiseError(f"{each}: this is an archive. For the inputs in it, use --from.")
        elif re.match(r"(task|modality)\.\w+=", each):
            raise HaltwiseError(f"{each!r} is a setting, not an input. Write --set {each}.")
        else:
            yield each


def _line(answer: Mapping[str, Any], summary: list[str] | None) -> str:
    """An input that failed has no summary."""
    if summary is None:
        cells = [f"error={answer['error']}"]
    elif len(steps := answer["steps"]) <= _LISTED_SEGMENTS:
        cells = [*summary, f"steps={steps}"]
    else:
        cells = [*summary, f"steps={sum(steps) / len(steps):.2f} on average over {len(steps):,} segments"]
    return "\t".join(map(one_line, [str(answer["input"]), *cells]))
