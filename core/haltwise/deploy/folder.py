"""The model folder: weights in safetensors, all else in JSON, and nothing that runs."""

import json
import tempfile
from collections.abc import Mapping
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save

from haltwise.config.schema import Config
from haltwise.data.examples import located
from haltwise.data.splits import Record
from haltwise.deploy.bundle import PARTS, Bundle, adjust, assemble
from haltwise.errors import HaltwiseError
from haltwise.extension.kinds import spoken
from haltwise.extension.options import parse_options
from haltwise.extension.registry import Registry

FORMAT = 1
WEIGHTS, SPLITS, DESCRIPTION = FILES = ("model.safetensors", "splits.json", "model.json")


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Refuse, before any training, a folder that holds a model or cannot be written."""
    if not overwrite and any((folder / name).exists() for name in FILES):
        raise HaltwiseError(f"{folder} already holds a model. Choose another --out, or pass --overwrite.")
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not nearest.is_dir():
        raise HaltwiseError(f"{nearest} is a file, so {folder} cannot be a model folder. Choose another --out.")
    try:
        tempfile.TemporaryFile(dir=nearest).close()
    except OSError as error:
        raise HaltwiseError(f"{folder} cannot be written: {error.strerror}. Choose another --out.") from error


def write_folder(folder: Path, bundle: Bundle, record: Record) -> None:
    """Write all the files aside first, so that a failure leaves an earlier model whole. Other files are left alone."""
    weights = {name: tensor.cpu().contiguous().clone() for name, tensor in bundle.network.state_dict().items()}
    config = bundle.config.model_dump(mode="json")
    del config["tracking"]  # A server's address may hold a password, and the folder is made to be passed on.
    description = {
        "format": FORMAT,
        "haltwise": version("haltwise"),
        "plugins": plugins_needed(bundle),
        "config": config,
        "stop_rule": {
            "name": "none" if bundle.threshold is None else bundle.config.stop_rule.name,
            "threshold": bundle.threshold,
        },
        "channels": bundle.channels,
        "validation": bundle.validation,
        "task": bundle.states["task"],
        "modality": bundle.states["modality"],
    }
    contents = {
        WEIGHTS: save(weights),
        SPLITS: json.dumps(record).encode(),
        DESCRIPTION: json.dumps(description, indent=1).encode(),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".writing-") as aside:
            for name, content in contents.items():
                Path(aside, name).write_bytes(content)
            for name in contents:
                Path(aside, name).replace(folder / name)
    except OSError as error:
        raise HaltwiseError(f"{folder}: the model could not be saved: {error.strerror}.") from error


def plugins_needed(bundle: Bundle) -> list[dict[str, str | None]]:
    entries = [bundle.registry.find(kind, getattr(bundle.config, kind).name) for kind in PARTS]
    return [
        {
            "kind": each.kind,
            "name": each.name,
            "plugin": each.plugin.name,
            "package": each.plugin.package,
            "version": each.plugin.version,
        }
        for each in entries
    ]


def read_folder(folder: Path, registry: Registry, overrides: Mapping[str, Any]) -> Bundle:
    if not (folder / DESCRIPTION).is_file():
        cause = f"it has no {DESCRIPTION}" if folder.is_dir() else "there is no such folder"
        raise HaltwiseError(f"{folder} is not a model folder: {cause}. Give the --out of `haltwise train`.")
    description = _read_json(folder / DESCRIPTION)
    try:
        if description["format"] > FORMAT:
            raise HaltwiseError(
                f"{folder} has format {description['format']}, and this haltwise reads up to {FORMAT}. Upgrade it."
            )
        with located(str(folder)), torch.random.fork_rng(devices=[]):
            for needed in description["plugins"]:
                _require(needed, registry)
            states = {"modality": description["modality"], "task": description["task"]}
            config = adjust(parse_options(Config, description["config"]), registry, overrides)
            bundle = assemble(config, registry, states)
        bundle.channels = None if description.get("channels") is None else tuple(description["channels"])
        bundle.threshold, bundle.validation = description["stop_rule"]["threshold"], description["validation"]
    except (KeyError, TypeError) as error:
        raise HaltwiseError(f"{folder / DESCRIPTION} is damaged: {error!r}.") from error
    try:
        bundle.network.load_state_dict(load_file(folder / WEIGHTS))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise HaltwiseError(f"{folder / WEIGHTS} is missing, damaged or from another model.") from error
    bundle.network.eval()
    return bundle


def read_record(folder: Path) -> Record:
    record = _read_json(folder / SPLITS)
    if not (isinstance(record, dict) and {"train", "validation"} <= record.keys()):
        raise HaltwiseError(f"{folder / SPLITS} is damaged: it does not list the splits.")
    return record


def _require(needed: dict[str, Any], registry: Registry) -> None:
    if not any((entry.kind, entry.name) == (needed["kind"], needed["name"]) for entry in registry.entries):
        package = needed["package"]
        if needed["version"]:
            way_out = f"Install {package}; the model was trained with version {needed['version']}."
        elif package.endswith(".py"):
            way_out = f"Pass --plugin {package}, or install its package."
        else:
            way_out = f"Define {package} and pass it to haltwise.register, or put it in a file for --plugin."
        if why := registry.why_absent(needed.get("plugin") or package):
            way_out = f"The {why}"
        raise HaltwiseError(
            f"this model needs the {spoken(needed['kind'])} {needed['name']!r}, which is missing. {way_out}"
        )


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise HaltwiseError(f"{path} is missing or damaged: {error}.") from error
