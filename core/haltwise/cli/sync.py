"""Send MLflow the records that it could not take during training."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from haltwise.cli.arguments import add_json
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --out of the run")
    parser.add_argument("--tracking-uri", metavar="URI", help="the MLflow store; default: the run's own")
    add_json(parser)


def run(arguments: Namespace) -> None:
    from haltwise.tracking.tracker import sync

    sent = sync(Path(arguments.folder).expanduser(), arguments.tracking_uri)
    if arguments.json:
        print_json({"sent": sent})
    else:
        print(f"Sent {sent:,} records." if sent else "Nothing is waiting to be sent.")
