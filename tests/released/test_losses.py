"""Seeded training takes the course that it took when it was released.

`python tests/released/test_losses.py` adds the curves that losses.json lacks. To change one, delete it first.
"""

import json
import os
import random
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from PIL import Image

sys.path.insert(0, str(Path(__file__).parents[1]))
import haltwise
import originals
import toys

STORED = Path(__file__).with_name("losses.json")
FIGURES = ("train/loss", "train/task_loss", "train/termination_loss", "train/mean_steps")
FIGURES += ("validation/loss", "validation/mean_steps")
TOLERANCE = 2e-4  # Other vector instructions, or more threads, move a figure by up to 1e-5.
CAP = 3
SHORT = {"trainer.max_steps": 14, "trainer.max_time": None, "trainer.log_every_n_steps": 1, "data.batch_size": 8}
SHORT |= {"core.max_steps": CAP, "trace.examples": 0, "trace.curves": False, "optimizer.lr": 0.003}
SHORT |= {"trainer.check_val_every_n_epoch": 1, "halting.threshold": 0.8}
SMALL = {"core.dim": 16, "core.heads": 2}
# With these, the gate halts some inputs within a few updates.
EAGER = {"halting.options.lowest_threshold": 0.3, "halting.options.full_share": 0.3, "halting.weight": 0.5}
BY_SEGMENT = {"halting.gates": "segment"}
STAGGERED = {"stop_rule": "staggered"}


class Staggered(haltwise.StopRule):
    """Halts neighbours at different steps, which so short a training seldom teaches a gate."""

    def score(self, network, running):
        return 0.9999 * ((running.segments + running.sizes) % CAP < running.step)


def texts():
    return toys.texts(15)


def several():
    return [(text, f"{label};any") for text, label in texts()]


def tagged():
    return [(text, " ".join("B-X" if word.isascii() else "O" for word in text.split())) for text, _ in texts()]


def poem():
    Path("poem.txt").write_text("".join(f"{text}.\n" for text, _ in toys.texts(100)), encoding="utf-8")
    return "poem.txt"


def questions():
    return toys.write_questions(Path("questions"), 40)


def pictures():
    return toys.write_pictures(Path("pictures"), 20)


def tunes():
    generator, pitches_hz, rows = random.Random(0), {"do": 300, "mi": 700, "so": 1500}, [("path", "text")]
    for index in range(40):
        words = generator.choices(list(pitches_hz), k=generator.randint(1, 3))
        tones = np.concatenate([toys.tone(pitches_hz[each], generator.uniform(0.2, 0.3)) for each in words])
        soundfile.write(f"{index}.wav", tones + np.random.default_rng(index).normal(0, 0.01, len(tones)), 8000)
        rows.append((f"{index}.wav", " ".join(words)))
    return toys.write_csv(Path("tunes.csv"), rows)


def scenes():
    generator, images, boxes = np.random.default_rng(0), [], []
    for index in range(40):
        scene = Image.fromarray(generator.integers(0, 80, (48, 48, 3), dtype=np.uint8))
        kind, side, x, y = (int(generator.integers(*each)) for each in ((0, 2), (10, 20), (0, 28), (0, 28)))
        scene.paste(toys.picture(["red", "green"][kind], generator, side), (x, y))
        scene.save(f"{index}.png")
        images.append({"id": index, "file_name": f"{index}.png", "width": 48, "height": 48})
        boxes.append({"id": index, "image_id": index, "category_id": kind, "bbox": [x, y, side, side]})
    kinds = [{"id": 0, "name": "red"}, {"id": 1, "name": "green"}]
    Path("boxes.json").write_text(json.dumps({"images": images, "annotations": boxes, "categories": kinds}))
    return "boxes.json"


def by(objective):
    return {"halting.objective": objective}


CASES = {
    "classification": ("classify", texts, SMALL | EAGER | BY_SEGMENT),
    "classification-fixed": ("classify", pictures, SMALL | by("fixed") | {"halting.threshold": None}),
    "classification-reinforce": ("classify", texts, SMALL | by("reinforce")),
    "multilabel-act": ("multilabel", several, SMALL | by("act") | BY_SEGMENT | {"halting.weight": 0.1}),
    "transcription-act": ("demo-speech", tunes, SMALL | by("act") | {"halting.weight": 0.3, "core.max_steps": 6}),
    "tagging-ponder": ("tag", tagged, SMALL | by("ponder") | {"halting.weight": 1}),
    "staggered-ponder": ("tag", tagged, SMALL | by("ponder") | STAGGERED),
    "transcription": ("demo-speech", tunes, SMALL | EAGER),
    "detection": ("demo-objects", scenes, SMALL | EAGER | {"modality.size": 48, "task.max_boxes": 2}),
    "generation": ("generate", texts, SMALL | EAGER),
    "language_model": ("generate", poem, SMALL | EAGER),
    "fused": ("classify", questions, SMALL | EAGER | {"parts": "picture,question"}),
    "dropout": ("tag", tagged, SMALL | STAGGERED | {"core.dropout": 0.2}),
    "stack": ("tag", tagged, SMALL | STAGGERED | {"core.schedule": "ABB", "core.exits": "auto"}),
    "fillers": ("classify", texts, SMALL | STAGGERED | {"core.fillers": 2, "core.injection": True}),
    "bert": ("classify", texts, EAGER | {"optimizer.pretrained_lr": 0.002}),
}


def curves(name):
    """Trains in the working folder, and reads each update's figures back from MLflow."""
    from mlflow import MlflowClient

    preset, data, overrides = CASES[name]
    original = originals.write("bert", Path("original")) if name == "bert" else None
    overrides = SHORT | overrides | {"tracking.experiment": "losses"}
    haltwise.train(preset, data(), name, overrides=overrides, init=original, plugins=[Staggered], device="cpu")
    client = MlflowClient(f"sqlite:///{os.environ['HALTWISE_HOME']}/mlflow.db")
    experiment = client.get_experiment_by_name("losses").experiment_id
    (run,) = client.search_runs([experiment], f"attributes.run_name = '{name}'", max_results=1)
    histories = {key: client.get_metric_history(run.info.run_id, key) for key in FIGURES}
    return {
        key: [each.value for each in sorted(history, key=lambda each: each.step)] for key, history in histories.items()
    }


@pytest.mark.slow
@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="without MKL, torch draws other dropout masks")
@pytest.mark.parametrize("name", CASES)
def test_seeded_training_repeats_its_released_curves(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    released, found = json.loads(STORED.read_text())[name], curves(name)
    for key, curve in released.items():
        assert found[key] == pytest.approx(curve, rel=TOLERANCE, abs=TOLERANCE / 10), key


def test_every_curve_but_the_fixed_one_really_halts():
    for name, each in json.loads(STORED.read_text()).items():
        cap = (SHORT | CASES[name][2])["core.max_steps"]
        assert name.endswith("fixed") or any(1 < depth < cap for depth in each["train/mean_steps"]), name


if __name__ == "__main__":
    stored = json.loads(STORED.read_text()) if STORED.exists() else {}
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ.update(HALTWISE_HOME=scratch, MLFLOW_DISABLE_TELEMETRY="true")
        for name in (each for each in CASES if each not in stored):
            os.chdir(tempfile.mkdtemp(dir=scratch))
            stored[name] = {key: [round(each, 6) for each in curve] for key, curve in curves(name).items()}
    lines = (
        f' "{name}": {{\n' + ",\n".join(f'  "{key}": {curve}' for key, curve in stored[name].items()) + "\n }"
        for name in CASES
    )
    STORED.write_text("{\n" + ",\n".join(lines) + "\n}\n")
