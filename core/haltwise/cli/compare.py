"""Compare where models spend their steps, in one HTML page."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_json
from haltwise.cli.output import one_line, print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources", nargs="+", metavar="SOURCE", help="a trace, a model folder, or an MLflow run's id or name"
    )
    parser.add_argument("--out", required=True, metavar="FILE.html")
    parser.add_argument("--figures", metavar="DIR", help="also save each figure there, as a PNG")
    parser.add_argument("--tracking-uri", metavar="URI", help="the MLflow store; default: the one that training uses")
    parser.add_argument("--no-track", action="store_true", help="do not log the report to MLflow")
    add_json(parser)


def run(arguments: Namespace) -> None:
    report = haltwise.compare(
        arguments.sources,
        arguments.out,
        figures=arguments.figures,
        track=not arguments.no_track,
        tracking_uri=arguments.tracking_uri,
    )
    if arguments.json:
        print_json(report)
        return
    lines = list(report["findings"])
    for source in report["sources"]:
        lines += [f"{source['name']}:", *(f"  {sentence}" for sentence in source["findings"])]
    for line in (*lines, *(f"warning: {each}" for each in report["warnings"]), f"Wrote {report['out']}"):
        print(one_line(line))
