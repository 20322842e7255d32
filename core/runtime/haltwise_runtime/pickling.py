"""A model travels as its folder's path, and each process opens that once."""

import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from haltwise_runtime.description import DESCRIPTION, checksum
from haltwise_runtime.errors import HaltwiseError

_KEPT_MODELS = 4
_opening = threading.Lock()  # A worker's threads get their first tasks together.


def by_folder(load: Callable[..., Any], folder: Path, options: Mapping[str, Any]) -> tuple[Any, ...]:
    """For `__reduce__`. The description holds the checksums of all the other files."""
    return _reopened, (load, str(folder), dict(options), checksum(folder / DESCRIPTION))


def _reopened(load: Callable[..., Any], folder: str, options: Mapping[str, Any], mark: int | None) -> Any:
    if (found := checksum(Path(folder, DESCRIPTION))) is None or found != mark:
        state = "is not there" if found is None else "has changed since"
        raise HaltwiseError(f"this model was pickled as the folder {folder}, which {state}. Each machine needs a copy.")
    with _opening:
        if not (slot := _slot(load, folder, repr(options), mark)):
            slot.append(load(folder, **options))
        return slot[0]


@lru_cache(maxsize=_KEPT_MODELS)
def _slot(*key: object) -> list[Any]:
    return []
