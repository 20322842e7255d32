"""Measure a model's quality and depth on labelled data."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_data, add_depth, add_model, add_split, load_model
from haltwise.cli.output import one_line, print_json, print_table


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    add_split(parser)
    add_depth(parser)


def run(arguments: Namespace) -> None:
    report = haltwise.evaluate(
        load_model(arguments),
        arguments.data,
        split=arguments.split,
        threshold=arguments.threshold,
        steps=arguments.steps,
        batch_size=arguments.batch_size,
    )
    if arguments.json:
        print_json(report)
        return
    lines = {
        "examples": f"{report['examples']:,}",
        **{name: f"{value:.4f}" for name, value in report["metrics"].items()},
        "threshold": "none: fixed depth" if report["threshold"] is None else f"{report['threshold']:g}",
        "steps": f"{report['mean_steps']:.2f} a token and {report['mean_segment_steps']:.2f} a segment, "
        f"of at most {report['max_steps']}",
        "tokens": ", ".join(f"{share:.0%} at {depth}" for depth, share in enumerate(report["depth_shares"], start=1)),
    }
    print_table([], ([one_line(name), value] for name, value in lines.items()), text_columns=2)
