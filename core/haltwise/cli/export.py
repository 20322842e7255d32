"""Save a model as ONNX graphs that still halt."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_json, add_stream
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--out", required=True, metavar="DIR2", help="the folder to write")
    parser.add_argument("--data", metavar="PATH", help="also check the graphs on some of these inputs")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_stream(parser)
    add_json(parser)


def run(arguments: Namespace) -> None:
    options = {"data": arguments.data, "stream": arguments.stream, "overwrite": arguments.overwrite}
    report = haltwise.export(arguments.model, arguments.out, plugins=arguments.plugin, **options)
    if arguments.json:
        print_json(report)
        return
    print(f"Saved {arguments.out}: {', '.join(report['graphs'])} ({report['bytes'] / 1e6:.1f} MB).")
    print(
        f"On {report['inputs']} inputs, at depths {report['depths'][0]} to {report['depths'][-1]}, "
        f"it halts as the model does and is within {report['error']:.0e} of it."
    )
