"""Progress on standard error: bars in a terminal, and plain lines in a log."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn, TimeRemainingColumn

_Item = TypeVar("_Item")
_is_silent: ContextVar[bool] = ContextVar("is_silent", default=False)


@contextmanager
def silence() -> Iterator[None]:
    token = _is_silent.set(True)
    try:
        yield
    finally:
        _is_silent.reset(token)


def say(message: str) -> None:
    if not _is_silent.get():
        print(message, file=sys.stderr, flush=True)


def progress_bar(*, auto_refresh: bool = True) -> Progress:
    """A bar that leaves nothing behind, and shows nothing where nobody watches."""
    console = Console(stderr=True)
    return Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        transient=True,
        auto_refresh=auto_refresh,
        refresh_per_second=2,
        redirect_stdout=False,
        disable=_is_silent.get() or not (console.is_terminal or console.is_jupyter),
    )


def tracked(items: Sequence[_Item], description: str, *, is_timed: bool = False) -> Iterator[_Item]:
    """Iterate under a bar. While work `is_timed`, the bar is drawn between items only, never by a thread."""
    with progress_bar(auto_refresh=not is_timed) as bar:
        job = bar.add_task(description, total=len(items))
        for item in items:
            yield item
            bar.update(job, advance=1, refresh=is_timed)
