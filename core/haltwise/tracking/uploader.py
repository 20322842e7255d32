"""Takes records from the spool to MLflow in a thread of its own, so that nothing waits for a server."""

import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import final

from haltwise.tracking.spool import Record, Spool
from haltwise.tracking.store import SQLITE, Store, cause_of

_PAUSE_SECONDS, _RETRY_SECONDS = 1.0, 3.0
_PATIENCE_SECONDS, _LOCAL_PATIENCE_SECONDS = 10.0, 90.0  # For one call. A local store may be being created.
_SLOWEST_UPLOAD = 1 << 20  # Bytes a second.
_AT_ONCE = 20


@final
class Uploader:
    def __init__(self, spool: Spool, uri: str) -> None:
        self._spool, self._uri = spool, uri
        self._patience = _LOCAL_PATIENCE_SECONDS if uri.startswith(SQLITE) else _PATIENCE_SECONDS
        self.ids: dict[str, tuple[str, str]] = {}  # The experiment and the run, by our key.
        self._failure: str | None = None
        self._refused: set[int] = set()
        self._store: Store | None = None
        self._deadline = math.inf
        self._has_tried, self._is_closing, self._has_ended = threading.Event(), threading.Event(), threading.Event()
        threading.Thread(target=self._work, name="haltwise-mlflow", daemon=True).start()

    @property
    def failure(self) -> str | None:
        """The first thing that went wrong."""
        if self._failure is None and time.monotonic() > self._deadline:
            self._failure = f"No answer within {self._patience:g} s."
        return self._failure

    def await_first_round(self) -> None:
        self._await(self._has_tried)

    def close(self) -> None:
        """One more round, for as long as the store keeps answering."""
        self._is_closing.set()
        self._await(self._has_ended)

    def _await(self, event: threading.Event) -> None:
        while not event.wait(0.05):
            if time.monotonic() > self._deadline and self.failure:
                return

    def _work(self) -> None:
        while not self._has_ended.is_set():
            is_last, pause = self._is_closing.is_set(), _PAUSE_SECONDS
            try:
                self._round(is_last=is_last)
            except Exception as error:
                self._failure, self._store, pause = self._failure or cause_of(error), None, _RETRY_SECONDS
            self._has_tried.set()
            if is_last:
                self._has_ended.set()
            self._is_closing.wait(pause)

    def _round(self, *, is_last: bool) -> None:
        """What the store refused is tried again, one by one, only in the last."""
        number = 0
        while records := self._spool.after(number, _AT_ONCE):
            number, due = records[-1].number, [each for each in records if is_last or each.number not in self._refused]
            for _, group in groupby(due, self._batch_of):
                self._deliver(list(group))

    def _batch_of(self, record: Record) -> object:
        return record.run if record.kind == "metrics" and record.number not in self._refused else record.number

    def _deliver(self, records: Sequence[Record]) -> None:
        first, path = records[0], self._spool.path
        with self._timed():
            self._store = store = self._store or Store(self._uri)
            self.ids[first.run.key] = store.ids(first.run)
        try:
            with self._timed(first.payload["size"] if first.kind == "file" else 0):
                store.deliver(records, path and path.parent)
        except Exception as error:
            with self._timed():
                store.check(first.run)
            # The store is well, so the fault is one record's, which must not hold the others up.
            if len(records) == 1:
                self._failure = self._failure or cause_of(error)
                self._refused.add(first.number)
            else:
                for record in records:
                    self._deliver([record])
        else:
            self._spool.remove(records)

    @contextmanager
    def _timed(self, size: int = 0) -> Iterator[None]:
        self._deadline = time.monotonic() + self._patience + size / _SLOWEST_UPLOAD
        try:
            yield
        finally:
            self._deadline = math.inf
