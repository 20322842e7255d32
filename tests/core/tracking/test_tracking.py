import os
import shlex
import signal
import sqlite3
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from mlflow import MlflowClient

import haltwise
import toys
from haltwise import Notice
from haltwise.cli import main
from haltwise.config.schema import Tracking
from haltwise.tracking import store
from haltwise.tracking.spool import Run, Spool
from haltwise.tracking.tracker import Tracker
from haltwise.training.module import HaltingModule
from processes import finished, free_port, running, wait_for
from servers import history, only_run, serving

OPEN_STORE = """
import pathlib, sys, time
from haltwise.config.schema import Tracking
from haltwise.tracking.tracker import Tracker
pathlib.Path(sys.argv[1]).touch()
while len(list(pathlib.Path().glob("ready-*"))) < int(sys.argv[2]):
    time.sleep(0.01)
with (tracker := Tracker(Tracking(uri="sqlite:///store/mlflow.db"), sys.argv[1])).running():
    tracker.log_metrics({"loss": 1}, 1)
"""


def test_a_run_holds_config_losses_depths_and_the_model(trained, home, tmp_path):
    model, client = trained("audio").model, MlflowClient(f"sqlite:///{home}/mlflow.db")
    run = only_run(client, "audio")
    metrics = run.data.metrics
    assert (run.info.status, run.data.params["core.dim"], run.data.params["modality.name"]) == (
        "FINISHED",
        "32",
        "audio",
    )
    assert {"train/task_loss", "train/termination_loss", "train/mean_steps", "validation/accuracy"} <= metrics.keys()
    assert len(client.get_metric_history(run.info.run_id, "validation/loss")) == 8
    assert metrics["final/threshold"] == model.threshold
    from_histogram = sum(depth * metrics[f"final/depth_share/{depth}"] for depth in (1, 2, 3))
    assert from_histogram == pytest.approx(metrics["final/mean_steps"])
    artifacts = Path(client.download_artifacts(run.info.run_id, "", str(tmp_path)))
    assert {(artifacts / f"depth_{each}.png").read_bytes()[:4] for each in ("histogram", "in_training")} == {b"\x89PNG"}
    assert haltwise.load(artifacts / "model").threshold == model.threshold
    assert run.info.artifact_uri.startswith((home / "artifacts").as_uri())


def about_mlflow(notices):
    return [str(each.message) for each in notices if "MLflow" in str(each.message)]


@pytest.mark.slow
def test_a_server_that_hangs_or_dies_costs_one_warning_and_no_record(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HALTWISE_HOME", str(tmp_path / "a store"))
    monkeypatch.chdir(tmp_path)
    toys.train(toys.texts(), "local", {"trainer.max_epochs": 4})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a store", "local"]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "mlflow ui" in line]
    command, port, start = shlex.split(line)[1:], free_port(), HaltingModule.on_train_batch_start
    client = MlflowClient(uri := f"http://127.0.0.1:{port}")

    def train(name, number):
        def signalling(module, *given):
            if module.position.updates == 12:
                os.killpg(server.pid, number)
            start(module, *given)

        overrides = {"trainer.max_epochs": 4, "tracking.uri": uri, "tracking.experiment": "served"}
        with monkeypatch.context() as patch, pytest.warns(Notice) as notices:
            patch.setattr(HaltingModule, "on_train_batch_start", signalling)
            toys.train(toys.texts(), name, overrides)
        assert len(about_mlflow(notices)) == 1
        assert f"haltwise sync {name}" in capsys.readouterr().err
        assert uri not in (tmp_path / name / "model.json").read_text()

    with serving(command, tmp_path, port) as server:
        wanted = history(client, only_run(client, "local"), "validation/loss")
        train("hung", signal.SIGSTOP)
        os.killpg(server.pid, signal.SIGCONT)
        train("killed", signal.SIGKILL)
    assert main(["sync", "killed"]) == 1
    assert "still kept" in capsys.readouterr().err

    with ExitStack() as stack, pytest.warns(Notice, match="kept and sent later"):
        tracker = Tracker(Tracking(uri=uri), "late", tmp_path)
        stack.enter_context(tracker.running())
        tracker.log_metrics({"loss": 0.5}, 1)
        with serving(command, tmp_path, port):
            wait_for(lambda: tracker.run_id and history(client, only_run(client, "late"), "loss") == [(1, 0.5)])
            stack.close()
            for name in ("hung", "killed"):
                assert main(["sync", name]) == 0
                run = only_run(client, name, "served")
                assert (run.info.status, history(client, run, "validation/loss")) == ("FINISHED", wanted)
                assert len(client.list_artifacts(run.info.run_id, "model")) == 5
    assert not list(tmp_path.rglob("mlflow-outbox*"))


@pytest.mark.slow
@pytest.mark.parametrize("uri", ["http://me:secret@127.0.0.1:{port}", "sqlite:///{folder}/damaged.db", "nonsense://"])
def test_a_store_that_fails_from_the_start_costs_nothing(tmp_path, uri, home, capsys):
    (tmp_path / "damaged.db").write_text("not a database, " * 100)
    out = tmp_path / f"orphan-{uri[:4]}"
    with pytest.warns(Notice) as notices:
        overrides = {"trainer.max_epochs": 2, "tracking.uri": uri.format(port=free_port(), folder=tmp_path)}
        toys.train(toys.texts(), out, overrides)
    (warning,) = about_mlflow(notices)
    assert "secret" not in warning + capsys.readouterr().err
    assert not any(b"secret" in file.read_bytes() for file in out.iterdir())
    assert main(["sync", str(out), "--tracking-uri", own := f"sqlite:///{home}/mlflow.db"]) == 0
    assert len(history(MlflowClient(own), only_run(MlflowClient(own), out.name), "validation/loss")) == 2


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("http://me:p@ssword@host:80/a", "http://me:***@host:80/a"),
        ("at https://:token@host failed", "at https://:***@host failed"),
        ("postgresql://me@corp:a/b?c#d e@host/db", "postgresql://me@corp:***@host/db"),
        ("mysql://host/db?user=me&password=abc&x=1", "mysql://host/db?user=me&password=***&x=1"),
        ("http://me@host:5000/a@b", "http://me@host:5000/a@b"),
        ("sqlite:///C:/me@corp/a.db", "sqlite:///C:/me@corp/a.db"),
    ],
)
def test_a_password_is_masked_whole(given, shown):
    assert store.without_password(given) == shown


def test_names_that_mlflow_refuses_cost_no_parameter(tmp_path, home):
    weights = dict.fromkeys(["C++", "C##", "a//b", "x" * 300, "caf\udce9", "plain one"], 5)
    with (tracker := Tracker(Tracking(), "caf\udce9", tmp_path)).running():
        tracker.log_params({"seed": 1, "source": "caf\udce9.csv", "task": {"class_weights": weights}})
    params = MlflowClient(f"sqlite:///{home}/mlflow.db").get_run(tracker.run_id).data.params
    assert len(params) == 8
    assert (params["source"], params["task.class_weights.plain one"]) == ("caf\\udce9.csv", "5")


def test_a_deleted_experiment_stays_deleted_and_later_runs_are_tracked(home):
    for name in ("first", "second", "third"):
        with (tracker := Tracker(Tracking(experiment="doomed"), name)).running():
            tracker.log_metrics({"loss": 1}, 1)
        run = only_run(client := MlflowClient(f"sqlite:///{home}/mlflow.db"), name, "doomed")
        assert (run.data.metrics, len(client.search_runs([run.info.experiment_id]))) == ({"loss": 1}, 1)
        client.delete_experiment(run.info.experiment_id)


@pytest.mark.slow
def test_the_default_store_is_made_with_no_handle_open_and_migrated_when_old(tmp_path, monkeypatch):
    from alembic import command
    from alembic.script import ScriptDirectory

    def previous(config, _):
        upgrade(config, ScriptDirectory.from_config(config).get_revision("head").down_revision)

    def as_on_windows(path, target):
        assert path not in [each.resolve() for each in Path("/proc/self/fd").glob("*")]
        return rename(path, target)

    upgrade, rename = command.upgrade, Path.replace
    monkeypatch.setenv("HALTWISE_HOME", str(tmp_path))
    with monkeypatch.context() as patch, pytest.raises(Exception, match="out-of-date"):
        patch.setattr(command, "upgrade", previous)
        patch.setattr(Path, "replace", as_on_windows)
        store.Store(store.store_uri(None))
    with (tracker := Tracker(Tracking(), "later")).running():
        tracker.log_metrics({"loss": 1}, 1)
    assert only_run(MlflowClient(store.store_uri(None)), "later").data.metrics == {"loss": 1}
    with closing(sqlite3.connect(next(tmp_path.glob("mlflow.db.before-*")))) as backup:
        assert backup.execute("SELECT count(*) FROM runs").fetchone() == (0,)


def test_our_impatience_does_not_reach_the_users_own_calls():
    from mlflow.environment_variables import MLFLOW_HTTP_REQUEST_MAX_RETRIES as retries

    with store._our_call(), ThreadPoolExecutor() as others:
        assert (retries.get(), others.submit(retries.get).result()) == (1, retries.default)
    assert (retries.get(), retries.name in os.environ) == (retries.default, False)


def test_a_refused_record_holds_no_other_up(tmp_path, home):
    with pytest.warns(Notice, match="MLflow"), (tracker := Tracker(Tracking(), "refusal", tmp_path)).running():
        for update, name in enumerate(["good", "mAP@0.5", "good"]):
            tracker.log_metrics({name: 1}, update)
    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    run = only_run(client, "refusal")
    assert (run.info.status, history(client, run, "good")) == ("FINISHED", [(0, 1), (2, 1)])


@pytest.mark.parametrize("records_between", [0, 30])
def test_an_update_that_a_killed_run_left_unsent_is_logged_once(tmp_path, home, records_between):
    name, uri = f"repeated-{records_between}", f"sqlite:///{home}/mlflow.db"
    spool = Spool(tmp_path)
    for update in (40, *range(records_between), 40):
        spool.add(
            Run(name, name, "haltwise", uri), "metrics", {"values": {"loss": 1}, "update": update, "time": len(spool)}
        )
    spool.close()
    assert main(["sync", str(tmp_path)]) == 0
    assert history(MlflowClient(uri), only_run(MlflowClient(uri), name), "loss").count((40, 1)) == 1


def test_a_damaged_outbox_costs_no_run(tmp_path, home, capsys):
    (tmp_path / "mlflow-outbox.db").write_text("not a database, " * 100)
    with warnings.catch_warnings(action="ignore"), (tracker := Tracker(Tracking(), "sound", tmp_path)).running():
        tracker.log_metrics({"loss": 1}, 1)
    assert only_run(MlflowClient(f"sqlite:///{home}/mlflow.db"), "sound").data.metrics == {"loss": 1}
    assert main(["sync", str(tmp_path)]) == 1
    assert "mlflow-outbox.db is damaged" in capsys.readouterr().err


@pytest.mark.slow
def test_two_runs_create_the_store_at_once_after_one_was_killed_at_it(tmp_path):
    def opening(name, together):
        return running([sys.executable, "-c", OPEN_STORE, f"ready-{name}", together], cwd=tmp_path)

    with opening("killed", 1) as killed:
        wait_for(lambda: any(each.stat().st_size > 20_000 for each in tmp_path.glob("store/*mlflow.db*[0-9b]")), killed)
    with opening("a", 3) as first, opening("b", 3) as second:
        assert ["MLflow" in finished(each)[1] for each in (first, second)] == [False, False]
    client = MlflowClient(f"sqlite:///{tmp_path}/store/mlflow.db")
    assert [only_run(client, f"ready-{name}").data.metrics for name in "ab"] == [{"loss": 1}] * 2


@pytest.mark.slow
def test_telemetry_is_off_before_mlflow_is_imported(tmp_path):
    """A stand-in for MLflow reports the switch, so that a failure here sends nothing anywhere."""
    (tmp_path / "mlflow.py").write_text("import os, sys; print(os.environ.get('MLFLOW_DISABLE_TELEMETRY')); sys.exit()")
    command = [sys.executable, "-c", "import haltwise.tracking.tracker"]
    assert subprocess.run(command, env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True).stdout == "true\n"
