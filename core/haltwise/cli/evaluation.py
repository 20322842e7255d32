"""The commands that measure models."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.accelerate import print_choice
from haltwise.cli.common import add_data, add_model, add_split, given_data, load_model, passed, print_table, show, tell
from haltwise_runtime.terminal import add_depth, one_line


def add_evaluate(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    add_split(parser)
    add_depth(parser)
    parser.add_argument("--report", metavar="FILE.html", help="also write a page that shows where the model goes wrong")


def evaluate(arguments: Namespace) -> None:
    """Measure a model's quality and depth on labelled data."""
    options = passed(arguments, "split", "threshold", "steps", "batch_size", "report")
    show(arguments, haltwise.evaluate(load_model(arguments), given_data(arguments), **options), _print_scores)


def _print_scores(report: Mapping[str, Any]) -> None:
    lines = {
        "examples": f"{report['examples']:,}",
        **{name: f"{value:.4f}" for name, value in report["metrics"].items()},
        "threshold": "none: fixed depth" if report["threshold"] is None else f"{report['threshold']:g}",
        "steps": f"{report['mean_steps']:.2f} a token and {report['mean_segment_steps']:.2f} a segment, "
        f"of at most {report['max_steps']}",
        "tokens": ", ".join(f"{share:.0%} at {depth}" for depth, share in enumerate(report["depth_shares"], start=1)),
        "saved": f"{report['saved_by_inputs']:.0%} of the steps by whole inputs, "
        f"and {report['saved_by_segments']:.0%} by segments",
    }
    print_table([], ([one_line(name), value] for name, value in lines.items()), text_columns=2)


def add_calibrate(parser: ArgumentParser) -> None:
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
    parser.add_argument("--fastest", action="store_true", help="try every kind of policy, and save the quickest")
    parser.add_argument(
        "--batch-size", type=int, default=1, metavar="N", help="for --latency-ms and --fastest; default: 1"
    )
    parser.add_argument(
        "--stop-rule", metavar="NAME", help="also change the rule, as to confidence, patience or change"
    )


def calibrate(arguments: Namespace) -> None:
    """Set the threshold for a depth, a latency or a bound on what is lost."""
    goal = passed(arguments, "max_drop", "mean_steps", "latency_ms", "steps")
    options = goal | passed(arguments, "confidence", "fastest", "batch_size", "stop_rule", "split")
    report = haltwise.calibrate(load_model(arguments), given_data(arguments), **options)
    show(arguments, report, print_choice if arguments.fastest else _print_calibration)


def _print_calibration(report: Mapping[str, Any]) -> None:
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


def add_bench(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    add_split(parser)
    parser.add_argument("--batch-size", type=int, nargs="+", action="extend", metavar="N", help="default: 32")
    parser.add_argument("--repeats", type=int, metavar="N", help="how often to time the data; default: 3 to 15")
    parser.add_argument("--plot", metavar="FILE.png", help="also draw quality against time")
    parser.add_argument(
        "--trained",
        metavar="DIR",
        help="also train, or find, models of the adaptive mean depth there, shared and unshared",
    )


def bench(arguments: Namespace) -> None:
    """Time adaptive depth against the best fixed depth and other baselines."""
    options = passed(arguments, "split", "repeats", "plot", "trained")
    options["batch_size"] = arguments.batch_size or 32
    show(arguments, haltwise.bench(load_model(arguments), given_data(arguments), **options), _print_timings)


def _print_timings(report: Mapping[str, Any]) -> None:
    metric, count, rows = report["metric"], report["examples"], report["rows"]
    place = f"{report['device']} in {report['runtime']}, {report['threads']} threads"
    print(f"{count:,} examples on {place}. FLOPs and ms are for one input.")
    print_table(
        ["row", f"{metric} (95%)", "against full (95%)", "agreement", "steps", "MFLOPs"],
        (
            [
                row["name"],
                "{value:.4f} ({low:.3f}, {high:.3f})".format(**row["interval"]),
                "" if row["name"] == "full" else "{value:+.3f} ({low:+.3f}, {high:+.3f})".format(**row["difference"]),
                "" if row["agreement"] is None else f"{row['agreement']:.3f}",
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


def add_trace(parser: ArgumentParser) -> None:
    add_model(parser)
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="FILE.csv")
    parser.add_argument("--no-details", action="store_true", help="leave out the curves and pictures for `compare`")
    add_split(parser)
    add_depth(parser)
    _add_tracing(parser)


def _add_tracing(parser: ArgumentParser) -> None:
    parser.add_argument("--regions", metavar="FILE.csv", help="spans, times or boxes, to set depth against")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--budget", type=float, metavar="SHARE", help="set the threshold for this share of the cap")
    goal.add_argument("--max-drop", type=float, metavar="D", help="or for this loss of quality on validation")


def trace(arguments: Namespace) -> None:
    """Write the depth of every segment of every example, as a CSV file."""
    options = passed(arguments, "out", "split", "threshold", "steps", "budget", "max_drop", "regions", "batch_size")
    frame = haltwise.trace(load_model(arguments), given_data(arguments), details=not arguments.no_details, **options)
    report = {"out": arguments.out, "examples": frame["example"].nunique(), "segments": len(frame)}
    tell(arguments, report, "Wrote {segments:,} segments of {examples:,} examples to {out}".format(**report))


def add_compare(parser: ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        metavar="SOURCE",
        help="a trace, a model folder, a folder of seeds, or an MLflow run's id or name",
    )
    parser.add_argument("--out", required=True, metavar="FILE.html")
    parser.add_argument("--figures", metavar="DIR", help="also save each figure there, as PNG, SVG, PDF and CSV")
    parser.add_argument("--data", action="append", metavar="PATH", help="trace the models on this; NAME=PATH for each")
    add_split(parser)
    _add_tracing(parser)
    parser.add_argument("--tracking-uri", metavar="URI", help="the MLflow store; default: the one that training uses")
    parser.add_argument("--no-track", action="store_true", help="do not log the report to MLflow")


def compare(arguments: Namespace) -> None:
    """Compare where models spend their steps, in one HTML page."""
    options = passed(
        arguments, "figures", "tracking_uri", "budget", "max_drop", "split", "regions", "device", "plugins"
    )
    options["data"] = arguments.data and given_data(arguments, "[^=]+")
    report = haltwise.compare(arguments.sources, arguments.out, track=not arguments.no_track, **options)
    lines = list(report["findings"])
    for group in report["groups"]:
        seeds = f", over {len(group['seeds'])} seeds" if len(group["seeds"]) > 1 else "; seeds were not compared"
        about = f"On {group['examples']:,} {group['split'] or 'traced'} examples{seeds}."
        lines += [f"{group['name']}:", *(f"  {sentence}" for sentence in (about, *group["findings"]))]
    lines += [*(f"warning: {each}" for each in report["warnings"]), f"Wrote {report['out']}"]
    tell(arguments, report, *map(one_line, lines))
