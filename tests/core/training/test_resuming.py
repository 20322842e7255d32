"""A run that is stopped, killed or broken goes on from its checkpoint, to the weights of one that never was."""

import errno
import json
import math
import os
import random
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import haltwise
import toys
from haltwise import HaltwiseError, Notice, outputs
from haltwise.training import checkpoint, fitting
from haltwise.training.module import HaltingModule
from haltwise_classification.head import ClassHead
from processes import HALTWISE, flags, running, saved_updates, wait_for
from servers import history, only_run

pytestmark = pytest.mark.slow

# Everything that carries state: dropout, drawn depths and thresholds, augmentation, Muon, and a steered weight.
RICH = {"core.dropout": 0.1, "halting.sampled_depth": 0.3, "halting.target_steps": 2, "trainer.max_epochs": 3}
RICH |= {"checkpoint.every": 0, "trainer.max_time": None, "trainer.log_every_n_steps": 4}
BRIEF = {"trainer.max_epochs": 1}


def assert_same_model(ours, theirs):
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (ours, theirs)), rtol=0, atol=0)
    assert haltwise.load(ours).threshold == haltwise.load(theirs).threshold


def at_update(patch, update, action):
    start = HaltingModule.on_train_batch_start

    def acting(module, *given):
        if module.position.updates == update:
            action(module)
        start(module, *given)

    patch.setattr(HaltingModule, "on_train_batch_start", acting)


@pytest.mark.parametrize(
    ("overrides", "updates"),
    [
        ({}, [0, 3, 7, 8, 9, 21, 23, 24]),
        ({"trainer.accumulate_grad_batches": 3, "trainer.val_check_interval": 6, "data.workers": 1}, [2, 3, 4]),
        ({"trainer.max_epochs": None, "trainer.max_steps": 13, "trainer.limit_train_batches": 5}, [5, 12]),
        ({"trainer.precision": "bf16-mixed", "halting.objective": "reinforce", "trainer.max_epochs": 2}, [11]),
    ],
)
def test_resuming_from_any_checkpoint_ends_alike(tmp_path, monkeypatch, overrides, updates):
    def copying(folder, saved):
        checkpoint.write_checkpoint(folder, saved)
        checkpoint.write_checkpoint(tmp_path / str(saved.position.updates), saved)

    with monkeypatch.context() as patch:
        patch.setattr(fitting, "write_checkpoint", copying)
        toys.train(toys.texts(), tmp_path / "whole", RICH | overrides)
    for update in updates:
        assert saved_updates(tmp_path / str(update)) == update
        toys.train(toys.texts(), tmp_path / str(update), RICH | overrides | {"checkpoint.every": 60}, resume=True)
        assert_same_model(tmp_path / str(update), tmp_path / "whole")


def test_signals_save_first_and_the_mlflow_run_goes_on_as_one(tmp_path, monkeypatch, home):
    overrides, out = RICH | {"checkpoint.every": "1h"}, tmp_path / "signalled"
    client, handlers = MlflowClient(f"sqlite:///{home}/mlflow.db"), list(map(signal.getsignal, (2, 15)))
    toys.train(toys.texts(), tmp_path / "unsignalled", overrides)
    for update, number, raised in ((4, signal.SIGINT, KeyboardInterrupt), (13, signal.SIGTERM, SystemExit)):
        with monkeypatch.context() as patch, pytest.raises(raised):
            at_update(patch, update, lambda module, number=number: os.kill(os.getpid(), number))
            toys.train(toys.texts(), out, overrides, resume=True)
        assert (saved_updates(out), only_run(client, "signalled").info.status) == (update + 1, "KILLED")
        assert list(map(signal.getsignal, (2, 15))) == handlers
    with pytest.raises(HaltwiseError, match=r"has not finished.*--resume"):
        haltwise.load(out)
    with pytest.raises(HaltwiseError, match=r"unfinished run.*--resume"):
        toys.train(toys.texts(), out, overrides)
    toys.train(toys.texts(), out, overrides, resume=True)
    assert_same_model(out, tmp_path / "unsignalled")
    ours, theirs = (only_run(client, name) for name in ("signalled", "unsignalled"))
    assert ours.info.status == "FINISHED"
    for key in ("train/loss", "train/halting_weight", "validation/loss"):
        assert history(client, ours, key) == history(client, theirs, key) != []


def test_a_run_killed_at_random_moments_ends_alike(tmp_path, home):
    data, out = toys.write_csv(tmp_path / "texts.csv", [("text", "label"), *toys.texts()]), tmp_path / "sigkilled"
    overrides, generator = toys.QUICK | RICH | {"trainer.max_epochs": 10}, random.Random(0)
    command = [*HALTWISE, "train", "classify", "--data", data, "--out", out, "--resume", "--device=cpu"]
    for update in (5, 35):
        with running([*command, *flags(overrides)]) as process:
            wait_for(lambda update=update: saved_updates(out) >= update, process)
            time.sleep(generator.uniform(0, 0.2))
    assert saved_updates(out) < 80
    toys.train(data, out, overrides | {"checkpoint.every": 60}, resume=True)
    toys.train(data, tmp_path / "unkilled", overrides | {"checkpoint.every": 60})
    assert_same_model(out, tmp_path / "unkilled")
    assert sorted(os.listdir(out)) == sorted(os.listdir(tmp_path / "unkilled"))  # noqa: PTH208
    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    ours, theirs = (history(client, only_run(client, name), "train/loss") for name in ("sigkilled", "unkilled"))
    assert ours == theirs


def test_a_finished_run_is_left_alone_unless_its_limits_are_raised(tmp_path, home):
    out = tmp_path / "extended"
    toys.train(toys.texts(), out, BRIEF)
    calibrated = haltwise.calibrate(out, toys.texts(), mean_steps=2)["threshold"]
    described = (out / "model.json").read_text()
    assert toys.train(toys.texts(), out, BRIEF, resume=True).threshold == calibrated
    assert (out / "model.json").read_text() == described
    toys.train(toys.texts(), out, {"trainer.max_epochs": 3, "optimizer.lr": 1e-3}, resume=True)
    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    run = only_run(client, "extended")
    assert [update for update, _ in history(client, run, "validation/loss")] == [8, 16, 24]
    assert (run.data.params["trainer.max_epochs"], run.data.tags["resumed.trainer.max_epochs"]) == ("1", "3")
    assert json.loads((out / "model.json").read_text())["config"]["trainer"]["max_epochs"] == 3


def test_the_time_limit_counts_the_time_before_a_resume(tmp_path):
    toys.train(toys.texts(), tmp_path, BRIEF)
    saved = checkpoint.read_checkpoint(tmp_path)
    saved.position.seconds = 3600 - 1e-6
    checkpoint.write_checkpoint(tmp_path, saved)
    toys.train(toys.texts(), tmp_path, {"trainer.max_epochs": 3, "trainer.max_time": "1h"}, resume=True)
    assert saved_updates(tmp_path) == 9


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_what_cannot_be_resumed_is_named_and_left_as_it_is(tmp_path):
    def refused(message, data=None, overrides=()):
        before = {file: file.read_bytes() for file in out.iterdir()}
        with pytest.raises(HaltwiseError, match=message):
            toys.train(data or toys.texts(), out, BRIEF | dict(overrides), resume=True)
        assert {file: file.read_bytes() for file in out.iterdir()} == before

    with pytest.warns(Notice, match="no checkpoint yet"):
        toys.train(toys.texts(), out := tmp_path / "model", BRIEF, resume=True)
    refused(r"began with core.dim=32 \(now 64\)", overrides={"core.dim": 64})
    refused("began with seed=0", overrides={"seed": 1})
    refused("began with modality.drop_rate", overrides={"modality.drop_rate": 0.3})
    refused("not the data that the run began with", toys.texts(seed=1))
    refused("not the data", toys.texts()[::-1])
    refused("not the data", [(text, {"007": "NA", "NA": "007"}.get(label, label)) for text, label in toys.texts()])
    path, sound = out / "checkpoint.pt", (out / "checkpoint.pt").read_bytes()
    for content in (b"", sound[:-100], sound[: len(sound) // 2] + b"\1" * 200 + sound[len(sound) // 2 + 200 :]):
        path.write_bytes(content)
        refused("checkpoint.pt is damaged")
    torch.save({"format": 1, "parts": Trap(tmp_path / "ran")}, path)
    refused("checkpoint.pt is damaged")
    assert not (tmp_path / "ran").exists()
    torch.save({"format": 99}, path)
    refused("has format 99.*Upgrade")
    path.unlink()
    refused("no checkpoint.pt.*--init")


def test_a_second_run_is_kept_out_of_the_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_LOCK_SECONDS", 0)
    with outputs.claiming(tmp_path), pytest.raises(HaltwiseError, match="another run is training into"):
        toys.train(toys.texts(), tmp_path, BRIEF)


@pytest.mark.parametrize(("code", "update"), [(errno.ENOSPC, 5), (errno.EACCES, 5), (errno.ENOSPC, None)])
def test_a_write_that_fails_leaves_the_last_good_state(tmp_path, monkeypatch, code, update):
    """Without an update, it is the model's own write that fails."""
    out, real = tmp_path / "model", Path.open
    is_failing = [update is None]

    def failing(path, mode="r", *given, **options):
        if mode == "wb" and is_failing[0] and path.name == ("checkpoint.pt" if update else "model.json"):
            with real(path, mode) as file:
                file.write(b"half")
            raise OSError(code, os.strerror(code))
        return real(path, mode, *given, **options)

    with monkeypatch.context() as patch, pytest.raises(HaltwiseError, match=f"could not be saved: {os.strerror(code)}"):
        patch.setattr(Path, "open", failing)
        at_update(patch, update, lambda module: is_failing.insert(0, True))
        toys.train(toys.texts(), out, RICH | BRIEF)
    assert ([each.name for each in out.iterdir()], saved_updates(out)) == (["checkpoint.pt"], update or 8)
    toys.train(toys.texts(), out, RICH | BRIEF, resume=True)
    toys.train(toys.texts(), tmp_path / "whole", RICH | BRIEF)
    assert_same_model(out, tmp_path / "whole")


@pytest.mark.parametrize("fault", ["loss", "gradient"])
def test_a_number_that_is_not_finite_names_the_examples_and_keeps_the_checkpoint(tmp_path, monkeypatch, fault):
    rows = [("text", "label"), ("a rare one", "rare"), *toys.texts()]
    data, real = toys.write_csv(tmp_path / "texts.csv", rows), ClassHead.loss
    rare = toys.prepare(data).loaded.states["task"]["labels"].index("rare")

    def poisoned(head, output, targets):
        losses, is_rare = real(head, output, targets), torch.tensor(targets) == rare
        if fault == "loss":
            return losses + torch.where(is_rare, math.inf, 0)
        return losses + (losses - losses.detach()).sqrt() if is_rare.any() else losses

    message = r"loss is inf.*It comes from \S*texts.csv:2\. " if fault == "loss" else r"gradient.*held \S*texts.csv:2,"
    with monkeypatch.context() as patch, pytest.raises(HaltwiseError, match=message) as error:
        patch.setattr(ClassHead, "loss", poisoned)
        toys.train(data, tmp_path / "model", RICH | BRIEF)
    assert f"at update {saved_updates(tmp_path / 'model') + 1}," in str(error.value)
    shutil.copytree(tmp_path / "model", tmp_path / "moved")
    toys.train(data, tmp_path / "moved", RICH | BRIEF, resume=True)
    toys.train(data, tmp_path / "whole", RICH | BRIEF)
    assert_same_model(tmp_path / "moved", tmp_path / "whole")
