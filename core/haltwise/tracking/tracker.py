"""One MLflow run for each training run. Whatever happens to MLflow, the run goes on."""

import hashlib
import io
import os
import platform
import re
import shlex
import sqlite3
import sys
import time
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from haltwise.config.schema import Tracking, flatten
from haltwise.progress import say
from haltwise.tracking.spool import SPOOL, Run, Spool
from haltwise.tracking.store import cause_of, store_uri, without_password
from haltwise.tracking.uploader import Uploader
from haltwise_runtime.errors import HaltwiseError, encodable, notice

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LONGEST_NAME = 150


@final
class Tracker:
    """Puts every record in the spool in `folder`. Given the `key` of an earlier run, it continues that."""

    def __init__(self, options: Tracking, name: str, folder: Path | None = None, key: str | None = None) -> None:
        uri, self._folder, self._has_warned = store_uri(options.uri), folder, False
        self._run = Run(key or uuid.uuid4().hex, encodable(name), options.experiment, without_password(uri))
        try:
            self._spool = Spool(folder)
        except sqlite3.Error as error:
            notice(f"{Path(folder or '', SPOOL)} cannot be used, so what MLflow does not take is lost: {error}.")
            self._spool, self._folder = Spool(None), None
        self._log_status("RUNNING")
        self._uploader = Uploader(self._spool, uri)
        self._uploader.await_first_round()

    @property
    def run_id(self) -> str | None:
        """`None` until the store has answered."""
        return self._uploader.ids.get(self._run.key, (None, None))[1]

    @property
    def how_to_view(self) -> str:
        """The command that opens the UI on this store, or the run's address on a server."""
        uri, ids = self._run.uri, self._uploader.ids.get(self._run.key)
        if uri.startswith(("http://", "https://")):
            return f"{uri.rstrip('/')}/#/experiments/{ids[0]}/runs/{ids[1]}" if ids else uri
        command = [sys.executable, "-m", "mlflow", "ui", "--host", "127.0.0.1", "--backend-store-uri", uri]
        return f"MLFLOW_DISABLE_TELEMETRY=true {shlex.join(command)}"

    def log_params(self, params: Mapping[str, Any]) -> None:
        self._post(
            "params", {safe_name(key, keep=". "): without_password(str(value)) for key, value in flatten(params)}
        )

    def log_parent(self, folder: Path) -> None:
        """Put the run under the one that stands for this folder of runs, which is made if need be."""
        key = uuid.uuid5(uuid.NAMESPACE_URL, f"{platform.node()}:{folder.as_uri()}").hex
        self._post("parent", {"key": key, "name": folder.name})

    def log_sources(self, sources: Sequence[tuple[str, str]]) -> None:
        """Link the run to others, each given by a name and its key, as far as the store has them."""
        self._post("sources", [list(each) for each in sources])

    def log_metrics(self, metrics: Mapping[str, float], update: int) -> None:
        values = {name: float(value) for name, value in metrics.items()}
        self._post("metrics", {"values": values, "update": update, "time": _now()})

    def log_samples(self, rows: Sequence[Mapping[str, Any]], file: str) -> None:
        """Add rows to the table that the UI shows among the artifacts."""
        self._post("table", {name: [row[name] for row in rows] for name in rows[0]}, file)

    def log_content(self, content: bytes, file: str) -> None:
        self._post("file", {"size": len(content)}, file, content)

    def log_figure(self, figure: "Figure", file: str) -> None:
        figure.savefig(picture := io.BytesIO(), format="png")
        self.log_content(picture.getvalue(), file)

    def log_model(self, files: Iterable[Path]) -> None:
        """They lie beside the spool, which therefore needs no copy."""
        for file in files:
            content = None if self._folder else file.read_bytes()
            self._post("file", {"size": file.stat().st_size}, f"model/{file.name}", content)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Close the run with the status that it earned."""
        status = "FINISHED"
        try:
            yield
        except BaseException as error:
            status = "FAILED" if isinstance(error, Exception) else "KILLED"
            raise
        finally:
            self._log_status(status)
            self._uploader.close()
            with suppress(sqlite3.Error, OSError):
                if self._spool.close():
                    self._warn()
                    if self._folder:
                        say(f"To send what MLflow lacks: {shlex.join(['haltwise', 'sync', str(self._folder)])}")

    def _log_status(self, status: str) -> None:
        with suppress(sqlite3.Error):
            self._spool.add(self._run, "status", {"status": status, "time": _now()})

    def _post(self, kind: str, payload: Any, name: str = "", content: bytes | None = None) -> None:
        try:
            self._spool.add(self._run, kind, encodable(payload), encodable(name), content)
        except (sqlite3.Error, TypeError, ValueError) as error:
            self._warn(f"some records for MLflow cannot be kept: {cause_of(error)}")
        if self._uploader.failure:
            self._warn()

    def _warn(self, message: str | None = None) -> None:
        if not self._has_warned:
            self._has_warned = True
            then = "Training goes on, and its records are kept and sent later." if self._folder else "It is not logged."
            notice(message or f"MLflow at {self._run.uri} failed: {self._uploader.failure} {then}")


def safe_name(name: str, keep: str = "") -> str:
    """MLflow refuses most punctuation. A name that must change gets a digest, so that no two fall together."""
    safe = re.sub(rf"[^\w{keep}-]", "_", name)[:_LONGEST_NAME]
    return safe if safe == name else f"{safe}.{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:8]}"


def sync(folder: Path, uri: str | None) -> int:
    """Send what waits in a model folder, by default to the store that it was meant for. Returns how many records."""
    if not folder.is_dir():
        raise HaltwiseError(f"there is no folder {folder}. Give the --out of `haltwise train`.")
    if not (folder / SPOOL).exists():
        return 0
    try:
        spool = Spool(folder)
        if count := len(spool):
            uploader = Uploader(spool, uri := store_uri(uri) if uri else _with_password(spool.after(0, 1)[0].run.uri))
            uploader.close()
        if left := spool.close():
            raise HaltwiseError(
                f"MLflow at {without_password(uri or '')} failed: {uploader.failure} {left:,} of {count:,} records are "
                "still kept. Try again later, or give another --tracking-uri."
            )
    except sqlite3.Error as error:
        raise HaltwiseError(f"{folder / SPOOL} is damaged or cannot be written: {error}.") from error
    return count


def _with_password(uri: str) -> str:
    if without_password(given := os.environ.get("MLFLOW_TRACKING_URI", "")) == uri:
        return given
    if "***" in uri:
        raise HaltwiseError(f"the password of {uri} was not saved. Give the whole address as --tracking-uri.")
    return uri


def _now() -> int:
    return int(time.time() * 1000)
