"""Set the threshold for a depth, a latency or a bound on what is lost."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.arguments import add_data, add_model, given_data, load_model, show

_PASSED_ON = ("max_drop", "confidence", "mean_steps", "latency_ms", "steps", "batch_size", "stop_rule", "split")


def add_arguments(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    parser.add_argument("--split", metavar="NAME", help="default: validation, or all of new data that has no splits")
    goal = parser.add_mutually_exclusive_group(required=True)
    goal.add_argument(
        "--max-drop", type=float, metavar="D", help="what may be lost against full depth: 0.01 is a point"
    )
    goal.add_argument("--mean-steps", type=float, metavar="S", help="the executed steps for each token")
    goal.add_argument("--latency-ms", type=float, metavar="M", help="the 95th percentile, measured on this device")
    goal.add_argument("--steps", type=int, metavar="K", help="save this fixed depth in place of halting")
    parser.add_argument(
        "--confidence", type=float, metavar="C", help="guarantee a disagreement with full depth of at most --max-drop"
    )
    parser.add_argument("--batch-size", type=int, default=1, metavar="N", help="for --latency-ms; default: 1")
    parser.add_argument(
        "--stop-rule", metavar="NAME", help="also change the rule, as to confidence, patience or change"
    )


def run(arguments: Namespace) -> None:
    options = {name: getattr(arguments, name) for name in _PASSED_ON}
    show(arguments, haltwise.calibrate(load_model(arguments), given_data(arguments), **options), _print_report)


def _print_report(report: Mapping[str, Any]) -> None:
    threshold, depth = report["threshold"], f"{report['mean_steps']:.2f} of {report['max_steps']} steps"
    saved = "a fixed depth" if threshold is None else f"threshold {threshold:.7g} for the rule {report['stop_rule']!r}"
    print(f"Saved {saved}: {depth} on {report['examples']:,} examples.")
    if threshold == 1:
        print("That is full depth: nothing halts.")
    if metric := report.get("metric"):
        print(f"{metric} {report['metrics'][metric]:.4f}, against {report['full_metrics'][metric]:.4f} at full depth.")
    if "latency_ms" in report:
        print(f"At batch {report['batch_size']}, 95% took at most {report['latency_ms']:.2f} ms on {report['device']}.")
    if report["guaranteed"]:
        print(f"The mean disagreement on these examples is {report['risk']:.4f}.\n{report['guarantee']}")
    elif "max_drop" in report["goal"]:
        print("This is measured, not guaranteed. For a guarantee, add --confidence and give unseen data.")
