"""Answer over HTTP, batching inputs by the block that they need next."""

import gc
import sys
from argparse import ArgumentParser, Namespace
from dataclasses import fields

from haltwise.cli.arguments import add_model, load_model
from haltwise.cli.output import print_json
from haltwise.serving.settings import Settings


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--port", type=int, metavar="N", help="0 takes any that is free; default: %(default)s")
    parser.add_argument("--host", metavar="ADDRESS", help="default: %(default)s, for this machine alone")
    parser.add_argument("--latency-ms", type=float, metavar="M", help="lower the threshold while the p95 is above this")
    parser.add_argument(
        "--min-threshold", type=float, metavar="T", help="but not below this; default: half the model's"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: %(default)s")
    parser.add_argument("--batching", choices=["depth", "whole"], help="whole batches are not refilled; default: depth")
    parser.add_argument("--max-queue", type=int, metavar="N", help="inputs held at once; default: %(default)s")
    parser.add_argument("--max-mb", type=float, metavar="MB", help="the size of a request; default: %(default)s")
    parser.set_defaults(**vars(Settings()))


def run(arguments: Namespace) -> None:
    settings = Settings(**{each.name: getattr(arguments, each.name) for each in fields(Settings)})
    from haltwise.serving.run import listen, make_server

    with listen(settings) as listener:
        server, (host, port, *_) = make_server(load_model(arguments), settings), listener.getsockname()
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        if arguments.json:
            print_json({"url": url})
        else:
            print(f"Serving {arguments.model} at {url}, with POST /predict. Ctrl-C stops it.")
        sys.stdout.flush()
        gc.freeze()  # Or a collection would go through all of the libraries' objects, and hold every request up.
        server.run([listener])
