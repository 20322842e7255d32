"""The runtime on its own, against haltwise."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from importlib.metadata import EntryPoint

import numpy as np
import pandas as pd
import pytest
import torch

import haltwise
import haltwise_runtime
import toys
from environments import bare_python
from haltwise import cli
from haltwise_runtime import HaltwiseError
from haltwise_runtime.cli import main

RELEASED = toys.ROOT / "tests/released"
EXPORT, FILES = RELEASED / "format-1/export", RELEASED / "format-1/inputs"
TEXTS = ["the spy", "very salt", "a kitten of some", "猫", "of the very " * 300 + "metal"]
CASES = {
    "format-1/classification": TEXTS,
    "format-2/accelerated-tagger": [*toys.sentences(4), " ".join(toys.sentences(40))],
    "format-1/transcription": [str(FILES / "0.wav")],
    "format-1/detection": [str(FILES / name) for name in ("0.png", "1.png")],
    "format-2/accelerated-vit": [str(FILES / name) for name in ("0.png", "1.png", "halves.png")],
}
PREDICTING = """
import importlib.util, json, sys, warnings
import haltwise_runtime
warnings.simplefilter("ignore")
found = [list(map(vars, haltwise_runtime.load(folder).predict(inputs))) for folder, inputs in json.load(sys.stdin)]
print(json.dumps([found, "torch" in sys.modules, importlib.util.find_spec("torch") is not None]))
"""


def answers(model, inputs, **options):
    return [vars(each) for each in model.predict(inputs, **options)]


@pytest.mark.parametrize("is_bare", [True, False])
def test_without_torch_it_answers_exactly_as_haltwise_does(is_bare, exported, tmp_path):
    """Once where there is no torch, and once where it could be imported."""
    cases = [(str(exported(name)[0]), inputs) for name, inputs in CASES.items()] + [(str(EXPORT), TEXTS)]
    python = bare_python(tmp_path / "venv") if is_bare else sys.executable
    done = subprocess.run([python, "-I", "-c", PREDICTING], input=json.dumps(cases), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    found, is_imported, is_installed = json.loads(done.stdout)
    assert (is_imported, is_installed) == (False, not is_bare)
    assert found == [answers(haltwise.load(folder), inputs) for folder, inputs in cases]


@pytest.mark.parametrize("name", sorted(str(e.parent.relative_to(RELEASED)) for e in RELEASED.glob("*/*/step.onnx")))
@pytest.mark.parametrize("options", [{}, {"steps": 2}, {"threshold": 1}, {"batch_size": 1}])
def test_every_stored_export_opens_in_it(name, options, monkeypatch):
    folder = RELEASED / name
    monkeypatch.chdir(folder.parent / "inputs")
    inputs = [each["input"] for each in json.loads((folder / "expected.json").read_text())["predictions"]]
    ours, theirs = haltwise_runtime.load(folder), haltwise.load(folder)
    assert (ours.threshold, ours.max_steps) == (theirs.threshold, theirs.max_steps)
    assert answers(ours, inputs, **options) == answers(theirs, inputs, **options)


def test_decoding_settings_can_be_changed(exported):
    folder, inputs = exported("format-1/detection")[0], CASES["format-1/detection"]
    found = answers(haltwise_runtime.load(folder, overrides={"task.max_boxes": 1}), inputs)
    assert found == answers(haltwise.load(folder, overrides={"task.max_boxes": 1}), inputs)
    assert len(found[0]["boxes"]) == 1 < len(haltwise_runtime.load(folder).predict(inputs)[0].boxes)


@pytest.mark.parametrize("flags", [[], ["--json"], ["--steps", "1", "--set", "modality.max_tokens=2"]])
def test_its_command_prints_what_haltwise_prints(flags, capsys):
    printed = []
    for command in (main, cli.main):
        assert command(["predict", str(EXPORT), "the spy", *flags, "a\tkitten of some"]) == 0
        printed.append(capsys.readouterr().out)
    assert (printed[0], printed[0].count("\n")) == (printed[1], 2)


def test_a_file_of_lines_gets_a_line_for_each(tmp_path, capsys):
    (lines := tmp_path / "inputs.txt").write_text("the spy\r\n\r\n猫 \r\n\r\n", encoding="utf-16")
    assert main(["predict", str(EXPORT), "--from", str(lines), "--json"]) == 1
    out, errors = capsys.readouterr()
    first, empty, last = map(json.loads, out.splitlines())
    assert [first, last] == answers(haltwise_runtime.load(EXPORT), ["the spy", "猫"])
    assert (empty["error"], "1 of 3 inputs have no answer" in errors) == (f"{lines}:2: this line is empty.", True)
    assert main(["predict", str(EXPORT), "--from", str(FILES / "texts.csv")]) == 1
    assert "Tables need haltwise" in capsys.readouterr().err


def test_a_pipe_is_read_and_a_file_without_inputs_is_refused(tmp_path, capsys):
    reading, writing = os.pipe()
    os.write(writing, b"the spy\nsalt\n")
    os.close(writing)
    assert cli.main(["predict", str(EXPORT), "--from", f"/dev/fd/{reading}"]) == 1
    assert "is a pipe" in capsys.readouterr().err
    assert main(["predict", str(EXPORT), "--from", f"/dev/fd/{reading}"]) == 0
    os.close(reading)
    assert [line.partition("\t")[0] for line in capsys.readouterr().out.splitlines()] == ["the spy", "salt"]
    (tmp_path / "empty.txt").write_text("\n")
    assert main(["predict", str(EXPORT), "--from", str(tmp_path / "empty.txt")]) == 1
    assert "holds no inputs" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("work", "cause"),
    [
        (lambda: haltwise_runtime.load(RELEASED / "format-1/classification"), "haltwise export"),
        (lambda: haltwise_runtime.load(RELEASED / "format-1/joint"), "haltwise export"),
        (lambda: haltwise_runtime.load("nowhere"), "no such folder"),
        (lambda: haltwise_runtime.load(EXPORT, threads=0), "threads is 0"),
        (lambda: haltwise_runtime.load(EXPORT, preprocessor=SeriesReading(None)), "the class itself"),
        (lambda: haltwise_runtime.load(EXPORT, overrides={"core.dim": 3}), "cannot be set after training"),
        (lambda: haltwise_runtime.load(EXPORT).predict("the spy"), "list of inputs"),
        (lambda: haltwise_runtime.load(EXPORT).predict(pd.DataFrame({"text": TEXTS})), "reads no tables"),
        (lambda: haltwise_runtime.load(EXPORT).predict(["spy", 3]), "input 1: a text model reads strings"),
    ],
)
def test_a_mistake_is_named(work, cause):
    with pytest.raises(HaltwiseError, match=cause):
        work()


@pytest.mark.parametrize("name", ["step.onnx", "gate.onnx", "model.safetensors", "model.json"])
def test_a_damaged_file_is_named(name, tmp_path):
    file = shutil.copytree(EXPORT, tmp_path / "export") / name
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(HaltwiseError, match=f"{name} is missing.* damaged"):
        haltwise_runtime.load(file.parent)


@pytest.mark.parametrize("library", [haltwise, haltwise_runtime])
def test_a_model_pickles_as_its_folder_and_each_process_opens_that_once(library, tmp_path):
    folder = shutil.copytree(EXPORT, tmp_path / "export")
    content = pickle.dumps(model := library.load(folder, overrides={"modality.max_tokens": 2}))
    assert len(content) < 1000
    assert pickle.loads(content) is pickle.loads(pickle.dumps(model))
    assert answers(pickle.loads(content), TEXTS) == answers(model, TEXTS) != answers(library.load(folder), TEXTS)
    haltwise.calibrate(folder, FILES / "texts.csv", steps=1)
    for stale in (content, pickle.dumps(model)):
        with pytest.raises(HaltwiseError, match="has changed since"):
            pickle.loads(stale)
    assert pickle.loads(pickle.dumps(library.load(folder))).threshold is None


def test_a_model_that_was_calibrated_in_memory_pickles_as_it_now_is(tmp_path):
    model = haltwise.load(shutil.copytree(EXPORT, tmp_path / "export"))
    haltwise.calibrate(model, FILES / "texts.csv", steps=1)
    assert pickle.loads(pickle.dumps(model)).threshold is None


def test_one_stream_of_a_joint_model_pickles_as_that_stream():
    model = haltwise.load(RELEASED / "format-1/joint", device="cpu").stream("words")
    assert answers(pickle.loads(pickle.dumps(model)), TEXTS) == answers(model, TEXTS)


class SeriesReading(haltwise_runtime.Preprocessor):
    suffixes = ("npy",)

    class Options(haltwise_runtime.Options):
        size: int = 4

    def restore(self, state):
        self.mean = state["mean"]

    def read(self, source):
        values = np.asarray(source, np.float32) - np.float32(self.mean)
        return haltwise_runtime.Sample(values, haltwise_runtime.windows(len(values), self.options.size, "sample"))


class Series(haltwise.NumpyModality):
    Preprocessor, default_encoder = SeriesReading, "series_linear"

    def fit(self, sources):
        return {"mean": 0.25}

    def toy_sources(self):
        return [np.random.default_rng(length).normal(size=(length, 2)) for length in range(5, 13)]


class SeriesLinear(haltwise.Encoder):
    def __init__(self, options, dim):
        super().__init__()
        self.project = torch.nn.Linear(2, dim)

    def forward(self, batch):
        return batch.tokens(self.project(batch.values))


@pytest.mark.slow
def test_a_plugin_runs_in_it_through_its_preprocessor(tmp_path, monkeypatch, one_table_of_operators):
    haltwise.register(Series, SeriesLinear)
    inputs = [np.random.default_rng(n).normal(n % 2, size=(6 + n % 7, 2)) for n in range(40)]
    settings = {"modality": "series", "modality.size": 3, "trainer.max_epochs": 1}
    model = toys.train([(each, n % 2) for n, each in enumerate(inputs)], tmp_path / "model", settings)
    folder = tmp_path / "export"
    with pytest.warns(haltwise.Notice, match="runs only under haltwise: no NumPy preprocessor is installed"):
        assert not haltwise.export(model, folder)["runtime"]
    wanted = answers(haltwise.load(folder), inputs)
    assert (Series.suffixes, len(wanted[0]["steps"])) == ((".npy",), 2)
    with pytest.raises(HaltwiseError, match=r"runs only under haltwise: no .* for its modality 'series'"):
        haltwise_runtime.load(folder)
    assert answers(haltwise_runtime.load(folder, preprocessor=SeriesReading), inputs) == wanted
    point = EntryPoint("series", f"{__name__}:SeriesReading", "haltwise_runtime")
    monkeypatch.setattr("importlib.metadata.entry_points", lambda group, name: [point] * (name == point.name))
    assert answers(haltwise_runtime.load(folder), inputs) == wanted
