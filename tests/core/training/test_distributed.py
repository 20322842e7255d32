"""Several processes train one model, on loopback."""

import json
import os
import signal
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import haltwise
import toys
from haltwise.cli import main
from haltwise.demo import files
from processes import HALTWISE, finished, flags, free_port, running, saved_updates, wait_for
from servers import history, only_run

pytestmark = pytest.mark.slow

# Nothing is drawn in an update, and batches of 15 and 17 validation examples do not divide by two.
STEADY = toys.QUICK | {"task.dropout": 0, "encoder.dropout": 0, "halting.options.full_share": 1}
STEADY |= {"trainer.max_epochs": 3, "trainer.max_time": None, "trainer.log_every_n_steps": 8}


def table(folder):
    return toys.write_csv(folder / "texts.csv", [("text", "label"), *toys.texts()])


def command(data, out, overrides):
    return ["train", "classify", f"--data={data}", f"--out={out}", "--device=cpu", "--json", *flags(overrides)]


def assert_close(ours, theirs, tolerance):
    weights = (load_file(each / "model.safetensors") for each in (ours, theirs))
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)


def test_two_processes_and_two_nodes_match_one_process(tmp_path, home, capfd):
    data = table(tmp_path)
    toys.train(data, tmp_path / "one-process", STEADY)
    capfd.readouterr()
    toys.train(data, tmp_path / "two-processes", STEADY | {"trainer.devices": 2})
    assert capfd.readouterr().err.count("Saved ") == 1
    assert_close(tmp_path / "two-processes", tmp_path / "one-process", 1e-4)

    meeting, overrides = (
        {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())},
        STEADY | {"trainer.num_nodes": 2},
    )
    with (
        running([*HALTWISE, *command(data, tmp_path / "unwritten", overrides)], meeting | {"NODE_RANK": "1"}) as second,
        mock.patch.dict(os.environ, meeting, NODE_RANK="0"),
    ):
        assert main(command(data, tmp_path / "two-nodes", overrides)) == 0
        assert json.loads(capfd.readouterr().out)["validation"]["examples"] == 15
        assert finished(second)[0] == ""
    assert not (tmp_path / "unwritten").exists()
    assert_close(tmp_path / "two-nodes", tmp_path / "two-processes", 0)

    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    one, two = (only_run(client, name) for name in ("one-process", "two-processes"))
    assert history(client, two, "validation/examples") == [(8, 15), (16, 15), (24, 15)]
    for key in ("validation/loss", "train/loss", "train/task_loss"):
        assert dict(history(client, two, key)) == pytest.approx(dict(history(client, one, key)), abs=1e-4)


def test_under_torchrun_every_task_and_objective_ends_with_equal_weights(tmp_path, trained, converted):
    files.write_speech(tmp_path / "speech", 60)
    files.write_scenes(tmp_path / "objects", 40)
    texts, quick = str(table(tmp_path)), toys.QUICK | {"trainer.max_epochs": 2}
    tagged = toys.write_csv(tmp_path / "tags.csv", [("text", "tags"), *((f"a b {n}", "x y x") for n in range(30))])
    several = [("text", "labels"), *((text, f"{label};any") for text, label in toys.texts())]
    joint = {"streams": {"words": "classify", "speech": "demo-speech", "objects": "demo-objects"}}
    (tmp_path / "joint.yaml").write_text(json.dumps(joint))
    (tmp_path / "plain.txt").write_text(" ".join(text for text, _ in toys.texts(15)))

    def case(overrides=(), config="classify", data=texts, **more):
        return {"config": config, "data": data, "overrides": quick | dict(overrides), **more}

    steered = {"halting.target_steps": 1.5, "halting.sampled_depth": 0.3, "core.dropout": 0.1}
    cases = {name: case({"halting.objective": name}) for name in ("act", "ponder", "reinforce", "fixed")} | {
        "steered": case(steered | {"core.checkpointing": True, "core.schedule": "ABC"}),
        "timed": case({"trainer.max_epochs": None, "trainer.max_time": 0.7}, is_slow=True),
        "lone": case({"data.batch_size": 1, "trainer.max_steps": 4, "trainer.accumulate_grad_batches": 2}),
        "gate": case(
            {"freeze": "encoder,core,head", **steered, "core.dropout": 0},
            data=str(trained("text").data),
            init=str(trained("text").folder),
        ),
        "folded": {
            "config": "classify",
            "data": texts,
            "init": str(converted("bert")[1]),
            "overrides": {"fold.blocks": 1, "trainer.max_steps": 6},
        },
        "written": case({"core.fillers": 2}, config="generate"),
        "read": case(
            {"data.reader": "passages", "data.options.characters": 40}, "generate", str(tmp_path / "plain.txt")
        ),
        "tags": case(config="tag", data=str(tagged)),
        "labels": case(config="multilabel", data=str(toys.write_csv(tmp_path / "several.csv", several))),
        "joint": case(
            config=str(tmp_path / "joint.yaml"),
            data={"words": texts, **{name: str(tmp_path / name) for name in ("speech", "objects")}},
        ),
        "poisoned": case(is_poisoned=True),
        "missing": case(data=str(tmp_path / "absent.csv")),
    }
    (tmp_path / "cases.json").write_text(json.dumps(cases))
    # Its own rendezvous would listen on every interface.
    meeting = ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file", f"--rdzv-endpoint={tmp_path / 'meeting'}"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", *meeting]
    unshared = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}
    with running([*torchrun, toys.ROOT / "tests/ranks.py", tmp_path], unshared) as process:
        finished(process)
    errors = {"poisoned": "the loss is nan at update 3", "missing": "absent.csv"}
    for name in cases:
        first, second = (torch.load(tmp_path / f"{name}-{rank}.pt") for rank in (0, 1))
        if name in errors:
            assert errors[name] in first["error"] and errors[name] in second["error"]
            continue
        assert first.get("error") is None
        torch.testing.assert_close(first["weights"], second["weights"], rtol=0, atol=0)
        assert first["thresholds"] == second["thresholds"]
        assert name not in ("steered", "reinforce") or first["depths"] != second["depths"]
        haltwise.load(tmp_path / name)
    assert not list(tmp_path.glob("unwritten-*"))


@pytest.mark.skipif(sys.platform != "linux", reason="finds the second process in /proc")
def test_two_processes_resume_exactly_after_a_signal_and_after_losing_a_process(tmp_path):
    def second_of(process):
        return int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())

    data, out = table(tmp_path), tmp_path / "model"
    overrides = STEADY | {"trainer.devices": 2, "trainer.max_epochs": 7, "core.dropout": 0.1, "checkpoint.every": 0}
    for update, number, status, said in ((3, signal.SIGTERM, 143, "saved"), (18, signal.SIGKILL, 1, "another process")):
        with running([*HALTWISE, *command(data, out, overrides), "--resume"]) as process:
            wait_for(lambda update=update: saved_updates(out) >= update, process)
            os.kill(second_of(process), number)
            errors = finished(process, status)[1]
        assert said in errors and "Traceback" not in errors
    toys.train(data, out, overrides | {"checkpoint.every": 60}, resume=True)
    toys.train(data, tmp_path / "whole", overrides | {"checkpoint.every": 60})
    assert_close(out, tmp_path / "whole", 0)
