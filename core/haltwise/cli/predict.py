"""Answer for each input, with the steps that each of its segments took."""

from argparse import ArgumentParser, Namespace

from haltwise.cli.arguments import add_depth, add_model, load_model
from haltwise.cli.output import one_line, print_json
from haltwise.errors import HaltwiseError


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("inputs", nargs="*", default=[], metavar="INPUT", help="text for a text model; else a path")
    parser.add_argument("--from", dest="table", metavar="FILE", help="read the inputs from a CSV, TSV or JSONL table")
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
    for prediction in stream(model, examples, arguments.batch_size, arguments.threshold, arguments.steps):
        if arguments.json:
            print_json(vars(prediction))
        else:
            print("\t".join(_shown(name, value) for name, value in vars(prediction).items()))


def _shown(name: str, value: object) -> str:
    text = f"{value:.3f}" if isinstance(value, float) else one_line(str(value))
    return text if name == "input" else f"{name}={text}"
