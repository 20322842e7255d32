"""Time adaptive depth against the best fixed depth and other baselines."""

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
    parser.add_argument("--plot", metavar="FILE.png", help="also draw quality against time")
    parser.add_argument(
        "--trained",
        metavar="DIR",
        help="also train, or find, models of the adaptive mean depth there, shared and unshared",
    )


def run(arguments: Namespace) -> None:
    options = {"split": arguments.split, "plot": arguments.plot, "trained": arguments.trained}
    report = haltwise.bench(
        load_model(arguments), given_data(arguments), batch_size=arguments.batch_size or 32, **options
    )
    show(arguments, report, print_report)


def print_report(report: Mapping[str, Any]) -> None:
    metric, count, rows = report["metric"], report["examples"], report["rows"]
    place = f"{report['device']} in {report['runtime']}, {report['threads']} threads"
    print(f"{count:,} examples on {place}. FLOPs and ms are for one input.")
    print_table(
        ["row", f"{metric} (95%)", "against full (95%)", "steps", "MFLOPs"],
        (
            [
                row["name"],
                "{value:.4f} ({low:.3f}, {high:.3f})".format(**row["interval"]),
                "" if row["name"] == "full" else "{value:+.3f} ({low:+.3f}, {high:+.3f})".format(**row["difference"]),
                f"{row['mean_steps']:.2f}" if row["mean_steps"] else "",
                f"{row['flops'] / count / 1e6:.2f}" if row["flops"] else "",
            ]
            for row in rows
            if row["batch_size"] == rows[0]["batch_size"] and row["metrics"]
        ),
    )
    print()
    print_table(
        ["row", "batch", "ms", "speed-up", "inputs/s", "batch p50", "p95 ms", "peak MB"],
        (
            [
                row["name"],
                row["batch_size"],
                f"{1000 * row['seconds'] / count:.3f}",
                f"{row['speedup']:.2f}x",
                f"{row['throughput']:,.0f}",
                f"{row['p50_ms']:.2f}",
                f"{row['p95_ms']:.2f}",
                f"{row['peak_bytes'] / 1e6:.1f}" if row["peak_bytes"] else "",
            ]
            for row in rows
        ),
    )
    by_steps = ", ".join(f"{each['metrics'][metric]:.4f} at {each['steps']}" for each in report["by_steps"])
    print(f"By fixed depth: {by_steps}.")
    print(f"Decoding the files takes a further {1000 * report['read_seconds'] / count:.3f} ms.")
    print(report["verdict"].replace(". At ", ".\nAt "))
