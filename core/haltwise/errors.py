"""How haltwise tells its user that something is wrong, or worth knowing."""

import difflib
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_Listener = Callable[[str, str | None], object]
_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


class HaltwiseError(Exception):
    """A mistake that the user can mend. The message gives the place, the cause and the way out."""


class Notice(UserWarning):
    """Something the user should know, after which the work goes on."""


def notice(message: str, *, where: str | None = None) -> None:
    """Warn with a `Notice`. Equal messages are shown once, so leave out what differs from input to input.

    While data is being checked, equal messages are counted by their place: `where`, or else the example's.
    """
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


def suggest(name: str, known: Iterable[str], *, listed_as: str = "Known") -> str:
    """The way out of a misspelt name: the nearest match, then every choice."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}{listed_as}: {', '.join(choices) or 'none'}."
