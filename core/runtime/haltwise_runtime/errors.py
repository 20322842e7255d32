"""How haltwise tells its user that something is wrong, or worth knowing."""

import difflib
import importlib
import os
import re
import sys
import sysconfig
import tempfile
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

_EXTRAS = {
    "onnx": "onnx onnxruntime onnxscript",
    "serve": "fastapi uvicorn httptools python-multipart prometheus-client",
}
UNPACKED = "haltwise-unpacked-"
"""Begins the name of the temporary folder for files from archives and tables."""
_Listener = Callable[[str, str | None], object]
_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


class HaltwiseError(Exception):
    """A mistake that the user can mend. The message gives the place, the cause and the way out."""

    def __str__(self) -> str:
        return as_known(super().__str__())


class Notice(UserWarning):
    """Something the user should know, after which the work goes on."""


def notice(message: str, *, where: str | None = None) -> None:
    """Warn with a `Notice`. Equal messages are shown once, so leave out what differs from input to input.

    While data is being checked, equal messages are counted by their place: `where`, or else the example's.
    """
    message, where = as_known(message), where and as_known(where)
    if listener := _listener.get():
        listener(message, where)
    else:
        warnings.warn(f"{where}: {message}" if where else message, Notice, stacklevel=2)


@contextmanager
def diverted_notices(listener: _Listener = lambda message, where: None) -> Iterator[None]:
    """Hand notices to `listener` rather than to the user. By default they are dropped."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


@contextmanager
def attempt() -> Iterator[None]:
    """For work that may be done another way if it fails: its notices wait, and are given only if it succeeds."""
    held: list[tuple[str, str | None]] = []
    with diverted_notices(lambda message, where: held.append((message, where))):
        yield
    for message, where in held:
        notice(message, where=where)


@contextmanager
def optional(work: str) -> Iterator[None]:
    """For work that must not cost a run: its failure is a notice."""
    try:
        yield
    except Exception as error:
        notice(f"{work} failed, and is left out: {describe(error)}")


def as_known(text: str) -> str:
    """With each unpacked file named by what it came from, as in `photos.zip/cat/1.png`."""
    if UNPACKED not in text:
        return text
    return re.sub(re.escape(tempfile.gettempdir() + os.sep + UNPACKED) + r"\w+[/\\]\w+[/\\]", "", text)


def encodable(value: Any) -> Any:
    """With escapes, in every string, for a file name's bytes that are not UTF-8. Most libraries refuse those."""
    if isinstance(value, dict):
        return {key: encodable(each) for key, each in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(encodable, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def describe(error: BaseException) -> str:
    """An unexpected error in a line, with the last place that it passed in code which may be the user's."""
    if isinstance(error, HaltwiseError):
        return str(error)
    places = [*getattr(error, "__notes__", ()), *filter(None, [users_line(error)])]
    return as_known(f"{type(error).__name__}: {error}" + (f" ({', '.join(places)})" if places else ""))


def users_line(error: BaseException) -> str | None:
    theirs = [frame for frame in traceback.extract_tb(error.__traceback__) if _may_be_users(Path(frame.filename))]
    return f"at {theirs[-1].filename}:{theirs[-1].lineno}" if theirs else None


def _may_be_users(file: Path) -> bool:
    own = (sys.modules[name].__path__[0] for name in ("haltwise", "haltwise_runtime") if name in sys.modules)
    if file.name.startswith("<frozen") or any(map(file.is_relative_to, own)):
        return False
    is_library = "site-packages" in file.parts or file.is_relative_to(sysconfig.get_path("stdlib"))
    return not is_library or any(part.startswith("haltwise_") for part in file.parts)


def import_extra(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise HaltwiseError(f"this needs the `{extra}` extra: pip install {_EXTRAS[extra]}") from error


def suggest(name: str, known: Iterable[str], *, listed_as: str = "Known") -> str:
    """The way out of a misspelt name: the nearest match, then every choice."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}{listed_as}: {', '.join(choices) or 'none'}."
