"""The commands that make models."""

import os
import re
from argparse import ArgumentParser, Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import haltwise
from haltwise.cli.common import add_config, add_data, given_data, passed, print_json, print_table, show, tell
from haltwise_runtime.terminal import one_line


def add_demo(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="default: runs/demo, or runs/demo-2 and so on if that is taken")


def demo(arguments: Namespace) -> None:
    """Train a tagger, a detector, a transcriber and two classifiers on data made here, and time their halting."""
    from haltwise.demo.tour import REPORT, run_demo

    folder, reports = run_demo(arguments.out and Path(arguments.out), arguments.device, arguments.plugin)
    if arguments.json:
        print_json({"out": str(folder), "report": str(folder / REPORT), "models": reports})
        return
    rows = [
        [
            name if row["name"] == "adaptive" else "",
            report["metric"] if row["name"] == "adaptive" else "",
            row["name"],
            f"{row['metrics'][report['metric']]:.3f}",
            f"{row['mean_steps']:.2f}",
            f"{1000 * row['seconds'] / report['examples']:.3f}",
            f"{row['speedup']:.2f}x",
        ]
        for name, report in reports.items()
        for row in report["rows"]
    ]
    print("\nOn test data. `fixed` is the shallowest fixed depth that kept the quality on validation.")
    print("`shuffled` deals halting's depths out at random, and `confidence` halts without a gate.\n")
    print_table(["model", "metric", "depth", "quality", "steps", "ms an input", "speed-up"], rows, text_columns=3)
    print()
    for name, report in reports.items():
        print(f"{name}: {report['verdict']}")
    print(f"\nThe models and their data are in {folder}. Open {folder / REPORT} to see where their steps go.")


def add_convert(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub or in timm, or a folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")


def convert(arguments: Namespace) -> None:
    """Turn a pretrained ViT, BERT, wav2vec2 or Whisper into a model folder."""
    model = haltwise.convert(arguments.model, arguments.out, **passed(arguments, "overwrite", "plugins"))
    config, source = model._loaded.config, dict(model._loaded.source or {})
    if pinned := re.fullmatch(r"(.+)@([0-9a-f]{40})", source["model"]):
        source |= {"model": pinned[1], "revision": pinned[2]}
    kinds = {"modality": config.modality.name, "task": config.task.name}
    tell(
        arguments,
        {"out": arguments.out, **source, **kinds, "max_steps": model.max_steps},
        f"Saved {arguments.out}: {config.modality.name} {config.task.name}, {model.max_steps} steps.",
        f"At full depth it is within {source['error']:.0e} of the original.",
        f"To make it halt, give it to `haltwise accelerate`, or train any preset with --init {arguments.out}."
        if model.threshold is None
        else "Its padding halts already. To halt pauses too, give it to `haltwise accelerate`.",
    )


def add_train(parser: ArgumentParser) -> None:
    add_config(parser)
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="continue from the checkpoint there, if there is one")
    earlier.add_argument("--overwrite", action="store_true", help="replace a model or a run that is already there")
    parser.add_argument(
        "--init",
        metavar="DIR_OR_NAME",
        help="start from this model's core, and its encoder and head if they fit; or from a pretrained model; or auto",
    )
    parser.add_argument("--seeds", nargs="+", metavar="N", help="train a model with each, into DIR/seed-N")
    parser.add_argument("--freeze", action="store_true", help="leave that core, and a pretrained encoder, as they are")


def train(arguments: Namespace) -> None:
    """Train a model, choose its threshold on validation, and save it."""
    settings = [each for each in arguments.seeds or () if "=" in each]  # Those that follow the flag.
    options = passed(arguments, "config", "out", "init", "resume", "overwrite", "device", "plugins")
    options["overrides"] = [*["freeze=backbone"] * arguments.freeze, *arguments.overrides, *settings]
    if arguments.seeds is None:
        report = _trained(haltwise.train(data=given_data(arguments), **options))
    else:
        seeds = [int(each) if each.isdecimal() else each for each in arguments.seeds if each not in settings]
        models = haltwise.train(data=given_data(arguments), seeds=seeds, **options)
        folders = (str(Path(arguments.out, each._folder.name)) for each in models)
        report = {
            "runs": [
                {"seed": n, "out": out, **_trained(each)} for n, out, each in zip(seeds, folders, models, strict=True)
            ]
        }
    if arguments.json and os.environ.get("RANK", os.environ.get("NODE_RANK", "0")) == "0":
        print_json({"out": arguments.out, **report})


def _trained(model: "haltwise.Model") -> dict[str, Any]:
    each = {
        name: {"threshold": loaded.calibration.threshold, "validation": loaded.calibration.validation}
        for name, loaded in model._streams.items()
    }
    return {"streams": each} if model.streams else each[model._stream]


def add_sync(parser: ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the --out of the run")
    parser.add_argument("--tracking-uri", metavar="URI", help="the MLflow store; default: the run's own")


def sync(arguments: Namespace) -> None:
    """Send MLflow the records that it could not take during training."""
    from haltwise.tracking import tracker

    sent = tracker.sync(Path(arguments.folder).expanduser(), arguments.tracking_uri)
    tell(arguments, {"sent": sent}, f"Sent {sent:,} records." if sent else "Nothing is waiting to be sent.")


def add_probe(parser: ArgumentParser) -> None:
    parser.add_argument(
        "config", metavar="CONFIG", help="a YAML file, probe-lengths and the like, or probe with problem=NAME"
    )
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as probe.seeds=[0]")
    parser.add_argument("--out", required=True, metavar="DIR", help="for the results")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="keep the cells that are already there (the default)")
    earlier.add_argument("--overwrite", action="store_true", help="run them again")


def probe(arguments: Namespace) -> None:
    """Train a grid of small models on a generated problem, and test them on longer inputs."""
    options = passed(arguments, "overrides", "overwrite", "device", "plugins")
    show(arguments, haltwise.probe(arguments.config, arguments.out, **options), _print_probe)


def _print_probe(summary: Mapping[str, Any]) -> None:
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
