"""Answer for each input, with the steps that each of its segments took."""

import json
import os
import re
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from pathlib import Path

import haltwise
from haltwise.cli.common import add_depth, add_model, load_model, one_line, print_json
from haltwise.errors import HaltwiseError, notice, suggest

_LISTED_SEGMENTS = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="text for a text model; else a path")
    parser.add_argument("--from", dest="table", metavar="FILE", help="read the inputs from a table or a data set")
    parser.add_argument("--format", metavar="NAME", help="print one file in a task's own format: coco for a detector")
    parser.add_argument("--draw", metavar="DIR", help="also save a picture of each input with its answer")
    parser.add_argument("--explain", metavar="FILE.html", help="also write a page that shows the depth over each input")
    add_depth(parser)


def run(arguments: Namespace) -> None:
    if bool(arguments.inputs) == bool(arguments.table):
        raise HaltwiseError("give either inputs or --from FILE.")
    from haltwise.inference.predictor import data_examples, input_examples, outcomes

    model = load_model(arguments)
    if arguments.table:
        examples = data_examples(model, arguments.table, needs_targets=False)
    else:
        examples = input_examples(model, _expanded(arguments.inputs, model._loaded.modality))
    task = model._loaded.task
    if arguments.format and arguments.format not in task.formats:
        offered = suggest(arguments.format, task.formats, listed_as="Its formats")
        raise HaltwiseError(f"this model cannot write {arguments.format!r}. {offered}")
    if arguments.explain:
        from haltwise.report.pictures import check_explainable, explain

        check_explainable(Path(arguments.explain), len(examples))
    answered = outcomes(model, examples, arguments.batch_size, arguments.threshold, arguments.steps)
    held, explained = [], []
    for number, (example, (prediction, outcome)) in enumerate(zip(examples, answered, strict=True), start=1):
        answer = vars(prediction)
        if arguments.explain:
            explained.append((example, outcome))
        if arguments.draw:
            from haltwise.report.pictures import picture_path, save_picture

            shown = {name: value for name, value in answer.items() if name != "input"}
            path = picture_path(Path(arguments.draw), example, number)
            save_picture(model._loaded, [(example, shown)], path)
            print(f"drew {one_line(str(path))}", file=sys.stderr)
        if arguments.format:
            held.append(answer)
        elif arguments.json:
            print_json(answer)
        else:
            print(
                one_line(str(answer["input"])),
                *map(one_line, task.summarise(answer)),
                _steps(answer["steps"]),
                sep="\t",
            )
    if arguments.format:
        print(task.write(arguments.format, examples, held))
    if arguments.explain:
        explain(
            model._loaded,
            explained,
            arguments.steps or max(model.max_steps, model._loaded.calibration.steps or 0),
            Path(arguments.explain),
        )
        print(f"explained in {one_line(arguments.explain)}", file=sys.stderr)


def _expanded(inputs: list[str], modality: "haltwise.Modality") -> Iterator[object]:
    """A folder stands for the inputs in it."""
    from haltwise.inference.predictor import files_in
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
            if not (found := files_in(Path(each), modality)):
                raise HaltwiseError(f"{each}: this folder holds no inputs itself. For a data set, use --from.")
            yield from found
        elif re.match(r"(task|modality)\.\w+=", each):
            raise HaltwiseError(f"{each!r} is a setting, not an input. Write --set {each}.")
        else:
            yield each


def _steps(steps: list[int]) -> str:
    if len(steps) <= _LISTED_SEGMENTS:
        return f"steps={steps}"
    return f"steps={sum(steps) / len(steps):.2f} on average over {len(steps):,} segments"
