"""Arguments that several commands share."""

from argparse import ArgumentParser, Namespace

import haltwise


def add_config(parser: ArgumentParser) -> None:
    parser.add_argument("config", metavar="CONFIG", help="a YAML file or a preset: classify, transcribe, detect, ...")
    parser.add_argument("overrides", nargs="*", default=[], metavar="key=value", help="such as trainer.max_time=2m")


def add_model(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="DIR", help="a model folder")
    parser.add_argument("--precision", default="32", choices=["32", "bf16-mixed", "16-mixed"], help="default: 32")
    parser.add_argument(
        "--set", action="append", default=[], metavar="key=value", help="a decoding setting, such as task.beam=32"
    )
    add_json(parser)


def load_model(arguments: Namespace) -> "haltwise.Model":
    return haltwise.load(
        arguments.model,
        device=arguments.device,
        precision=arguments.precision,
        overrides=arguments.set,
        plugins=arguments.plugin,
    )


def add_json(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON alone on standard output")


def add_data(parser: ArgumentParser) -> None:
    parser.add_argument("--data", required=True, metavar="PATH", help="a table, or a data set's folder")


def add_split(parser: ArgumentParser) -> None:
    parser.add_argument("--split", metavar="NAME", help="default: test, or all of new data that has no splits")


def add_depth(parser: ArgumentParser) -> None:
    depth = parser.add_mutually_exclusive_group()
    depth.add_argument("--threshold", type=float, metavar="T", help="0 to 1, higher is deeper; default: the model's")
    depth.add_argument("--steps", type=int, metavar="K", help="run exactly K steps, with no gate")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="default: 32")
