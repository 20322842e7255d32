"""Time adaptive depth against full, the best fixed and shuffled depths."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.arguments import add_data, add_model, add_split, given_data, load_model, show
from haltwise.cli.output import print_table


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    add_split(parser)
    parser.add_argument("--batch-size", type=int, nargs="+", action="extend", metavar="N", help="default: 32")


def run(arguments: Namespace) -> None:
    model = load_model(arguments)
    report = haltwise.bench(model, given_data(arguments), split=arguments.split, batch_size=arguments.batch_size or 32)
    show(arguments, report, print_report)


def print_report(report: Mapping[str, Any]) -> None:
    metric, count = report["metric"], report["examples"]
    print(f"{count:,} examples on {report['device']}, {report['threads']} threads. Times and FLOPs are for one input.")
    print_table(
        ["row", "batch", metric, "less full's (95%)", "steps", "MFLOPs", "ms", "speed-up"],
        (
            [
                row["name"],
                row["batch_size"],
                f"{row['metrics'][metric]:.4f}",
                "" if row["name"] == "full" else "{value:+.3f} ({low:+.3f}, {high:+.3f})".format(**row["difference"]),
                f"{row['mean_steps']:.2f}",
                f"{row['flops'] / count / 1e6:.2f}",
                f"{1000 * row['seconds'] / count:.3f}",
                f"{row['speedup']:.2f}x",
            ]
            for row in report["rows"]
        ),
    )
    by_steps = ", ".join(f"{each['metrics'][metric]:.4f} at {each['steps']}" for each in report["by_steps"])
    print(f"By fixed depth: {by_steps}.")
    print(f"Decoding the files takes a further {1000 * report['read_seconds'] / count:.3f} ms.")
    print(report["verdict"].replace(". At ", ".\nAt "))
