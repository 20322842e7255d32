"""Train a model, choose its threshold on validation, and save it."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_config, add_data, add_json
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_json(parser)


def run(arguments: Namespace) -> None:
    model = haltwise.train(
        arguments.config,
        arguments.data,
        arguments.out,
        overrides=arguments.overrides,
        overwrite=arguments.overwrite,
        device=arguments.device,
        plugins=arguments.plugin,
    )
    if arguments.json:
        print_json({"out": arguments.out, "threshold": model.threshold, "validation": model._bundle.validation})
