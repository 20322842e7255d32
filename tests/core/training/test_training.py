import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import haltwise
import toys
from haltwise import HaltwiseError, Notice
from haltwise.halting.rollouts import Fixed
from haltwise.training.optimizer import MuonAdamW, learning_rate_factor, orthogonalise, training_progress

BRIEF = {"trainer.max_epochs": 1}


@pytest.mark.slow
def test_eight_examples_are_overfitted(tmp_path):
    data = [(word, str(n % 3)) for n, word in enumerate(["ant", "bee", "cow", "dog", "eel", "fox", "gnu", "hen"])]
    overrides = {"trainer.max_epochs": 40, "task.label_smoothing": 0, "modality.drop_rate": 0, "data.test_share": 0}
    model = toys.train({"train": data, "validation": data}, tmp_path, overrides)
    assert [result.label for result in model.predict(word for word, _ in data)] == [label for _, label in data]


@pytest.mark.slow
def test_a_seed_repeats_its_weights_and_another_does_not(tmp_path):
    weights = []
    for name, seed in (("a", 1), ("b", 1), ("c", 2)):
        toys.train(toys.texts(), tmp_path / name, {"seed": seed, "trainer.max_epochs": 2})
        weights.append(load_file(tmp_path / name / "model.safetensors"))
    torch.testing.assert_close(weights[0], weights[1], rtol=0, atol=0)
    assert not torch.equal(weights[0]["head.project.weight"], weights[2]["head.project.weight"])


@pytest.mark.slow
def test_mixed_precision_learns(tmp_path):
    model = toys.train(toys.texts(), tmp_path, {"trainer.precision": "bf16-mixed"})
    assert haltwise.evaluate(model, toys.texts())["metrics"]["accuracy"] > 0.9


@pytest.mark.slow
def test_a_fixed_depth_model_has_no_threshold(tmp_path):
    model = toys.train(toys.texts(), tmp_path, {"halting.objective": "fixed", **BRIEF})
    assert (model.threshold, model.predict(["the spy"])[0].steps) == (None, [3, 3])
    assert [row["name"] for row in haltwise.bench(model, toys.texts())["rows"]] == ["full", "fixed", "confidence"]
    with pytest.raises(HaltwiseError, match="no threshold"):
        model.predict(["spy"], threshold=0.5)


def test_the_saved_threshold_keeps_validation_quality(trained):
    model, data = trained("text").model, trained("text").data
    halting, full = (haltwise.evaluate(model, data, split="validation", steps=steps) for steps in (None, 3))
    assert halting["metrics"]["accuracy"] >= full["metrics"]["accuracy"] - 0.005
    assert halting["mean_steps"] < 0.75 * 3


@pytest.mark.slow
@pytest.mark.parametrize("limit", [{"trainer.max_time": 1}, {"trainer.max_steps": 3, "trainer.max_time": None}])
def test_a_limit_on_time_or_updates_alone_ends_training(tmp_path, limit):
    toys.train(toys.texts(), tmp_path, {"trainer.max_epochs": None, **limit})
    assert json.loads((tmp_path / "model.json").read_text())["validation"]["examples"] == 15


@pytest.mark.slow
def test_a_model_is_overwritten_only_when_asked_and_only_by_a_finished_one(tmp_path, monkeypatch):
    toys.train(toys.texts(), tmp_path, BRIEF)
    (tmp_path / "notes.txt").write_text("mine")
    before = (tmp_path / "model.safetensors").read_bytes()
    with pytest.raises(HaltwiseError, match=r"already holds a model.*--overwrite"):
        toys.train(toys.texts(), tmp_path, BRIEF)
    with monkeypatch.context() as patch, pytest.raises(HaltwiseError, match="the loss is nan at update 1"):
        real = Fixed.losses
        patch.setattr(Fixed, "losses", lambda *given: replace(real(*given), task=torch.tensor(math.nan)))
        toys.train(toys.texts(), tmp_path, {"halting.objective": "fixed"}, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() == before
    toys.train(toys.texts(), tmp_path, {"seed": 1, **BRIEF}, overwrite=True)
    assert (tmp_path / "model.safetensors").read_bytes() != before
    assert (tmp_path / "notes.txt").read_text() == "mine"
    with pytest.raises(HaltwiseError, match="is a file"):
        toys.train(toys.texts(), tmp_path / "notes.txt" / "model")


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"trainer.max_epoch": 1}, "unknown config key 'trainer.max_epoch'. Did you mean 'max_epochs'"),
        ({"trainer.max_epochs": None, "trainer.max_time": None}, "would never end"),
        ({"trainer.devices": 999}, "trainer.devices is 999, but this machine has"),
        ({"trainer.num_nodes": 2}, "each node must set MASTER_ADDR, MASTER_PORT, NODE_RANK"),
        ({"trainer.strategy": "fsdp"}, "trainer.strategy"),
        ({"trainer.gradient_clip_algorithm": "hard"}, "Lightning refuses"),
        ({"halting.objective": "fixed", "halting.threshold": 0.5}, "never halts"),
    ],
)
def test_bad_settings_leave_no_folder(tmp_path, overrides, message):
    with pytest.raises(HaltwiseError, match=message):
        toys.train(toys.texts(), tmp_path / "model", overrides)
    assert not (tmp_path / "model").exists()


@pytest.mark.slow
@pytest.mark.parametrize(("threshold", "message"), [(0, "everything halts at step 1"), (1, "nothing halts")])
def test_collapse_is_named(tmp_path, threshold, message):
    with pytest.warns(Notice, match=message):
        toys.train(toys.texts(), tmp_path, {"halting.threshold": threshold, **BRIEF})


def test_the_schedule_follows_whichever_limit_is_nearer():
    assert training_progress(25, 100, 999, None) == 0.25
    assert training_progress(25, math.inf, 30, 60) == 0.5
    assert training_progress(25, 100, 16, 60) == 0.25
    assert training_progress(25, 100, 60, 60) == 1
    assert [learning_rate_factor(each, 0.2) for each in (0.1, 0.2, 0.6, 1)] == pytest.approx([0.5, 1, 0.5, 0])


@pytest.mark.parametrize("shape", [(24, 40), (40, 24)])
def test_muon_moves_as_torchs_does(shape):
    torch.manual_seed(0)
    ours, theirs = (torch.nn.Parameter(torch.ones(shape)) for _ in range(2))
    optimizers = (
        MuonAdamW([{"params": [ours], "is_matrix": True}], lr=0.1, weight_decay=0.05),
        torch.optim.Muon([theirs], lr=0.1, weight_decay=0.05, adjust_lr_fn="match_rms_adamw"),
    )
    for gradient in torch.randn(3, *shape):
        ours.grad, theirs.grad = gradient.clone(), gradient.clone()
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs, atol=0.005, rtol=0)
    assert (torch.linalg.svdvals(orthogonalise(gradient)) - 1).abs().max() < 0.35
