"""The model folder: weights in safetensors, all else in JSON, and nothing that runs."""

import contextlib
import json
import re
import zlib
from collections.abc import Collection, Mapping
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from haltwise.config.layers import ALONE
from haltwise.config.schema import Config
from haltwise.data.splits import Record
from haltwise.inference.assembly import adjust, assemble, components, share
from haltwise.inference.graphs import Graphs, hollow, in_graphs
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.network import Network
from haltwise.model.linear import unfilled
from haltwise.outputs import check_writable, finish_writing, write_outputs, write_together
from haltwise.registry.hooks import PROJECT, spoken
from haltwise.registry.registry import Registry
from haltwise_runtime.description import (
    DESCRIPTION,
    FORMAT,
    WEIGHTS,
    bad_file,
    check_file,
    facts_in,
    intact,
    read_description,
    read_json,
)
from haltwise_runtime.engine.manifest import Manifest
from haltwise_runtime.errors import HaltwiseError, describe, notice, suggest
from haltwise_runtime.examples import located
from haltwise_runtime.export import open_driver
from haltwise_runtime.options import parse_options

SPLITS = "splits.json"
FILES = WEIGHTS, SPLITS, DESCRIPTION
TRACE, CHECKPOINT = "validation-trace.csv", "checkpoint.pt"
_SHARED = "core."  # In a joint model, every other weight's name begins with its stream's and a slash.


def check_destination(folder: Path, *, overwrite: bool) -> None:
    """Refuse, before any training, a folder that holds a model or cannot be written."""
    if not overwrite and holds_model(folder):
        raise HaltwiseError(f"{folder} already holds a model. Choose another --out, or pass --overwrite.")
    check_writable(folder, folder)


def holds_model(folder: Path) -> bool:
    finish_writing(folder)
    return any((folder / name).exists() for name in FILES)


def write_folder(
    folder: Path,
    models: Mapping[str, LoadedModel],
    records: Mapping[str, Record],
    extras: Mapping[str, bytes] = {},
    *,
    checkpoint: str | None = None,
) -> None:
    """A failure leaves an earlier model whole. Other files are left alone. `checkpoint` marks where it came from."""
    weights = {
        _stored_name(stream, name): tensor.cpu().contiguous().clone()
        for stream, loaded in models.items()
        for name, tensor in loaded.network.distinct_weights().items()
        if not (loaded.graphs and name.startswith(in_graphs(loaded.network)))
    }
    described = {stream: _describe(loaded) for stream, loaded in models.items()}
    stored = save(weights)
    description = {
        "format": FORMAT,
        "haltwise": version("haltwise"),
        "weights_crc32": zlib.crc32(stored),
        "checkpoint": checkpoint,
        **described.get(ALONE, {"streams": described}),
    }
    splits = json.dumps(records.get(ALONE, {"streams": records})).encode()
    files = {**extras, WEIGHTS: stored, SPLITS: splits, DESCRIPTION: json.dumps(description, indent=1).encode()}
    write_together(folder, files)


def came_from(folder: Path, checkpoint: str) -> bool:
    """Whether the folder holds a sound model that was written with this mark."""
    try:
        _check_weights(folder)
        return bool(_read_description(folder).get("checkpoint") == checkpoint)
    except HaltwiseError:
        return False


def trace_files(folder: Path) -> list[Path]:
    """Its validation trace and that trace's details, as far as it has them."""
    return list(folder.glob(f"{Path(TRACE).stem}.*"))


def run_of(folder: Path) -> str | None:
    """The key of the training run that wrote it."""
    found = re.match(r"[0-9a-f]{32}", str(_read_description(folder).get("checkpoint")))
    return found[0] if found else None


def write_stop_rules(folder: Path, models: Mapping[str, LoadedModel]) -> None:
    """Save these streams' rules and thresholds. Settings that were overridden for this run alone stay as they were."""
    description = _read_description(folder)
    for stream, loaded in models.items():
        stored, new = description if stream == ALONE else description["streams"][stream], _describe(loaded)
        trained = {(each["kind"], each["name"]): each for each in stored["plugins"]}  # With the digests of that time.
        stored["plugins"] = [trained.get((each["kind"], each["name"]), each) for each in new["plugins"]]
        stored.update({key: new[key] for key in ("stop_rule", "validation")})
        stored["config"]["stop_rule"] = new["config"]["stop_rule"]
        if loaded.calibration.policy.as_json() or loaded.calibration.scale < 1:
            description["format"] = FORMAT  # An older release would pass over these, and answer otherwise.
    write_outputs({folder / DESCRIPTION: json.dumps(description, indent=1).encode()})


def _stored_name(stream: str, name: str) -> str:
    return name if stream == ALONE or name.startswith(_SHARED) else f"{stream}/{name}"


def _describe(loaded: LoadedModel) -> dict[str, Any]:
    config = loaded.config.model_dump(mode="json")
    del config["tracking"]  # A server's address may hold a password, and the folder is made to be passed on.
    del config["init"]
    return {
        "plugins": plugins_needed(loaded),
        "config": config,
        "stop_rule": {
            "name": "none" if loaded.calibration.threshold is None else loaded.config.stop_rule.name,
            "threshold": loaded.calibration.threshold,
            "steps": loaded.calibration.steps,
            "scale": loaded.calibration.scale,
            "policy": loaded.calibration.policy.as_json(),
            "has_gate": loaded.calibration.has_gate,
            "calibration": loaded.calibration.report,
        },
        "source": loaded.source,
        "channels": loaded.channels,
        "validation": loaded.calibration.validation,
        "task": loaded.states["task"],
        "modality": loaded.states["modality"],
        **({"onnx": loaded.graphs.manifest.model_dump(mode="json")} if loaded.graphs else {}),
    }


def plugins_needed(loaded: LoadedModel) -> list[dict[str, str | None]]:
    entries = [loaded.registry.find(kind, name) for kind, name in components(loaded.config)]
    return [
        {
            "kind": each.kind,
            "name": each.name,
            "plugin": each.plugin.name,
            "package": each.plugin.package,
            "version": each.plugin.version,
            "digest": each.digest,
        }
        for each in entries
    ]


def read_descriptions(folder: Path) -> dict[str, dict[str, Any]]:
    """Each stream's, which needs none of its plugins."""
    description = _read_description(folder)
    with intact(folder):
        described = dict(description.get("streams") or {ALONE: description})
        for each in described.values():
            _ = each["config"]["core"], each["config"]["task"], each["modality"], each["task"], each["stop_rule"]
        return described


def _read_description(folder: Path) -> Any:
    finish_writing(folder)
    if (folder / CHECKPOINT).is_file() and not (folder / DESCRIPTION).is_file():
        raise HaltwiseError(f"{folder} holds a run that has not finished. Repeat its command with --resume.")
    return read_description(folder, "train")


def read_weights(folder: Path, stream: str) -> dict[str, Tensor]:
    """One stream's, by their names in its network."""
    _check_weights(folder)
    try:
        with safe_open(folder / WEIGHTS, "pt") as stored:
            names = {key: key.removeprefix(f"{stream}/") for key in stored.keys()}  # noqa: SIM118
            return {name: stored.get_tensor(key) for key, name in names.items() if _stored_name(stream, name) == key}
    except (OSError, SafetensorError) as error:
        raise bad_file(folder / WEIGHTS) from error


def _check_weights(folder: Path) -> None:
    check_file(folder / WEIGHTS, _read_description(folder).get("weights_crc32"))


def read_folder(
    folder: Path, registry: Registry, overrides: Mapping[str, Any], stream: str | None = None
) -> dict[str, LoadedModel]:
    """Every stream, or the one named."""
    described, models = read_descriptions(folder), {}
    for name in described if stream is None else [check_stream(stream, described)]:
        description = described[name]
        with intact(folder), located(str(folder)), torch.random.fork_rng(devices=[]), unfilled():
            for needed in description["plugins"]:
                _require(needed, registry)
            config = adjust(parse_options(Config, description["config"]), registry, overrides)
            channels, source, calibration = facts_in(description)
            loaded = _assemble(folder, config, registry, description)
            loaded = replace(loaded, channels=channels, source=source, calibration=calibration)
            manifest = Manifest.model_validate(description["onnx"]) if "onnx" in description else None
        if not fill(loaded.network.eval(), read_weights(folder, name), hollow(loaded.network) if manifest else ()):
            raise bad_file(folder / WEIGHTS)
        if manifest:
            with intact(folder):
                driver = open_driver(folder, manifest, loaded.core, torch.get_num_threads())
            loaded = replace(loaded, graphs=Graphs(driver, loaded.network))
        models[name] = loaded
    share(models.values())
    return models


def _assemble(folder: Path, config: Config, registry: Registry, description: Mapping[str, Any]) -> LoadedModel:
    try:
        return assemble(config, registry, {"modality": description["modality"], "task": description["task"]})
    except HaltwiseError:
        raise
    except Exception as error:  # A plugin may raise anything at a state that it did not write.
        raise HaltwiseError(
            f"{folder / DESCRIPTION} is damaged, or does not suit the installed plugins: {describe(error)}."
        ) from error


def fill(network: Network, weights: Mapping[str, Tensor], absent: Collection[str] = ()) -> bool:
    """Whether these were all of a network's weights, in their shapes. If so, it now has them."""
    own = {name: each for name, each in network.distinct_weights().items() if name not in absent}
    if {name: each.shape for name, each in own.items()} != {name: each.shape for name, each in weights.items()}:
        return False
    network.load_state_dict(weights, strict=False)
    return True


def check_stream(stream: str, known: Collection[str]) -> str:
    if stream not in known:
        way_out = "It is not a joint model." if ALONE in known else suggest(stream, known, listed_as="Its streams")
        raise HaltwiseError(f"this model has no stream {stream!r}. {way_out}")
    return stream


def read_record(folder: Path, stream: str) -> Record:
    record = read_json(folder / SPLITS)
    with contextlib.suppress(KeyError, TypeError):
        record = record["streams"][stream]
    if not (isinstance(record, dict) and {"train", "validation"} <= record.keys()):
        raise HaltwiseError(f"{folder / SPLITS} is damaged: it does not list the splits.")
    return record


def _require(needed: dict[str, Any], registry: Registry) -> None:
    """A built-in does not stand in for an outside plugin that had its name first."""
    kind, name, package = needed["kind"], needed["name"], needed["package"]
    found = [entry for entry in registry.entries if (entry.kind, entry.name) == (kind, name)]
    outside = [entry for entry in found if not entry.plugin.is_built_in]
    if len(outside) == 1 and needed.get("digest") and outside[0].digest not in (None, needed["digest"]):
        notice(f"the {outside[0]} has changed since this model was saved. If it now works otherwise, train again.")
    if not (found if package == PROJECT else outside):
        if needed["version"]:
            way_out = f"Install {package}; the model was trained with version {needed['version']}."
        elif package.endswith(".py"):
            way_out = f"Pass --plugin {package}, or install its package."
        else:
            way_out = f"Define {package} and pass it to haltwise.register, or put it in a file for --plugin."
        if why := registry.why_absent(needed.get("plugin") or package):
            way_out = f"The {why}"
        raise HaltwiseError(f"this model needs the {spoken(kind)} {name!r}, which is missing. {way_out}")
