"""Make a pretrained model faster on inputs like yours, within a promise about its answers."""

from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from typing import Any

import haltwise
from haltwise.cli.common import add_data, add_stream, given_data, passed, print_table, show
from haltwise_runtime.terminal import one_line

_NAMES = {"full": "our full depth", "fixed": "best fixed depth", "static": "best static setting"}
_NAMES |= {"whole inputs": "whole inputs halt", "segments": "segments halt"}


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub or in timm, or a folder")
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    goal = parser.add_mutually_exclusive_group()
    goal.add_argument("--max-drop", type=float, metavar="D", help="of the task's metric, with labels; default: 0.01")
    goal.add_argument(
        "--agreement", type=float, metavar="A", help="with the source; default: 0.98 for a label, and else 0.95"
    )
    parser.add_argument("--confidence", type=float, metavar="C", help="guarantee the disagreement with the source")
    parser.add_argument("--top-k", type=int, metavar="K", help="for a reranker: the passages to keep; default: 10")
    parser.add_argument("--max-time", default="10m", metavar="T", help="default: 10m")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="to be fastest at; default: 32")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_stream(parser)


def run(arguments: Namespace) -> None:
    goal = passed(arguments, "max_drop", "agreement", "confidence", "max_time", "batch_size", "top_k")
    options = goal | passed(arguments, "overwrite", "stream", "device", "plugins")
    show(arguments, haltwise.accelerate(arguments.model, given_data(arguments), arguments.out, **options), print_choice)


def print_choice(report: Mapping[str, Any]) -> None:
    metric, goal = report.get("metric"), report["goal"]
    print(
        f"On {report['examples']:,} held-out inputs, at batch {report['batch_size']} "
        f"on {report['device']} with {report['threads']} thread(s):"
    )
    print_table(
        ["", *([metric] if metric else []), "agreement", "steps", "FLOPs", "ms", "speed-up", ""],
        (
            [
                _NAMES.get(row["name"], row["name"]),
                *([f"{row['metrics'][metric]:.4f}"] if metric else []),
                f"{row['agreement']:.3f}",
                f"{row['mean_steps']:.2f}",
                "" if row["name"] == "source" else f"{row['flops_share']:.0%}",
                *([f"{row['ms']:.2f}", f"{row['speedup']:.2f}x"] if row["ms"] else ["not timed", ""]),
                "<- saved" if row["name"] == report["kind"] and row["policy"] == report["policy"] else "",
            ]
            for row in report["rows"]
        ),
    )
    place, reference = f" {one_line(report['out'])}" if "out" in report else "", report["rows"][0]["name"]
    print(f"\nSaved{place}: {report['description']}.")
    if report["kind"] in ("fixed", "static"):
        print(f"No halting was clearly faster than this {report['kind']} setting, so it is the one that runs.")
    print(
        f"It runs at {report['speedup']:.2f}x the speed of {'the source' if reference == 'source' else 'full depth'}."
    )
    if report["guaranteed"]:
        print(f"On {report['certifying_examples']:,} other inputs its mean disagreement was {report['risk']:.4f}.")
        print(report["guarantee"])
        return
    if "agreement" in goal:
        print(f"Promise kept, without labels: the agreement is at least {goal['agreement']:g}.")
    else:
        print(f"Promise kept, with labels: {metric} drops by at most {goal['max_drop']:g}.")
    print("That is measured on these inputs. For a guarantee on others, see --confidence.")
