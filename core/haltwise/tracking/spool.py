"""What MLflow has not yet taken: one small database, which survives the death of its process or of the server."""

import json
import sqlite3
import threading
from collections.abc import Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any, final

SPOOL = "mlflow-outbox.db"


@final
@dataclass(frozen=True)
class Run:
    key: str  # Our name for it, which exists before MLflow has given it an id.
    name: str
    experiment: str
    uri: str  # Without any password.


@final
@dataclass(frozen=True)
class Record:
    number: int
    run: Run
    kind: str
    name: str  # Of an artifact.
    payload: Any
    content: bytes | None


@final
class Spool:
    """Two threads may use it."""

    def __init__(self, folder: Path | None) -> None:
        """Without a folder, it is held in memory."""
        self.path, self._lock = folder and folder / SPOOL, threading.Lock()
        self._database = sqlite3.connect(self.path or ":memory:", check_same_thread=False)
        try:
            self._database.execute("PRAGMA synchronous = OFF")  # Safe against a kill, and no wait for the disk.
            self._database.execute(
                "CREATE TABLE IF NOT EXISTS records "
                "(number INTEGER PRIMARY KEY AUTOINCREMENT, run, kind, name, payload, content)"
            )
        except sqlite3.Error:
            self._database.close()
            raise

    def add(self, run: Run, kind: str, payload: Any, name: str = "", content: bytes | None = None) -> None:
        """A file takes the place of a waiting one of its name. So does one by reference, of any run: it is gone."""
        whose = json.dumps(astuple(run))
        with self._lock, self._database as database:
            if kind == "file":
                same = "kind = 'file' AND name = ? AND (run = ? OR content IS NULL)"
                database.execute(f"DELETE FROM records WHERE {same}", (name, whose))
            row = whose, kind, name, json.dumps(payload), content
            database.execute("INSERT INTO records VALUES (NULL, ?, ?, ?, ?, ?)", row)

    def after(self, number: int, count: int) -> list[Record]:
        with self._lock:
            query = "SELECT * FROM records WHERE number > ? ORDER BY number LIMIT ?"
            rows = self._database.execute(query, (number, count)).fetchall()
        return [
            Record(number, Run(*json.loads(run)), kind, name, json.loads(payload), content)
            for number, run, kind, name, payload, content in rows
        ]

    def remove(self, records: Sequence[Record]) -> None:
        with self._lock, self._database as database:
            database.executemany("DELETE FROM records WHERE number = ?", [(each.number,) for each in records])

    def __len__(self) -> int:
        with self._lock:
            return int(self._database.execute("SELECT count(*) FROM records").fetchone()[0])

    def close(self) -> int:
        """How many records are left. With none, the file goes."""
        left = len(self)
        with self._lock:
            self._database.close()
        if self.path and not left:
            self.path.unlink(missing_ok=True)
        return left
