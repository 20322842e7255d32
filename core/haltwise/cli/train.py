"""Train a model, choose its threshold on validation, and save it."""

import os
from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_config, add_data, add_json, given_data
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    add_config(parser)
    add_data(parser)
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    earlier = parser.add_mutually_exclusive_group()
    earlier.add_argument("--resume", action="store_true", help="continue from the checkpoint there, if there is one")
    earlier.add_argument("--overwrite", action="store_true", help="replace a model or a run that is already there")
    parser.add_argument(
        "--init",
        metavar="DIR_OR_NAME",
        help="start from this model's core, and its encoder and head if they fit; or from a pretrained model",
    )
    parser.add_argument("--freeze", action="store_true", help="leave that core, and a pretrained encoder, as they are")
    add_json(parser)


def run(arguments: Namespace) -> None:
    model = haltwise.train(
        arguments.config,
        given_data(arguments),
        arguments.out,
        overrides=[*["freeze=backbone"] * arguments.freeze, *arguments.overrides],
        init=arguments.init,
        resume=arguments.resume,
        overwrite=arguments.overwrite,
        device=arguments.device,
        plugins=arguments.plugin,
    )
    if arguments.json and os.environ.get("RANK", os.environ.get("NODE_RANK", "0")) == "0":
        each = {
            name: {"threshold": loaded.threshold, "validation": loaded.validation}
            for name, loaded in model._streams.items()
        }
        print_json({"out": arguments.out, **({"streams": each} if model.streams else each[model._stream])})
