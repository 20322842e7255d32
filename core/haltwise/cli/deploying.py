"""The commands that ship models."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator, Mapping
from typing import Any

import haltwise
from haltwise.cli.common import add_model, add_stream, load_model, passed, tell
from haltwise_runtime.serving.settings import add_settings


def add_export(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--out", required=True, metavar="DIR2", help="the folder to write")
    parser.add_argument("--data", metavar="PATH", help="check the graphs, and what int8 loses, on these inputs")
    parser.add_argument("--int8", action="store_true", help="store and multiply the weights in 8 bits")
    parser.add_argument("--max-drop", type=float, metavar="D", help="what int8 and halting may lose; default: as saved")
    parser.add_argument("--agreement", type=float, metavar="A", help="the same without labels, against full depth")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_stream(parser)


def export(arguments: Namespace) -> None:
    """Save a model as ONNX graphs that still halt."""
    options = passed(arguments, "out", "data", "int8", "max_drop", "agreement", "stream", "overwrite", "plugins")
    report = haltwise.export(arguments.model, **options)
    tell(
        arguments,
        report,
        f"Saved {arguments.out}: {', '.join(report['graphs'])} ({report['bytes'] / 1e6:.1f} MB).",
        f"In float32, on {report['inputs']} inputs, at depths {report['depths'][0]} to {report['depths'][-1]}, "
        f"it halts as the model does and is within {report['error']:.0e} of it.",
        *(_int8_lines(report["int8"]) if "int8" in report else ()),
    )


def _int8_lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield f"{report['layers'] - report['float_layers']} of its {report['layers']} layers are in int8."
    if "goal" not in report:
        return
    changed = "as it was" if report["is_policy_kept"] else "more cautious than it was"
    yield f"Its policy is {changed}: {report['description']}, with {report['mean_steps']:.2f} steps on average."
    if "max_drop" in report["goal"] and "metric" in report:
        ours, full = (report[key][report["metric"]] for key in ("metrics", "full_metrics"))
        kept = f"{report['metric']} is {ours:.3f} against {full:.3f}, within {report['goal']['max_drop']:g}"
    else:
        kept = f"the agreement is {report['agreement']:.3f}"
    yield f"On {report['examples']:,} inputs, against float32 at full depth, {kept}."


def add_serve(parser: ArgumentParser) -> None:
    add_model(parser)
    add_settings(parser)


def serve(arguments: Namespace) -> None:
    """Answer over HTTP, batching inputs by the block that they need next."""
    from haltwise_runtime.serving.run import serve

    serve(arguments, lambda: load_model(arguments)._loaded)


def add_log_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--name", help="also register it under this name")
    parser.add_argument("--tracking-uri", metavar="URI", help="default: the store that training uses")


def log_model(arguments: Namespace) -> None:
    """Log a model or an export to MLflow, as a pyfunc model."""
    report = haltwise.log_model(arguments.model, **passed(arguments, "name", "tracking_uri", "plugins"))
    tell(arguments, report, f"Logged {report['model_uri']} in {report['tracking_uri']}")
