"""Turn a pretrained ViT, BERT or wav2vec2 into a model folder."""

from argparse import ArgumentParser, Namespace

import haltwise
from haltwise.cli.arguments import add_json
from haltwise.cli.output import print_json


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a name on the Hugging Face Hub or in timm, or a folder")
    parser.add_argument("--out", required=True, metavar="DIR", help="the model folder to write")
    parser.add_argument("--overwrite", action="store_true", help="replace a model that is already there")
    add_json(parser)


def run(arguments: Namespace) -> None:
    model = haltwise.convert(arguments.model, arguments.out, overwrite=arguments.overwrite, plugins=arguments.plugin)
    config, source = model._loaded.config, model._loaded.source or {}
    if arguments.json:
        kinds = {"modality": config.modality.name, "task": config.task.name}
        print_json({"out": arguments.out, **source, **kinds, "max_steps": model.max_steps})
        return
    print(f"Saved {arguments.out}: {config.modality.name} {config.task.name}, {model.max_steps} steps.")
    print(f"At full depth it is within {source['error']:.0e} of the original.")
    print(f"To make it halt, train the preset `distil`, or any other, with --init {arguments.out}.")
