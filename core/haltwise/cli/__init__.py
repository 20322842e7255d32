"""The command line. A command imports its work only when it runs, so that `--help` answers at once."""

import argparse
import sys
from collections.abc import Sequence

from haltwise.cli import accelerate, data, deploying, evaluation, plugins, predict, training
from haltwise_runtime.terminal import run_command

# What declares a command's arguments, and what runs it. Its help is the docstring of that function, or of its module.
_COMMANDS = {
    "accelerate": (accelerate.add_arguments, accelerate.run),
    "demo": (training.add_demo, training.demo),
    "data": (data.add_arguments, data.run),
    "convert": (training.add_convert, training.convert),
    "train": (training.add_train, training.train),
    "sync": (training.add_sync, training.sync),
    "eval": (evaluation.add_evaluate, evaluation.evaluate),
    "predict": (predict.add_arguments, predict.run),
    "calibrate": (evaluation.add_calibrate, evaluation.calibrate),
    "bench": (evaluation.add_bench, evaluation.bench),
    "trace": (evaluation.add_trace, evaluation.trace),
    "compare": (evaluation.add_compare, evaluation.compare),
    "export": (deploying.add_export, deploying.export),
    "serve": (deploying.add_serve, deploying.serve),
    "log-model": (deploying.add_log_model, deploying.log_model),
    "probe": (training.add_probe, training.probe),
    "plugins": (plugins.add_arguments, plugins.run),
}


def main(argv: Sequence[str] | None = None) -> int:
    return run_command(_parse(list(sys.argv[1:] if argv is None else argv)))


def _parse(argv: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="haltwise", description="Adaptive-depth Transformers, with halting that saves measured time."
    )
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, (add_arguments, run) in _COMMANDS.items():
        summary = run.__doc__ or sys.modules[run.__module__].__doc__
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        command.set_defaults(run=run)
        add_arguments(command)
        command.add_argument("--json", action="store_true", help="print JSON alone on standard output")
        shared = command.add_argument_group("for every command")
        shared.add_argument("--plugin", action="append", default=[], metavar="FILE.py", help="also load this plugin")
        shared.add_argument(
            "--disable-plugin",
            dest="plugin",
            action="append",
            type="no:{}".format,
            metavar="NAME",
            help="switch an installed plugin off",
        )
        shared.add_argument("--device", help="cpu, cuda, cuda:1, mps, ...; by default an accelerator, if there is one")
        shared.add_argument("--debug", action="store_true", help="show tracebacks")
    if argv and argv[0] in commands.choices:  # Only a command's own parser lets inputs stand among the options.
        return commands.choices[argv[0]].parse_intermixed_args(argv[1:])
    return parser.parse_args(argv or ["--help"])
