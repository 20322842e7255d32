"""A model travels as its folder's path, and each process opens that once."""

import threading
from collections.abc import Callable, Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, final

from haltwise_runtime.description import DESCRIPTION, checksum
from haltwise_runtime.errors import HaltwiseError

_KEPT_MODELS = 4
_opening = threading.Lock()  # A worker's threads get their first tasks together.


@final
class Origin:
    """A model's folder, as it was when the model was loaded or last saved, and the options of that loading."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self.folder, self._options = folder.absolute(), options
        self.note_saving()

    def note_saving(self) -> None:
        self._mark = checksum(self.folder / DESCRIPTION)  # That holds the checksums of all the other files.

    def reduced(self, load: Callable[..., Any], **options: Any) -> tuple[Any, ...]:
        """For `__reduce__`."""
        return _reopened, (load, str(self.folder), self._options | options, self._mark)


def _reopened(load: Callable[..., Any], folder: str, options: Mapping[str, Any], mark: int | None) -> Any:
    if (found := checksum(Path(folder, DESCRIPTION))) is None or found != mark:
        state = "is not there" if found is None else "has changed since that was loaded"
        raise HaltwiseError(
            f"a model pickles as its folder, but {folder} {state}. Every machine needs the same folder at that path."
        )
    with _opening:
        if not (slot := _slot(load, folder, repr(options), mark)):
            slot.append(load(folder, **options))
        return slot[0]


@lru_cache(maxsize=_KEPT_MODELS)
def _slot(*key: object) -> list[Any]:
    return []
