import json
import shutil

import pytest

import haltwise
import toys
from haltwise import Excerpt, HaltwiseError
from haltwise.cli import main
from haltwise.data.fingerprints import fingerprint
from haltwise.demo import files
from haltwise.evaluation.timing import Times


@pytest.fixture
def copied(trained, tmp_path, hasty):
    return lambda name: (shutil.copytree(trained(name).folder, tmp_path / name), trained(name).data)


def unlabelled(tmp_path, count):
    return toys.write_csv(tmp_path / "new.csv", [["text"], *([text] for text, _ in toys.texts(count, seed=7))])


def test_a_depth_is_met_saved_and_used(copied, capsys):
    folder, data = copied("speech")
    command = ["calibrate", str(folder), "--data", str(data), "--mean-steps", "2.5", "--set", "task.word_bonus=7"]
    assert main([*command, "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["examples"], report["guaranteed"], report["mean_steps"]) == (40, False, pytest.approx(2.5, rel=0.02))
    evaluated = haltwise.evaluate(folder, data)
    assert (evaluated["threshold"], evaluated["mean_steps"]) == (report["threshold"], pytest.approx(2.5, rel=0.1))
    assert json.loads((folder / "model.json").read_text())["config"]["task"]["word_bonus"] == 1


def test_a_drop_holds_on_validation_and_changes_a_loaded_model_too(copied):
    folder, data = copied("objects")
    model = haltwise.load(folder)
    strict, loose = (haltwise.calibrate(model, data, max_drop=each) for each in (0, 0.5))
    assert strict["drop"] <= 0
    assert loose["mean_steps"] <= min(strict["mean_steps"], 1.05)
    assert model.threshold == haltwise.load(folder).threshold == loose["threshold"]
    assert haltwise.evaluate(folder, data, split="validation")["metrics"] == pytest.approx(loose["metrics"], abs=1e-4)


def test_a_latency_is_met_or_refused(copied, monkeypatch):
    folder, data = copied("text")
    assert haltwise.calibrate(folder, data, latency_ms=1e6).items() >= {"threshold": 1, "batch_size": 1}.items()
    with pytest.raises(HaltwiseError, match=r"cannot be met on .* with --steps 1"):
        haltwise.calibrate(folder, data, latency_ms=1e-6)

    def timed(runs, *_):  # 10 ms, and 10 more over the range of thresholds.
        return {name: Times([[0.01 + 0.01 * depth.threshold]]) for name, (_, depth) in runs.items()}, 0

    monkeypatch.setattr("haltwise.evaluation.calibration.time_runs", timed)
    assert 0.67 < haltwise.calibrate(folder, data, latency_ms=17)["threshold"] <= 0.7


def test_a_guarantee_from_unlabelled_text_holds_on_it(copied, tmp_path):
    (folder, _), new = copied("text"), unlabelled(tmp_path, 30)
    with pytest.warns(haltwise.Notice, match="without labels"):
        report = haltwise.calibrate(folder, new, max_drop=0.1, confidence=0.9)
    model, texts = haltwise.load(folder), new.read_text().splitlines()[1:]
    differing = [a.label != b.label for a, b in zip(model.predict(texts), model.predict(texts, steps=3), strict=True)]
    assert (report["guaranteed"], report["examples"], report["risk"]) == (True, 90, sum(differing) / 90)
    assert report["risk"] < 0.1
    assert report["mean_steps"] < 3
    assert "neither accuracy itself" in report["guarantee"]


@pytest.mark.filterwarnings("ignore::haltwise.Notice")
@pytest.mark.parametrize(
    ("name", "kind", "meaning"), [("speech", "*.wav", "word edits"), ("objects", "*.png", "boxes")]
)
def test_a_guarantee_from_a_folder_of_bare_files(copied, tmp_path, name, kind, meaning):
    folder, data = copied(name)
    {"speech": files.write_speech, "objects": files.write_scenes}[name](
        tmp_path / "more", len(list(data.rglob(kind))) + 25
    )
    (bare := tmp_path / "bare").mkdir()
    for file in sorted((tmp_path / "more").rglob(kind), key=lambda each: int(each.stem))[-25:]:
        shutil.copy(file, bare)
    report = haltwise.calibrate(folder, bare, max_drop=0.3, confidence=0.9)
    assert (report["examples"], report["risk"] < 0.3, report["threshold"] < 1) == (25, True, True)
    assert meaning in report["guarantee"]


@pytest.mark.filterwarnings("ignore::haltwise.Notice")
def test_refusals_leave_the_folder_alone(copied, tmp_path):
    (folder, data), new = copied("text"), unlabelled(tmp_path, 30)
    (repeated := tmp_path / "repeated.csv").write_text("text\n" + new.read_text().partition("\n")[2] * 5)
    before = (folder / "model.json").read_bytes()
    for source, options, message in [
        (data, {"max_drop": 0.3, "confidence": 0.9}, "neither trained nor tuned"),
        (data, {"max_drop": 0.3, "confidence": 0.9, "split": "train"}, "neither trained nor tuned"),
        (new, {"max_drop": 0.01, "confidence": 0.95}, "at least 299 unseen examples, and there are 90.*0.033"),
        (repeated, {"max_drop": 0.01, "confidence": 0.95}, "there are 90"),
        (new, {"max_drop": 0.01}, "add --confidence"),
        (data, {}, "give one of"),
        (data, {"max_drop": 0.01, "mean_steps": 2}, "give one of"),
        (data, {"mean_steps": 2, "confidence": 0.9}, "goes with"),
        (data, {"latency_ms": 9, "batch_size": 256}, "cannot fill a batch"),
        (data, {"steps": 0}, "at least 1"),
        (data, {"mean_steps": 9}, "takes 1 to 3"),
        (data, {"max_drop": 1}, "0.01 for a point"),
        (data, {"max_drop": 0.1, "confidence": 95}, "0.95"),
        (data, {"latency_ms": float("nan")}, "above 0"),
        (data, {"mean_steps": 2, "stop_rule": "patient"}, "patience"),
    ]:
        with pytest.raises(HaltwiseError, match=message):
            haltwise.calibrate(folder, source, **options)
    assert (folder / "model.json").read_bytes() == before


def test_a_fixed_depth_is_saved_until_the_next_calibration(copied):
    folder, data = copied("text")
    assert main(["calibrate", str(folder), "--data", str(data), "--steps", "2"]) == 0
    model = haltwise.load(folder)
    assert (model.threshold, model.predict(["a spy"])[0].steps) == (None, [2, 2])
    assert model.predict(["a spy"], threshold=0)[0].steps == [1, 1]
    haltwise.calibrate(folder, data, mean_steps=3)
    assert haltwise.evaluate(folder, data)["mean_steps"] == 3


def test_rows_that_were_added_since_training_are_used(copied):
    folder, _ = copied("text")
    grown = [*toys.texts(), *toys.texts(20, seed=8)]
    with pytest.warns(haltwise.Notice, match="of these 210 inputs, the 75 that are new or in validation"):
        assert haltwise.calibrate(folder, grown, mean_steps=2)["examples"] == 75
    assert haltwise.calibrate(folder, grown, max_drop=0.2, confidence=0.9)["examples"] == 60


def test_a_clip_is_known_with_or_without_its_duration(tmp_path):
    (file := tmp_path / "a.wav").write_bytes(b"sound")
    whole, timed, first = (
        fingerprint(each) for each in (file, Excerpt(file, {"duration": "2"}), Excerpt(file, {}, "0.0"))
    )
    assert whole == timed == first != fingerprint(Excerpt(file, {}, "1,5")) == fingerprint(Excerpt(file, {}, "1.50"))


def test_what_an_earlier_model_saw_counts_as_seen(trained, tmp_path):
    toys.train(toys.texts(10, seed=3), tmp_path, {"trainer.max_epochs": 1}, init=trained("text").folder)
    with pytest.raises(HaltwiseError, match="neither trained nor tuned"):
        haltwise.calibrate(tmp_path, trained("text").data, max_drop=0.3, confidence=0.9)


@pytest.mark.slow
def test_a_fixed_model_takes_the_rules_that_need_no_training(tmp_path):
    toys.train(toys.texts(), tmp_path, {"halting.objective": "fixed"})
    for rule in ("confidence", "patience", "change"):
        with pytest.raises(HaltwiseError, match="--stop-rule confidence"):
            haltwise.calibrate(tmp_path, toys.texts(), max_drop=0.1, stop_rule="gate")
        report = haltwise.calibrate(tmp_path, toys.texts(), max_drop=0.1, stop_rule=rule)
        assert haltwise.evaluate(tmp_path, toys.texts(), split="validation")["mean_steps"] == report["mean_steps"] < 3
