"""Goes through all of the data before giving up, so that one run shows everything that needs mending."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TypeVar, final

from haltwise.progress import tracked
from haltwise_runtime.errors import HaltwiseError, as_known, diverted_notices, notice
from haltwise_runtime.examples import Example, located, note_place

_Result = TypeVar("_Result")
_SHOWN = 8
_MANY = 20
_OF_FILE = re.compile(r"(.+?\.\w{2,4}): (.+)")


@final
@dataclass(frozen=True)
class Problem:
    """An error stops training. Anything else was mended or passed over."""

    where: str
    cause: str
    is_error: bool

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" if self.where else self.cause


Problems = dict[Problem, None]  # In order, and each once, though data may be read twice.
_gathered: ContextVar[Problems | None] = ContextVar("gathered", default=None)


@contextmanager
def checking(where: str) -> Iterator[None]:
    """Wrap the work on one row or object, whose place is `where`.

    While data is being checked, a `HaltwiseError` inside is noted and the work goes on after the block, so that the
    user sees every problem at once. At other times the error is raised, with its place.
    """
    problems, where = _gathered.get(), as_known(where)
    if problems is None:
        with located(where):
            yield
        return
    try:
        with diverted_notices(lambda cause, place: problems.setdefault(Problem(place or where, cause, False))):
            yield
    except HaltwiseError as error:
        own_place = re.match(rf"({re.escape(where)}(?::\d+)?): ", str(error))  # Perhaps with a line.
        place = own_place[1] if own_place else where
        problems.setdefault(Problem(place, str(error).removeprefix(f"{place}: "), True))
    except Exception as error:
        note_place(error, where)
        raise


@contextmanager
def gathering(problems: Problems) -> Iterator[None]:
    """Note every problem in `problems`. One that ends the work counts only if no earlier error could explain it."""
    token = _gathered.set(problems)
    try:
        with diverted_notices(lambda cause, place: problems.setdefault(Problem(place or "", cause, False))):
            yield
    except HaltwiseError:
        if not any(problem.is_error for problem in problems):
            raise
    finally:
        _gathered.reset(token)


@contextmanager
def reporting() -> Iterator[None]:
    """At the end, give one notice of each kind and raise one error for all. Inside another, that one reports."""
    if _gathered.get() is not None:
        yield
        return
    problems: Problems = {}
    try:
        with gathering(problems):
            yield
    finally:
        give_notices(problems)
    errors = [problem for problem in problems if problem.is_error]
    lines = [
        f"{Problem(places[0] if places else '', cause, True)}{_more(places)}"
        for cause, places in by_cause(errors, are_errors=True).items()
    ]
    if len(lines) == 1:
        raise HaltwiseError(lines[0])
    if lines:
        more = [f"and {len(lines) - _SHOWN:,} more; `haltwise data check` lists them."] * (len(lines) > _SHOWN)
        raise HaltwiseError("\n  ".join([f"the data has {len(errors):,} problems:", *lines[:_SHOWN], *more]))


def give_notices(problems: Iterable[Problem]) -> None:
    for cause, places in by_cause(problems, are_errors=False).items():
        notice(f"{cause}{_more(places)}", where=places[0] if places else None)


def by_cause(problems: Iterable[Problem], *, are_errors: bool) -> dict[str, list[str]]:
    """The places of each error, or of each notice. Where many files share a cause, their names join the places."""
    chosen = [(each, _OF_FILE.fullmatch(each.cause)) for each in problems if each.is_error == are_errors]
    counts = Counter(match[2] for _, match in chosen if match)
    places: dict[str, list[str]] = {}
    for problem, match in chosen:
        where, cause = problem.where, problem.cause
        if match and counts[match[2]] > _MANY:
            where, cause = ": ".join(filter(None, [where, match[1]])), match[2]
        places.setdefault(cause, []).extend(filter(None, [where]))
    return places


def _more(places: Sequence[str]) -> str:
    return f" ({len(places) - 1:,} more like it; `haltwise data check` lists them)" if places[1:] else ""


def for_each(
    examples: Sequence[Example], work: Callable[[Example], _Result], description: str
) -> list[tuple[Example, _Result]]:
    """The examples on which `work` succeeded, with its results. The others are reported."""
    done = []
    with reporting():
        for example in tracked(examples, description):
            with checking(example.where):
                done.append((example, work(example)))
    return done


def first_cause(error: HaltwiseError) -> str:
    """In one line, from an error that may list many."""
    return str(error).replace(":\n  ", ": ").partition("\n")[0].removesuffix(" The readers are:")
