"""How haltwise tells its user that something is wrong, or worth knowing."""

import difflib
import warnings
from collections.abc import Iterable


class HaltwiseError(Exception):
    """A mistake that the user can mend. The message gives the place, the cause and the way out."""


class Notice(UserWarning):
    """Something the user should know, after which the work goes on."""


def notice(message: str) -> None:
    """Warn with a `Notice`. Equal messages are shown once, so leave out what differs from input to input."""
    warnings.warn(message, Notice, stacklevel=2)


def suggest(name: str, known: Iterable[str], *, listed_as: str = "Known") -> str:
    """The way out of a misspelt name: the nearest match, then every choice."""
    choices = sorted(known)
    nearest = difflib.get_close_matches(name, choices, n=1)
    guess = f"Did you mean {nearest[0]!r}? " if nearest else ""
    return f"{guess}{listed_as}: {', '.join(choices) or 'none'}."
