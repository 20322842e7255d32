"""What a stream was prepared from. A resumed run, and every process of a run, must have the same."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, final

from haltwise.config.schema import Config, flatten
from haltwise.data.splits import Record
from haltwise.errors import HaltwiseError
from haltwise.interfaces.examples import Example

_LOCAL = ("init", "tracking", "data.workers", "data.cache_mb", "data.disk_cache_mb", "trainer.devices")
_OPEN_ON_RESUMING = ("trainer", "optimizer", "checkpoint", "trace", "halting.threshold", "halting.max_drop")
_SHOWN = 5


@final
@dataclass(frozen=True)
class RunFingerprint:
    settings: dict[str, Any]
    data: str  # A digest of the examples, in order.
    states: Mapping[str, Any]  # They are passed on, since a plugin's `fit` need not give the same twice.
    is_stored: bool = False  # Whether it is a checkpoint's, rather than the first process's.

    def stored(self) -> "RunFingerprint":
        return replace(self, is_stored=True)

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


def digest_of(splits: Mapping[str, Sequence[Example]], record: Record) -> str:
    """Saved in checkpoints: a change here makes them refuse their own data."""
    digest = hashlib.blake2b(digest_size=8)
    for name in ("train", "validation"):
        for example, fingerprint in zip(splits[name], record[name], strict=True):
            digest.update(json.dumps([name, fingerprint, example.target], skipkeys=True, default=_plain).encode())
    return digest.hexdigest()


def _is_under(key: str, sections: Sequence[str]) -> bool:
    return any(f"{key}.".startswith(f"{each}.") for each in sections)


def _plain(value: Any) -> Any:
    """Of other objects nothing is taken: they may hold a path or an address, which differs from run to run."""
    return value.tolist() if hasattr(value, "tolist") else None
