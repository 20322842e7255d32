"""Answer for each input, with the steps that each of its segments took."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from haltwise.cli.arguments import add_depth, add_model, load_model
from haltwise.cli.output import one_line, print_json
from haltwise.errors import HaltwiseError, suggest

_LISTED_SEGMENTS = 20


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="text for a text model; else a path")
    parser.add_argument("--from", dest="table", metavar="FILE", help="read the inputs from a table or a data set")
    parser.add_argument("--format", metavar="NAME", help="print one file in a task's own format: coco for a detector")
    parser.add_argument("--draw", metavar="DIR", help="also save a picture of each input with its answer")
    add_depth(parser)


def run(arguments: Namespace) -> None:
    if bool(arguments.inputs) == bool(arguments.table):
        raise HaltwiseError("give either inputs or --from FILE.")
    from haltwise.deploy.predictor import data_examples, input_examples, stream

    model = load_model(arguments)
    if arguments.table:
        examples = data_examples(model, arguments.table, needs_targets=False)
    else:
        examples = input_examples(model, arguments.inputs)
    task = model._bundle.task
    if arguments.format and arguments.format not in task.formats:
        offered = suggest(arguments.format, task.formats, listed_as="Its formats")
        raise HaltwiseError(f"this model cannot write {arguments.format!r}. {offered}")
    predictions = stream(model, examples, arguments.batch_size, arguments.threshold, arguments.steps)
    held = []
    for number, (example, answer) in enumerate(zip(examples, map(vars, predictions), strict=True), start=1):
        if arguments.draw:
            from haltwise.analysis.pictures import picture_path, save_picture

            shown = {name: value for name, value in answer.items() if name != "input"}
            save_picture(model._bundle, [(example, shown)], picture_path(Path(arguments.draw), example, number))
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


def _steps(steps: list[int]) -> str:
    if len(steps) <= _LISTED_SEGMENTS:
        return f"steps={steps}"
    return f"steps={sum(steps) / len(steps):.2f} on average over {len(steps):,} segments"
