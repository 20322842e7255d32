"""Check data as training would: counts, classes, sizes, a picture, and every problem."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.common import add_config, add_data, add_stream, given_data, print_table, show
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.terminal import one_line

_SHOWN_CLASSES = 40
_SHOWN_PLACES = 20
_SHOWN_CHARACTERS = 200


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("action", choices=["check"])
    add_config(parser)
    add_data(parser)
    parser.add_argument("--picture", default="data-check.png", metavar="FILE.png", help="default: data-check.png")
    add_stream(parser)


def run(arguments: Namespace) -> None:
    report = haltwise.check_data(
        arguments.config,
        given_data(arguments),
        stream=arguments.stream,
        picture=arguments.picture,
        overrides=arguments.overrides,
        plugins=arguments.plugin,
    )
    show(arguments, report, _print_report)
    reports = report["streams"].values() if "streams" in report else [report]
    if errors := sum(problem["is_error"] for each in reports for problem in each["problems"]):
        raise HaltwiseError(f"training would stop: the data has {errors:,} error{'s' * (errors > 1)}.")


def _print_report(report: Mapping[str, Any]) -> None:
    if report["splits"]:
        _print_contents(report)
    _print_problems(report)


def _print_contents(report: Mapping[str, Any]) -> None:
    sizes, classes = dict(report["sizes"]), list(report["classes"].items())
    print(f"{report['modality']} {report['task']}" + f", {len(classes):,} {report['counted']}" * bool(classes) + "\n")
    rows = [("(examples)", report["splits"])]
    if any(report["groups"].values()):
        rows.append(("(groups, such as speakers)", report["groups"]))
    rows += [(one_line(label)[:40], counts) for label, counts in classes[:_SHOWN_CLASSES]]
    print_table(["", *report["splits"]], ([name, *(f"{each:,}" for each in counts.values())] for name, counts in rows))
    if len(classes) > _SHOWN_CLASSES:
        print(f"and {len(classes) - _SHOWN_CLASSES:,} rarer ones, which --json lists")
    unit = sizes.pop("unit")
    measured = (f"{name} {' x '.join(f'{side:g}' for side in sides)}" for name, sides in sizes.items())
    print(f"\nSize in {unit}s: {', '.join(measured)}")
    print("\nThe first training examples, as they were read:")
    for each in report["preview"]:
        print(f"  {_short(each['input'])}" + (f" ({each['seconds']:g} s)" if "seconds" in each else ""))
        print(f"    -> {_short(each['target'])}")
    print(f"\nA few examples with their targets: {report['picture']}\n" if report["picture"] else "")


def _short(value: object) -> str:
    text = str(value)
    return one_line(text[:_SHOWN_CHARACTERS]) + " ..." * (len(text) > _SHOWN_CHARACTERS)


def _print_problems(report: Mapping[str, Any]) -> None:
    from haltwise.data.problems import Problem, by_cause

    problems = [Problem(**each) for each in report["problems"]]
    for kind in ("notice", "error"):
        for cause, places in by_cause(problems, are_errors=kind == "error").items():
            if len(places) < 2:
                print(one_line(": ".join([kind, *places, cause])))
                continue
            print(one_line(f"{kind}: {cause} In {len(places):,} places:"))
            for place in places[:_SHOWN_PLACES]:
                print(f"  {one_line(place)}")
            if places[_SHOWN_PLACES:]:
                print(f"  and {len(places) - _SHOWN_PLACES:,} more, which --json lists")
    if report["is_usable"]:
        print("Ready to train.")
