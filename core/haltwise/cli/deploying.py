"""The commands that ship models."""

import gc
import sys
from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.common import add_model, add_stream, load_model, passed, tell
from haltwise.serving.settings import Settings


def add_export(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--out", required=True, metavar="DIR2", help="the folder to write")
    parser.add_argument("--data", metavar="PATH", help="also check the graphs on some of these inputs")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_stream(parser)


def export(arguments: Namespace) -> None:
    """Save a model as ONNX graphs that still halt."""
    report = haltwise.export(arguments.model, **passed(arguments, "out", "data", "stream", "overwrite", "plugins"))
    tell(
        arguments,
        report,
        f"Saved {arguments.out}: {', '.join(report['graphs'])} ({report['bytes'] / 1e6:.1f} MB).",
        f"On {report['inputs']} inputs, at depths {report['depths'][0]} to {report['depths'][-1]}, "
        f"it halts as the model does and is within {report['error']:.0e} of it.",
    )


def add_serve(parser: ArgumentParser) -> None:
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


def serve(arguments: Namespace) -> None:
    """Answer over HTTP, batching inputs by the block that they need next."""
    settings = Settings(**passed(arguments, *vars(Settings())))
    from haltwise.serving.run import listen, make_server

    with listen(settings) as listener:
        server, (host, port, *_) = make_server(load_model(arguments), settings), listener.getsockname()
        url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
        tell(arguments, {"url": url}, f"Serving {arguments.model} at {url}, with POST /predict. Ctrl-C stops it.")
        sys.stdout.flush()
        gc.freeze()  # Or a collection would go through all of the libraries' objects, and hold every request up.
        server.run([listener])


def add_log_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--name", help="also register it under this name")
    parser.add_argument("--tracking-uri", metavar="URI", help="default: the store that training uses")


def log_model(arguments: Namespace) -> None:
    """Log a model or an export to MLflow, as a pyfunc model."""
    report = haltwise.log_model(arguments.model, **passed(arguments, "name", "tracking_uri", "plugins"))
    tell(arguments, report, f"Logged {report['model_uri']} in {report['tracking_uri']}")
