"""Train a grid of small models on a generated problem, and test them on longer inputs."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.arguments import add_json, show
from haltwise.cli.output import one_line, print_table


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML file, probe-lengths and the like, or probe with problem=NAME"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as probe.seeds=[0]")
    parser.add_argument("--out", required=True, metavar="DIR", help="for the results")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="keep the cells that are already there (the default)")
    earlier.add_argument("--overwrite", action="store_true", help="run them again")
    add_json(parser)


def run(arguments: Namespace) -> None:
    summary = haltwise.probe(
        arguments.config,
        arguments.out,
        overrides=arguments.overrides,
        overwrite=arguments.overwrite,
        device=arguments.device,
        plugins=arguments.plugin,
    )
    show(arguments, summary, _print)


def _print(summary: Mapping[str, Any]) -> None:
    rows = []
    for point in summary["points"]:
        follows = [each for each in point["spearman"] if each is not None]
        for each in point["by_length"]:
            is_first, is_last = each is point["by_length"][0], each is point["by_length"][-1]
            rows.append([
                *([one_line(point["name"]), f"{point['weights']:,}"] if is_first else ["", ""]),
                each["length"],
                f"{each['accuracy']:.3f}",
                f"{min(each['accuracy_by_seed']):.3f}-{max(each['accuracy_by_seed']):.3f}",
                f"{each['steps']:.1f}",
                f"{min(follows):.2f}-{max(follows):.2f}" if follows and is_last else "",
            ])  # fmt: skip
    print_table(["", "weights", "length", "accuracy", "over seeds", "steps", "Spearman"], rows)
