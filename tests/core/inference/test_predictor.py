import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import haltwise
import toys
from haltwise import HaltwiseError, Notice

GENERATOR = np.random.default_rng(5)
INPUTS = {
    "text": {"007": ["spy", "a very very long martini of the agent"], "猫": ["the kitten", "some of ねこ 12"]},
    "image": {label: [toys.picture(label, GENERATOR, size) for size in (12, 31)] for label in ("red", "green")},
    "audio": {
        label: [(toys.tone(pitch_hz, seconds), 8000) for seconds in (0.17, 0.333, 0.55)]
        for label, pitch_hz in (("low", 300), ("high", 1500))
    },
}


def flat(modality):
    return zip(*[(each, label) for label, inputs in INPUTS[modality].items() for each in inputs], strict=True)


@pytest.mark.parametrize("modality", INPUTS)
def test_a_moved_and_reloaded_model_is_right_and_predicts_the_same(trained, modality, tmp_path):
    inputs, labels = flat(modality)
    moved = haltwise.load(shutil.copytree(trained(modality).folder, tmp_path / "moved"), device="cpu")
    assert moved.predict(inputs) == trained(modality).model.predict(inputs)
    assert tuple(result.label for result in moved.predict(inputs)) == labels


@pytest.mark.parametrize("modality", INPUTS)
@pytest.mark.parametrize("threshold", [0.5, 0.9, 0.97, 1.0])
def test_batch_size_and_order_change_nothing(trained, modality, threshold):
    inputs, model = next(flat(modality)), trained(modality).model
    together = model.predict(inputs[::-1], threshold=threshold)[::-1]
    for one, other in zip(model.predict(inputs, batch_size=1, threshold=threshold), together, strict=True):
        assert (one.label, one.steps, one.score) == (other.label, other.steps, pytest.approx(other.score, abs=1e-5))


def test_eval_and_predict_halt_alike(trained):
    model, data = trained("image").model, trained("image").data
    generator = np.random.default_rng(9)
    pairs = [(toys.picture(label, generator), label) for label in ("red", "green") for _ in range(8)]
    report = haltwise.evaluate(model, pairs, threshold=0.8)
    steps = [count for result in model.predict([each for each, _ in pairs], threshold=0.8) for count in result.steps]
    assert report["mean_segment_steps"] == np.mean(steps) < 3
    assert haltwise.evaluate(model, data) == haltwise.evaluate(model, data)


def test_fixed_steps_do_no_gate_work_and_may_pass_the_trained_depth(trained, monkeypatch):
    model = trained("text").model
    monkeypatch.delattr(model._loaded.network, "gate")
    assert model.predict(["the spy"], steps=2)[0].steps == [2, 2]
    with pytest.warns(Notice, match="trained for at most 3"):
        assert model.predict(["the spy"], steps=40)[0].steps == [40, 40]


def test_mixed_precision_gives_nearly_the_same_scores(trained):
    inputs = next(flat("audio"))
    low = haltwise.load(trained("audio").folder, precision="bf16-mixed").predict(inputs)
    scores = [each.score for each in trained("audio").model.predict(inputs)]
    assert scores != [each.score for each in low] == pytest.approx(scores, abs=0.03)


@pytest.mark.parametrize(
    ("modality", "inputs", "options", "message"),
    [
        ("text", "one string", {}, "list of inputs"),
        ("text", ["fine", ""], {}, "input 1: the text is empty"),
        ("text", [3], {}, "reads strings"),
        ("text", ["a"], {"steps": 0}, "steps is 0"),
        ("text", ["a"], {"threshold": float("nan")}, "between 0 and 1"),
        ("text", ["a"], {"threshold": 0.5, "steps": 1}, "not both"),
        ("text", ["a"], {"batch_size": 0}, "batch size is 0"),
        ("audio", [np.zeros(800)], {}, "sample rate"),
        ("image", ["absent.png"], {}, "absent.png: no such"),
    ],
)
def test_mistakes_are_named(trained, modality, inputs, options, message):
    with pytest.raises(HaltwiseError, match=message):
        trained(modality).model.predict(inputs, **options)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("model.safetensors", "cut", "model.safetensors is missing, damaged"),
        ("model.json", "{", "model.json is missing or damaged"),
        ("model.json", "[]", "model.json is damaged"),
        ("model.json", '{"format": 99}', "format 99.*Upgrade"),
        ("splits.json", "{}", "splits.json is damaged"),
    ],
)
def test_a_damaged_folder_is_named(trained, tmp_path, name, content, message):
    folder = shutil.copytree(trained("text").folder, tmp_path / "model")
    (folder / name).write_text(content)
    with pytest.raises(HaltwiseError, match=message):
        haltwise.evaluate(folder, trained("text").data)


def test_the_folder_spells_out_every_default(trained):
    description = json.loads((trained("audio").folder / "model.json").read_text())
    assert description["config"]["encoder"] == {"name": "audio_conv", "bands": 40, "strides": [2, 2], "width": None}
    assert description["stop_rule"].items() >= {"name": "gate", "threshold": trained("audio").model.threshold}.items()


def test_predicting_imports_neither_lightning_nor_mlflow(trained):
    calls = [(trained("text").folder, "spy"), (trained("image").folder, trained("image").data / "red/0.png")]
    calls.append((trained("audio").folder, trained("audio").data.parent / "low0.wav"))
    lines = [f"haltwise.load({str(folder)!r}).predict([{str(source)!r}])" for folder, source in calls]
    program = "; ".join(["import sys, haltwise", *lines, "print({'lightning', 'mlflow'} & sys.modules.keys())"])
    assert subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stdout == "set()\n"
