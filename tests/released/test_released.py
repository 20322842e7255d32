"""What earlier releases stored still opens, and gives the same answers."""

import json
import shutil
from pathlib import Path

import pytest

import haltwise
import originals
from approximate import approximately
from haltwise.cli import main

HERE = Path(__file__).parent
MODELS = sorted(each.parent for each in HERE.glob("format-*/*/expected.json"))
# These began as random originals, whose scores differ little from one depth or input to another.
CLOSE = dict.fromkeys(("bert", "bert-words", "bert-tagger", "vit", "export-stack"), (1e-4, 0))
CLOSE |= dict.fromkeys(("accelerated-tagger", "accelerated-vit", "export-drifting", "export-merging"), (1e-4, 0))
CLOSE["export-int8"] = (0.01, 0)  # Another processor may round an activation the other way.


@pytest.mark.parametrize("folder", MODELS, ids=lambda each: f"{each.parent.name}-{each.name}")
def test_a_stored_model_predicts_what_it_did(folder, monkeypatch):
    expected = json.loads((folder / "expected.json").read_text())
    monkeypatch.chdir(folder.parent / "inputs")
    model = haltwise.load(folder, stream=expected["stream"], device="cpu")
    inputs = [tuple(given) if isinstance(given := each["input"], list) else given for each in expected["predictions"]]
    for result, wanted in zip(model.predict(inputs), expected["predictions"], strict=True):
        assert {key: getattr(result, key) for key in wanted} == approximately(wanted, *CLOSE.get(folder.name, ()))


def test_every_built_in_task_has_a_model_of_the_current_format(converted, capsys):
    current = json.loads((converted("bert")[1] / "model.json").read_text())["format"]
    stored = [json.loads(each.read_text()) for each in HERE.glob(f"format-{current}/*/model.json")]
    assert main(["plugins", "list", "--kind", "task", "--json"]) == 0
    tasks = {
        each["name"] for each in json.loads(capsys.readouterr().out)["components"] if each["package"] == "haltwise"
    }
    assert {"classification"} < tasks <= {each["config"]["task"]["name"] for each in stored if "config" in each}


@pytest.mark.slow
@pytest.mark.parametrize("folder", [each for each in MODELS if each.name == "classification"])
def test_a_stored_run_resumes_and_its_splits_and_trace_open(folder, tmp_path):
    out, data = shutil.copytree(folder, tmp_path / "model"), folder.parent / "inputs/texts.csv"
    stored = json.loads((out / "model.json").read_text())["validation"]["chosen"]["metrics"]
    assert haltwise.evaluate(out, data, split="validation")["metrics"] == approximately(stored)
    assert haltwise.compare(out, tmp_path / "report.html", track=False)["sources"][0]["modality"] == "text"
    overrides = json.loads((out / "expected.json").read_text())["overrides"] | {"trainer.max_epochs": 7}
    model = haltwise.train("classify", data, out, overrides=overrides, resume=True)
    assert haltwise.evaluate(model, data, split="validation")["metrics"]["loss"] < 1.5 * stored["loss"]


@pytest.mark.slow
@pytest.mark.parametrize("folder", [each for each in MODELS if each.name == "bert-words"])
def test_a_stored_fine_tuning_resumes_to_the_same_answers(folder, tmp_path):
    out, data = shutil.copytree(folder, tmp_path / "model"), folder.parent / "inputs/texts.csv"
    original = originals.write("bert", tmp_path / "original", shape=originals.NARROW)
    expected = json.loads((out / "expected.json").read_text())["resumed"]
    haltwise.train("classify", data, out, overrides=expected["overrides"], init=original, resume=True, device="cpu")
    results = haltwise.load(out, device="cpu").predict(each["input"] for each in expected["predictions"])
    for result, wanted in zip(results, expected["predictions"], strict=True):
        assert {key: getattr(result, key) for key in wanted} == approximately(wanted, *CLOSE.get(folder.name, ()))
