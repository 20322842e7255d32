"""Every call to MLflow. One store holds all of a user's runs."""

import logging
import math
import os
import re
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from typing import Any, final

from filelock import FileLock
from platformdirs import user_data_path

from haltwise.tracking.spool import Record, Run
from haltwise_runtime.errors import HaltwiseError

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")  # By default it reports usage. It reads this on import.

import mlflow
from mlflow import MlflowClient, MlflowException
from mlflow.entities import LoggedModelOutput, Metric, Param, RunTag

SQLITE = "sqlite:///"
_PARENT_TAG = "mlflow.parentRunId"
_MOST_LINKS = 50  # A tag's length is limited.
_KEY_TAG = "haltwise.run"
_LONGEST_PARAM = 6000
_OUR_SETTINGS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": 1,  # By default it retries a dead server for four minutes.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": 20,
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": False,
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": True,
}
_is_ours = ContextVar("is_ours", default=False)


@contextmanager
def _our_call() -> Iterator[None]:
    """MLflow takes settings only from the environment, where they would also reach the user's own calls and threads."""
    token = _is_ours.set(True)
    try:
        yield
    finally:
        _is_ours.reset(token)


def _set_in_our_calls(variable: Any, value: object) -> None:
    usual = variable.get
    variable.get = lambda: value if _is_ours.get() and not variable.defined else usual()


for _name, _value in _OUR_SETTINGS.items():
    _set_in_our_calls(getattr(mlflow.environment_variables, _name), _value)
for _handler in logging.getLogger("mlflow").handlers:
    _handler.addFilter(lambda record: record.levelno >= logging.WARNING or not _is_ours.get())


@final
class Store:
    """A connection, made afresh after any failure. Delivering a record twice does no harm, but for a table's rows."""

    @_our_call()
    def __init__(self, uri: str) -> None:
        self._client, database = _connect(uri), _database(uri)
        self._artifacts = None if database is None else (database.parent / "artifacts").as_uri()
        self._ids: dict[str, tuple[str, str]] = {}
        self._held: dict[str, dict[str, dict[int, float] | None]] = {}  # Each run's metrics; None until fetched.

    @_our_call()
    def ids(self, run: Run) -> tuple[str, str]:
        """Its experiment's and its own. It is created if need be."""
        if run.key not in self._ids:
            self._held[run.key], experiment = {}, self._experiment(run.experiment)
            if found := self._client.search_runs([experiment], f"tags.`{_KEY_TAG}` = '{run.key}'"):
                self._held[run.key] = dict.fromkeys(found[0].data.metrics)
            made = found[0] if found else self._client.create_run(experiment, None, {_KEY_TAG: run.key}, run.name)
            self._ids[run.key] = experiment, made.info.run_id
        return self._ids[run.key]

    def _experiment(self, name: str) -> str:
        if (found := self._client.get_experiment_by_name(name)) is not None and found.lifecycle_stage == "deleted":
            self._client.restore_experiment(found.experiment_id)  # It holds on to its name, and only so can give it up.
            self._client.rename_experiment(found.experiment_id, f"{name} (deleted {found.experiment_id})")
            self._client.delete_experiment(found.experiment_id)
            found = None
        if found is None:
            try:
                return str(self._client.create_experiment(name, self._artifacts))
            except Exception:
                if (found := self._client.get_experiment_by_name(name)) is None:  # Another run may have been first.
                    raise
        return str(found.experiment_id)

    @_our_call()
    def check(self, run: Run) -> None:
        """Raises if the store does not answer."""
        self._client.get_run(self.ids(run)[1])

    @_our_call()
    def deliver(self, records: Sequence[Record], folder: Path | None) -> None:
        """One record, or several of one run's metrics. A file that has no content lies in `folder`."""
        first, client = records[0], self._client
        run_id, payload = self.ids(first.run)[1], first.payload
        if first.kind == "metrics":
            metrics = [
                Metric(name, value, each.payload["time"], each.payload["update"])
                for each in records
                for name, value in each.payload["values"].items()
            ]
            self._log_metrics(first.run, metrics)
        elif first.kind == "params":
            self._log_params(run_id, payload)
        elif first.kind == "parent":
            parent = self.ids(replace(first.run, **payload))[1]
            client.set_tag(run_id, _PARENT_TAG, parent)
            client.set_terminated(parent)
        elif first.kind == "sources":
            self._log_sources(run_id, payload)
        elif first.kind == "table":
            client.log_table(run_id, payload, first.name)
        elif first.kind == "status" and payload["status"] == "RUNNING":
            client.update_run(run_id, "RUNNING")
        elif first.kind == "status":
            client.set_terminated(run_id, payload["status"], payload["time"])
        else:
            self._log_file(run_id, first, folder)

    @_our_call()
    def log_pyfunc(self, run: Run, folder: Path, packages: Sequence[str], name: str | None) -> dict[str, str | None]:
        """Nothing is pickled. It is not left to `pyfunc.log_model`, which goes by the user's active store and run."""
        from mlflow.models import Model, ModelSignature
        from mlflow.types import ParamSchema, ParamSpec

        unset = [("threshold", "double", -1.0), ("steps", "long", -1), ("stream", "string", "")]
        (experiment, run_id), client = self.ids(run), self._client
        logged, status = client.create_logged_model(experiment, "model", run_id), "FAILED"
        try:
            with TemporaryDirectory() as scratch, warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*An input example was not provided")  # It would be the user's data.
                mlflow.pyfunc.save_model(
                    scratch,
                    loader_module="haltwise.deploy.pyfunc",
                    data_path=str(folder),
                    pip_requirements=list(packages),
                    signature=ModelSignature(params=ParamSchema([ParamSpec(*each) for each in unset])),
                    mlflow_model=Model(logged.artifact_location, run_id, model_id=logged.model_id),
                )
                client.log_model_artifacts(logged.model_id, scratch)
            client.finalize_logged_model(logged.model_id, "READY")
            client.log_outputs(run_id, [LoggedModelOutput(logged.model_id, 0)])
            uri = logged.model_uri
            if name:
                with suppress(MlflowException):  # It may exist. Any other refusal comes again below.
                    client.create_registered_model(name)
                made = client.create_model_version(name, logged.artifact_location, run_id, model_id=logged.model_id)
                uri = f"models:/{name}/{made.version}"
            status = "FINISHED"
        finally:
            client.set_terminated(run_id, status)
        return {"run_id": run_id, "model_uri": uri}

    def _log_metrics(self, run: Run, metrics: Sequence[Metric]) -> None:
        """A resumed run repeats the updates since its checkpoint, and MLflow would keep both values.

        The first of the two may be in the store, or may have waited in the spool and come with the second.
        """
        latest = {(each.key, each.step): each for each in metrics}.values()
        new = [
            each
            for each in latest
            if not math.isclose(self._history(run, each.key).get(each.step, math.nan), each.value)
        ]
        self._client.log_batch(self.ids(run)[1], metrics=new)
        for each in new:
            self._history(run, each.key)[each.step] = each.value

    def _history(self, run: Run, name: str) -> dict[int, float]:
        held = self._held[run.key]
        if (history := held.setdefault(name, {})) is None:
            stored = self._client.get_metric_history(self.ids(run)[1], name)
            history = held[name] = {each.step: each.value for each in stored}
        return history

    def _log_params(self, run_id: str, params: Mapping[str, str]) -> None:
        """MLflow refuses a whole batch in which one has changed, so a resumed run's changes become tags."""
        held, cut = self._client.get_run(run_id).data.params, {k: v[:_LONGEST_PARAM] for k, v in params.items()}
        new = [Param(key, value) for key, value in cut.items() if key not in held]
        changed = [RunTag(f"resumed.{key}", value) for key, value in cut.items() if held.get(key, value) != value]
        self._client.log_batch(run_id, params=new, tags=changed)

    def _log_sources(self, run_id: str, sources: Sequence[Sequence[str]]) -> None:
        """As tags, and as links in the run's description."""
        experiments, tags, links = [each.experiment_id for each in self._client.search_experiments()], [], []
        for number, (name, key) in enumerate(sources, start=1):
            for found in self._client.search_runs(experiments, f"tags.`{_KEY_TAG}` = '{key}'") if key else ():
                tags.append(RunTag(f"source.{number}", found.info.run_id))
                words = re.sub(r"[^\w ./-]", "_", name)[:60]
                links.append(f"- [{words}](#/experiments/{found.info.experiment_id}/runs/{found.info.run_id})")
        note = "\n".join(links[:_MOST_LINKS])
        self._client.log_batch(run_id, tags=[*tags, RunTag("mlflow.note.content", note)])

    def _log_file(self, run_id: str, record: Record, folder: Path | None) -> None:
        place, _, name = record.name.rpartition("/")
        with TemporaryDirectory() as scratch:
            if record.content is not None:
                Path(scratch, name).write_bytes(record.content)
            path = Path(folder if folder and record.content is None else scratch, name)
            self._client.log_artifact(run_id, str(path), place or None)


def _connect(uri: str) -> MlflowClient:
    """Under a lock and aside: a database is ruined for good if two processes make it at once, or one dies at it."""
    if (database := _database(uri)) is None:
        return MlflowClient(uri)
    database.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{database}.lock"):
        if not (database.exists() and database.stat().st_size):
            for stale in database.parent.glob(".creating-*"):
                if stale.name.partition("-")[2].startswith(f"{database.name}-"):
                    stale.unlink()
            _migrate(aside := database.with_name(f".creating-{database.name}-{time.time_ns()}"))
            aside.replace(database)
        try:
            return MlflowClient(uri)
        except MlflowException as error:
            if "out-of-date database schema" not in str(error) or uri != _own_uri():  # Others may rely on the user's.
                raise
        if not (backup := Path(f"{database}.before-{mlflow.__version__}")).exists():
            shutil.copy(database, backup)
        _migrate(database)
        return MlflowClient(uri)


def _migrate(database: Path) -> None:
    """To the installed MLflow's schema. Its own clients never close a file, which Windows then cannot rename."""
    from mlflow.store.db.utils import _initialize_tables
    from sqlalchemy import NullPool, create_engine

    _initialize_tables(create_engine(f"{SQLITE}{database}", poolclass=NullPool))


def _database(uri: str) -> Path | None:
    return Path(uri.removeprefix(SQLITE)) if uri.startswith(SQLITE) else None


@_our_call()
def fetch_models(uri: str | None, run: str, folder: Path) -> dict[str, Path]:
    """A run's model folder, downloaded, by its name; or those of its seeds. `run` is an id or a name."""
    if (database := _database(uri := store_uri(uri))) and not database.exists():
        return {}
    try:
        client = _connect(uri) if uri == _own_uri() else MlflowClient(uri)
        experiments = [each.experiment_id for each in client.search_experiments()]
        field, quote = "run_id" if re.fullmatch(r"[0-9a-f]{32}", run) else "run_name", '"' if "'" in run else "'"
        search = partial(client.search_runs, experiments, order_by=["start_time DESC"])
        for found in search(f"attributes.{field} = {quote}{run}{quote}") if quote not in run else ():
            newest: dict[str, str] = {}
            for each in (found, *search(f"tags.`{_PARENT_TAG}` = '{found.info.run_id}'")):
                if client.list_artifacts(each.info.run_id, "model"):
                    newest.setdefault(each.info.run_name, each.info.run_id)
            if newest:
                return {
                    name: Path(client.download_artifacts(run_id, "model", mkdtemp(dir=folder)))
                    for name, run_id in sorted(newest.items())
                }
        return {}
    except Exception as error:
        raise HaltwiseError(f"cannot fetch the run {run} from {without_password(uri)}: {cause_of(error)}") from error


def store_uri(given: str | None) -> str:
    uri = given or os.environ.get("MLFLOW_TRACKING_URI") or _own_uri()
    return f"{SQLITE}{database.absolute()}" if (database := _database(uri)) else uri


def _own_uri() -> str:
    return f"{SQLITE}{Path(os.environ.get('HALTWISE_HOME') or user_data_path('haltwise'), 'mlflow.db').absolute()}"


def without_password(text: str) -> str:
    """Up to the last `@`. A URL parser would leave a password that holds an unescaped `/`, `?` or `#`."""
    text = re.sub(r"(://[^/:\s]*):(?!\d+[/\s]).*@", r"\1:***@", text)
    return re.sub(r"(?i)([?&;]\w*(?:password|pwd|token|secret)=)[^&;\s]+", r"\1***", text)


def cause_of(error: BaseException) -> str:
    line = without_password(str(error).strip().partition("\n")[0])
    plain = re.search(r"\[Errno -?\d+\] ([\w ]+)|(timed out)", line)  # Deep in a chain of wrappers.
    return (plain[1] or plain[2] if plain else line[:200]).rstrip(". ") + "."
