"""One MLflow run for each training run, in one store for all of a user's runs."""

import logging
import os
import re
import shlex
import sys
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, final

from filelock import FileLock
from platformdirs import user_data_path

from haltwise.config.schema import Tracking
from haltwise.errors import HaltwiseError, notice

# MLflow reads these as it is imported. By default it reports usage, and retries a dead server for four minutes.
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "20")
os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")

from mlflow import MlflowClient
from mlflow.entities import Metric, Param

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_SQLITE = "sqlite:///"
_LONGEST_PARAM = 6000


@final
class Tracker:
    """A store that fails at the start is an error; one that fails later costs its records, but not the run."""

    def __init__(self, options: Tracking, run_name: str) -> None:
        self.uri = _store_uri(options.uri)
        self.is_alive = True
        logging.getLogger("mlflow").setLevel(logging.WARNING)
        try:
            if self.uri.startswith(_SQLITE):
                database = Path(self.uri.removeprefix(_SQLITE)).absolute()
                self.uri = f"{_SQLITE}{database}"
                database.parent.mkdir(parents=True, exist_ok=True)
                with FileLock(f"{database}.lock"):  # Two processes that create the database at once corrupt it.
                    self._start(options.experiment, run_name, (database.parent / "artifacts").as_uri())
            else:
                self._start(options.experiment, run_name, None)
        except Exception as error:
            raise HaltwiseError(
                f"cannot start an MLflow run at {_without_password(self.uri)}: {_cause(error)} "
                "Set tracking.uri to a server that answers, or to sqlite:///PATH."
            ) from error

    def _start(self, experiment_name: str, run_name: str, artifacts: str | None) -> None:
        self.client = MlflowClient(self.uri)
        experiment = self.client.get_experiment_by_name(experiment_name)
        if experiment is None:
            self.experiment_id = self.client.create_experiment(experiment_name, artifacts)
        else:
            self.experiment_id = experiment.experiment_id
        self.run_id = self.client.create_run(self.experiment_id, run_name=run_name).info.run_id

    @property
    def how_to_view(self) -> str:
        """The command that opens the UI on this store, or the run's address on a server."""
        uri = _without_password(self.uri)
        if uri.startswith(("http://", "https://")):
            return f"{uri.rstrip('/')}/#/experiments/{self.experiment_id}/runs/{self.run_id}"
        command = [sys.executable, "-m", "mlflow", "ui", "--host", "127.0.0.1", "--backend-store-uri", uri]
        return f"MLFLOW_DISABLE_TELEMETRY=true {shlex.join(command)}"

    def log_params(self, params: Mapping[str, Any]) -> None:
        flat = [Param(key, _without_password(str(value))[:_LONGEST_PARAM]) for key, value in _flatten(params)]
        self._send("log_batch", params=flat)

    def log_metrics(self, metrics: Mapping[str, float], update: int) -> None:
        now = int(time.time() * 1000)
        self._send("log_batch", metrics=[Metric(name, value, now, update) for name, value in metrics.items()])

    def log_samples(self, rows: Sequence[Mapping[str, Any]], file: str) -> None:
        """Add rows to the table that the UI shows among the artifacts."""
        columns = {name: [row[name] for row in rows] for name in rows[0]}
        self._send("log_table", data=columns, artifact_file=file)

    def log_files(self, files: Iterable[Path], folder: str | None) -> None:
        for file in files:
            self._send("log_artifact", local_path=str(file), artifact_path=folder)

    def log_figure(self, figure: "Figure", file: str) -> None:
        self._send("log_figure", figure=figure, artifact_file=file)

    @contextmanager
    def running(self) -> Iterator[None]:
        """Close the run with the status that it earned."""
        try:
            yield
        except BaseException as error:
            self._send("set_terminated", status="FAILED" if isinstance(error, Exception) else "KILLED")
            raise
        self._send("set_terminated", status="FINISHED")

    def _send(self, method: str, **arguments: Any) -> None:
        if self.is_alive:
            try:
                getattr(self.client, method)(self.run_id, **arguments)
            except Exception as error:
                self.is_alive = False
                notice(f"MLflow failed, so the rest of this run is not tracked: {_cause(error)}")


def fetch_model(uri: str | None, run: str, folder: Path) -> tuple[str, Path] | None:
    """A run's name and its model folder, downloaded; `None` if the store has no such run. `run` is an id or a name."""
    uri = _store_uri(uri)
    if uri.startswith(_SQLITE) and not Path(uri.removeprefix(_SQLITE)).exists():
        return None
    try:
        client = MlflowClient(uri)
        experiments = [each.experiment_id for each in client.search_experiments()]
        field, quote = "run_id" if re.fullmatch(r"[0-9a-f]{32}", run) else "run_name", '"' if "'" in run else "'"
        if quote in run:
            return None
        found = client.search_runs(
            experiments, f"attributes.{field} = {quote}{run}{quote}", order_by=["start_time DESC"]
        )
        newest = next((each.info for each in found if client.list_artifacts(each.info.run_id, "model")), None)
        if newest is None:
            return None
        return (newest.run_name, Path(client.download_artifacts(newest.run_id, "model", str(folder))))
    except Exception as error:
        raise HaltwiseError(f"cannot fetch the run {run} from {_without_password(uri)}: {_cause(error)}") from error


def _store_uri(given: str | None) -> str:
    home = Path(os.environ.get("HALTWISE_HOME") or user_data_path("haltwise")).absolute()
    return given or os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{home / 'mlflow.db'}"


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _without_password(text: str) -> str:
    return re.sub(r"(://[^/:@\s]+):[^/@\s]+@", r"\1:***@", text)


def _cause(error: Exception) -> str:
    return _without_password(str(error).strip().partition("\n")[0])[:200].rstrip(".") + "."
