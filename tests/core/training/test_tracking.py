import os
import shlex
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager
from pathlib import Path

import pytest
from mlflow import MlflowClient

import haltwise
import toys
from haltwise import HaltwiseError, Notice
from haltwise.config.schema import Tracking
from haltwise.training.tracking import Tracker


@contextmanager
def serving(command, folder):
    """An MLflow server of the test's own, on loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment = {**os.environ, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(
        [*command, "--port", str(port), "--workers", "1"], cwd=folder, env=environment, start_new_session=True
    ) as server:
        try:
            deadline = time.monotonic() + 120
            while True:
                try:
                    urllib.request.urlopen(f"http://127.0.0.1:{port}/health").close()
                    break
                except OSError:
                    assert server.poll() is None
                    assert time.monotonic() < deadline
                    time.sleep(0.3)
            yield f"http://127.0.0.1:{port}"
        finally:
            os.killpg(server.pid, 9)


def only_run(client, name, experiment="haltwise"):
    experiment_id = client.get_experiment_by_name(experiment).experiment_id
    (run,) = client.search_runs([experiment_id], f"attributes.run_name = '{name}'")
    return run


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


def test_the_printed_command_opens_the_store_and_its_server_takes_runs(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("HALTWISE_HOME", str(tmp_path / "a store"))
    monkeypatch.chdir(tmp_path)
    toys.train(toys.texts(), "local", {"trainer.max_epochs": 1})
    assert sorted(path.name for path in tmp_path.iterdir()) == ["a store", "local"]
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "mlflow ui" in line]
    with serving(shlex.split(line)[1:], tmp_path) as uri:
        assert only_run(MlflowClient(uri), "local").info.status == "FINISHED"
        overrides = {"trainer.max_epochs": 1, "tracking.uri": uri, "tracking.experiment": "served"}
        toys.train(toys.texts(), "remote", overrides)
        run = only_run(MlflowClient(uri), "remote", "served")
        assert len(MlflowClient(uri).list_artifacts(run.info.run_id, "model")) == 5
        tracker = Tracker(Tracking(uri=uri), "orphan")
    assert uri not in (tmp_path / "remote/model.json").read_text()
    with pytest.warns(Notice, match="not tracked") as notices:
        tracker.log_metrics({"loss": 1}, 1)
        tracker.log_metrics({"loss": 1}, 2)
    assert len(notices) == 1
    with pytest.raises(HaltwiseError, match="cannot start an MLflow run") as error:
        Tracker(Tracking(uri=uri.replace("//", "//me:secret@")), "never")
    assert "secret" not in str(error.value)


def test_telemetry_is_off_before_mlflow_is_imported(tmp_path):
    """A stand-in for MLflow reports the switch, so that a failure here sends nothing anywhere."""
    (tmp_path / "mlflow.py").write_text("import os, sys; print(os.environ.get('MLFLOW_DISABLE_TELEMETRY')); sys.exit()")
    command = [sys.executable, "-c", "import haltwise.training.tracking"]
    assert subprocess.run(command, env={"PYTHONPATH": str(tmp_path)}, capture_output=True, text=True).stdout == "true\n"
