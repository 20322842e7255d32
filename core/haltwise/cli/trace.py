"""Write the depth of every segment of every example, as a CSV file."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_data, add_depth, add_model, add_split, given_data, load_model
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    parser.add_argument("--no-details", action="store_true", help="leave out the curves and pictures for `compare`")
    add_split(parser)
    add_depth(parser)


def run(arguments: Namespace) -> None:
    frame = haltwise.trace(
        load_model(arguments),
        given_data(arguments),
        arguments.out,
        split=arguments.split,
        threshold=arguments.threshold,
        steps=arguments.steps,
        batch_size=arguments.batch_size,
        details=not arguments.no_details,
    )
    examples = frame["example"].nunique()
    if arguments.json:
        print_json({"out": arguments.out, "examples": examples, "segments": len(frame)})
    else:
        print(f"Wrote {len(frame):,} segments of {examples:,} examples to {arguments.out}")
