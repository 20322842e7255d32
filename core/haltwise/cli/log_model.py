"""Log a model or an export to MLflow, as a pyfunc model."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_json
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--name", help="also register it under this name")
    parser.add_argument("--tracking-uri", metavar="URI", help="default: the store that training uses")
    add_json(parser)


def run(arguments: Namespace) -> None:
    options = {"name": arguments.name, "tracking_uri": arguments.tracking_uri, "plugins": arguments.plugin}
    report = haltwise.log_model(arguments.model, **options)
    if arguments.json:
        print_json(report)
    else:
        print(f"Logged {report['model_uri']} in {report['tracking_uri']}")
