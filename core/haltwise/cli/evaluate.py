"""Measure a model's quality and depth on labelled data."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.arguments import add_data, add_depth, add_model, add_split, given_data, load_model, show
from haltwise.cli.output import one_line, print_table


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    add_split(parser)
    add_depth(parser)


def run(arguments: Namespace) -> None:
    report = haltwise.evaluate(
        load_model(arguments),
        given_data(arguments),
        split=arguments.split,
        threshold=arguments.threshold,
        steps=arguments.steps,
        batch_size=arguments.batch_size,
    )
    show(arguments, report, _print_report)


def _print_report(report: Mapping[str, Any]) -> None:
    lines = {
        "examples": f"{report['examples']:,}",
        **{name: f"{value:.4f}" for name, value in report["metrics"].items()},
        "threshold": "none: fixed depth" if report["threshold"] is None else f"{report['threshold']:g}",
        "steps": f"{report['mean_steps']:.2f} a token and {report['mean_segment_steps']:.2f} a segment, "
        f"of at most {report['max_steps']}",
        "tokens": ", ".join(f"{share:.0%} at {depth}" for depth, share in enumerate(report["depth_shares"], start=1)),
        "saved": "{saved_by_inputs:.0%} of the steps by whole inputs, and {saved_by_segments:.0%} by segments".format(
            **report
        ),
    }
    print_table([], ([one_line(name), value] for name, value in lines.items()), text_columns=2)
