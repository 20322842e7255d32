"""The checkpoint, from which a run continues exactly, and the fingerprint of what that run began with."""

import hashlib
import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, final

import torch

from haltwise.config.schema import Config, flatten
from haltwise.data.splits import Record
from haltwise.inference.folder import CHECKPOINT, check_destination, holds_model
from haltwise.outputs import check_writable, write_outputs
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example

_LOCAL = ("init", "tracking", "data.workers", "data.cache_mb", "data.disk_cache_mb", "trainer.devices")
_OPEN_ON_RESUMING = ("trainer", "optimizer", "checkpoint", "trace", "halting.threshold", "halting.max_drop")
_SHOWN = 5
FORMAT = 1


@final
@dataclass(frozen=True)
class RunFingerprint:
    settings: dict[str, Any]
    data: str  # A digest of the examples, in order.
    states: Mapping[str, Any]  # They are passed on, since a plugin's `fit` need not give the same twice.
    is_stored: bool = False  # Whether it is a checkpoint's, rather than the first process's.

    def check_data(self, data: str, config: Config) -> None:
        if data != self.data:
            raise HaltwiseError(
                "this is not the data that the run began with: its inputs, labels, order or splits differ. "
                "Give that data, or start again with --overwrite."
                if self.is_stored
                else "its data differs from the first process's. Give every node the same."
            )
        self.check_settings({"task.name": config.task.name, "modality.name": config.modality.name})

    def check_settings(self, settings: Mapping[str, Any]) -> None:
        """A setting that only one side has is one that a later haltwise added."""
        free = _OPEN_ON_RESUMING if self.is_stored else ()
        changed = [
            f"{key}={json.dumps(theirs)} (now {json.dumps(settings[key])})"
            for key, theirs in self.settings.items()
            if settings.get(key, theirs) != theirs and not _is_under(key, free)
        ]
        if changed:
            listed = ", ".join(changed[:_SHOWN]) + (f" and {len(changed) - _SHOWN} more" if changed[_SHOWN:] else "")
            raise HaltwiseError(
                f"the run began with {listed}. Resume with the same settings, or start again with --overwrite."
                if self.is_stored
                else f"the first process has {listed}. Give every node the same command."
            )


def settings_of(config: Config) -> dict[str, Any]:
    """Those that bear on the result."""
    return {key: value for key, value in flatten(config.model_dump(mode="json")) if not _is_under(key, _LOCAL)}


def digest_of(splits: Mapping[str, Sequence[Example]], record: Record, *, has_targets: bool = True) -> str:
    """Saved in checkpoints: a change here makes them refuse their own data."""
    digest = hashlib.blake2b(digest_size=8)
    for name in ("train", "validation"):
        for example, fingerprint in zip(splits[name], record[name], strict=True):
            target = example.target if has_targets else None
            digest.update(json.dumps([name, fingerprint, target], skipkeys=True, default=_plain).encode())
    return digest.hexdigest()


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in sections)


def _plain(value: Any) -> Any:
    """Of other objects nothing is taken: they may hold a path or an address, which differs from run to run."""
    return value.tolist() if hasattr(value, "tolist") else None


@final
@dataclass
class Position:
    """How much is done. Data order, augmentation and all other randomness are functions of it and of the seed."""

    epoch: int = 0
    batch: int = 0  # Within that epoch.
    updates: int = 0
    seconds: float = 0.0


@final
@dataclass
class Checkpoint:
    run: str  # Names the run, in MLflow too.
    fingerprints: dict[str, RunFingerprint]
    position: Position = field(default_factory=Position)
    parts: dict[str, Any] = field(default_factory=dict)  # Weights, optimizer and so on: tensors in plain containers.

    @property
    def mark(self) -> str:
        """Equal for two checkpoints from which the same model would be written."""
        settings = json.dumps([each.settings for each in self.fingerprints.values()], sort_keys=True)
        return f"{self.run}-{self.position.updates}-{hashlib.blake2b(settings.encode(), digest_size=4).hexdigest()}"


def write_checkpoint(folder: Path, checkpoint: Checkpoint) -> None:
    """Not by Lightning, which writes through the system's temporary folder and passes over a refusal in silence."""
    fingerprints = {name: [each.settings, each.data, each.states] for name, each in checkpoint.fingerprints.items()}
    stored = {"run": checkpoint.run, "bases": json.dumps(fingerprints), "position": vars(checkpoint.position)}
    torch.save({"format": FORMAT, **stored, "parts": checkpoint.parts}, content := io.BytesIO())
    write_outputs({folder / CHECKPOINT: content.getvalue()})


def read_checkpoint(folder: Path) -> Checkpoint:
    path = folder / CHECKPOINT
    try:
        with zipfile.ZipFile(path) as archive:  # torch writes checksums, but does not read them.
            if archive.testzip() is not None:
                raise ValueError("a checksum is wrong")
        stored = torch.load(path, map_location="cpu", weights_only=True)
        if stored["format"] <= FORMAT:
            fingerprints = {
                name: RunFingerprint(settings, data, states, is_stored=True)
                for name, (settings, data, states) in json.loads(stored["bases"]).items()
            }
            return Checkpoint(stored["run"], fingerprints, Position(**stored["position"]), dict(stored["parts"]))
    except PermissionError as error:
        raise HaltwiseError(f"{path} cannot be read: {error.strerror}.") from error
    except Exception as error:
        raise HaltwiseError(
            f"{path} is damaged, or is not a checkpoint of haltwise. Restore a copy, or start again with --overwrite."
        ) from error
    raise HaltwiseError(f"{path} has format {stored['format']}, and this haltwise reads up to {FORMAT}. Upgrade it.")


def checkpoint_to_resume(folder: Path, *, resume: bool, overwrite: bool) -> Checkpoint | None:
    """Refuses, before any work, a folder in which something would be lost."""
    has_checkpoint = (folder / CHECKPOINT).exists()
    if not resume:
        if has_checkpoint and not overwrite and not holds_model(folder):
            raise HaltwiseError(f"{folder} holds an unfinished run. Pass --resume to continue it, or --overwrite.")
        check_destination(folder, overwrite=overwrite)
        return None
    check_writable(folder, folder)
    if has_checkpoint:
        return read_checkpoint(folder)
    if holds_model(folder):
        raise HaltwiseError(f"{folder} has a model but no {CHECKPOINT}. Start from it with --init, into another --out.")
    notice(f"{folder} has no checkpoint yet, so training starts from the beginning.")
    return None
