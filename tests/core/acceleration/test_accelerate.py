import json
import shutil
import statistics
import warnings

import numpy as np
import pytest
import torch
from PIL import Image

import haltwise
import originals
import toys
from haltwise.acceleration.inputs import Inputs
from haltwise.cli import main
from haltwise.evaluation.fastest import _quickest
from haltwise.evaluation.ladders import stop_rules
from haltwise.evaluation.promise import Promise
from haltwise.evaluation.search import Trial
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.assembly import with_stop_rule
from haltwise.inference.datasets import split_store
from haltwise_runtime.options import Component
from toys import sentences

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::haltwise.Notice")]


@pytest.fixture(scope="module", autouse=True)
def timed_by_flops():
    """A toy's time is all overhead, so FLOPs stand for it, with a handicap on whole inputs. Fitting is cut short."""
    from haltwise.evaluation import fastest

    def seconds(search, trials, source, *given):
        costs = {each.policy: each.cost * (1.3 if each.kind == "whole inputs" else 1) for each in trials}
        return timed(search, trials, source, *given) | costs | {"source": 1.0}

    with pytest.MonkeyPatch.context() as patch:
        timed = fastest._seconds
        patch.setattr(fastest, "_seconds", seconds)
        patch.setattr(fastest, "_REPEATS", 1)
        patch.setattr("haltwise.acceleration.fitting._GATE_UPDATES", 20)
        patch.setattr("haltwise.acceleration.fitting._FEWEST_UPDATES", 60)
        patch.setattr("haltwise.evaluation.scoring._RESAMPLES", 20)
        patch.setattr("haltwise.benchmark.bench._MOST_REPEATS", 1)
        yield


@pytest.fixture(scope="module")
def tagger(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tagger")
    (folder / "lines.txt").write_text("\n".join(sentences(300)))
    source = originals.write_decisive("tagger", folder / "source", sentences(10))
    return folder, haltwise.accelerate(source, folder / "lines.txt", folder / "fast", agreement=0.85)


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    folder = tmp_path_factory.mktemp("vit")
    pictures = toys.write_gradients(folder / "photos", 130)
    source = originals.write_decisive("vit", folder / "source", pictures[:20])
    return folder, haltwise.accelerate(source, folder / "photos", folder / "fast", agreement=0.9)


def test_a_tagger_halts_by_words_and_keeps_its_promise_on_new_sentences(tagger):
    folder, report = tagger
    rows = {row["name"]: row for row in report["rows"]}
    assert (report["kind"], report["goal"], report["max_steps"]) == ("segments", {"agreement": 0.85}, 6)
    assert report["flops_share"] == rows["segments"]["flops_share"] < rows["fixed"]["flops_share"]
    model, new = haltwise.load(folder / "fast"), sentences(200, seed=1)
    ours, full = model.predict(new), model.predict(new, threshold=1.0)
    assert model._loaded.task.agreement([*map(vars, ours)], [*map(vars, full)]) > 0.8
    assert np.mean([step for each in ours for step in each.steps]) == pytest.approx(report["mean_steps"], rel=0.2)
    assert any(len(set(each.steps)) > 1 for each in model.predict(new, threshold=0.5))


def test_a_threshold_of_one_gives_the_sources_own_answers(vit):
    folder, _ = vit
    paths, run = sorted((folder / "photos").iterdir())[:8], originals.runner(str(folder / "source"))
    with torch.no_grad():
        wanted = [float(run(Image.open(path))[1].softmax(dim=1).max()) for path in paths]
    model = haltwise.load(folder / "fast")
    assert [each.score for each in model.predict(paths, threshold=1.0)] == pytest.approx(wanted, abs=1e-4)
    assert {step for each in model.predict(paths, steps=2) for step in each.steps} == {2}


def test_pictures_are_tried_with_merging_and_static_settings_and_bench_shows_them(vit):
    folder, report = vit
    assert {"source", "full", "fixed", "static", "segments"} <= {row["name"] for row in report["rows"]}
    assert report["agreement"] >= 0.9
    benched = haltwise.bench(folder / "fast", folder / "photos", split="validation")
    rows = {row["name"]: row for row in benched["rows"]}
    for row in report["rows"]:
        if row["name"] in ("fixed", "static"):
            assert rows[row["name"]]["flops"] / rows["full"]["flops"] == pytest.approx(row["flops_share"], rel=0.01)
            assert rows[row["name"]]["metrics"]["accuracy"] == pytest.approx(row["agreement"])


def test_its_folder_traces_compares_explains_and_calibrates(tagger, tmp_path):
    model, new = shutil.copytree(tagger[0] / "fast", tmp_path / "fast"), sentences(30, seed=2)
    answers = haltwise.load(model).predict(new, threshold=1.0)
    rows = [(text, " ".join(each.labels)) for text, each in zip(new, answers, strict=True)]
    data = toys.write_csv(tmp_path / "new.csv", [("text", "tags"), *rows])
    frame = haltwise.trace(model, data, tmp_path / "trace.csv")
    assert frame["steps"].tolist() == [step for each in haltwise.load(model).predict(new) for step in each.steps]
    (tmp_path / "new.txt").write_text("\n".join(new))
    assert haltwise.trace(model, tmp_path / "new.txt", details=False)["steps"].tolist() == frame["steps"].tolist()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*calibrated after")
        traced, stored = haltwise.compare([tmp_path / "trace.csv", model], tmp_path / "a.html", track=False)["sources"]
    assert traced["max_steps"] == stored["max_steps"] == 6
    assert traced["mean_steps"] == pytest.approx(stored["mean_steps"], rel=0.2)
    assert main(["predict", str(model), new[0], "--explain", str(tmp_path / "why.html")]) == 0
    assert new[0].split()[0] in (tmp_path / "why.html").read_text()
    assert haltwise.calibrate(model, data, mean_steps=4)["mean_steps"] == pytest.approx(4, abs=0.3)
    with pytest.warns(haltwise.Notice, match="calibrated after"):
        haltwise.compare(model, tmp_path / "b.html", track=False)


def test_with_labels_it_keeps_the_metric_and_never_opens_the_test_split(tagger, tmp_path, capsys):
    texts = sentences(140, seed=3)
    answers = haltwise.load(tagger[0] / "fast").predict(texts, threshold=1.0)
    rows = [(text, " ".join(each.labels)) for text, each in zip(texts, answers, strict=True)]
    toys.write_csv(tmp_path / "data" / "validation.csv", [("text", "tags"), *rows])
    (tmp_path / "data" / "test.csv").write_bytes(b'text,tags\n"\x00')
    arguments = ["--data", str(tmp_path / "data"), "--out", str(tmp_path / "out"), "--max-drop", "0.1"]
    assert main(["accelerate", str(tagger[0] / "fast"), *arguments]) == 0
    printed, saved = capsys.readouterr().out, json.loads((tmp_path / "out" / "model.json").read_text())
    assert "Promise kept, with labels: f1 drops by at most 0.1." in printed
    assert "best fixed depth" in printed
    assert 0 < saved["stop_rule"]["calibration"]["drop"] <= 0.1


def test_a_guarantee_comes_from_inputs_that_chose_nothing(tagger, tmp_path):
    given = {"max_drop": 0.2, "confidence": 0.9}
    report = haltwise.accelerate(
        tagger[0] / "fast",
        {"validation": toys.write_csv(tmp_path / "new.csv", [("text",), *zip(sentences(200, 4))])},
        tmp_path / "out",
        **given,
    )
    assert report["guaranteed"]
    assert report["examples"] < 130
    assert 0 < report["risk"] < 0.2
    assert "With confidence 0.9" in report["guarantee"]


def test_a_fixed_depth_is_saved_where_halting_is_no_faster(tagger, tmp_path, monkeypatch, capsys):
    def seconds(search, trials, *_):
        return {each.policy: each.cost * (1 if each.kind == "fixed" else 9) for each in trials}

    monkeypatch.setattr("haltwise.evaluation.fastest._seconds", seconds)
    model, texts = shutil.copytree(tagger[0] / "fast", tmp_path / "fast"), sentences(60, seed=5)
    rows = [
        (text, " ".join(each.labels))
        for text, each in zip(texts, haltwise.load(model).predict(texts, steps=3), strict=True)
    ]
    data = toys.write_csv(tmp_path / "new.csv", [("text", "tags"), *rows])
    assert main(["calibrate", str(model), "--data", str(data), "--max-drop", "0.01", "--fastest"]) == 0
    assert "No halting was clearly faster" in capsys.readouterr().out
    (steps,) = {step for each in haltwise.load(model).predict(texts) for step in each.steps}
    assert steps <= 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"agreement": 0.95},
            r"needs at least 72 inputs \(32 to fit the exits, 40 to choose a policy\), and there are 20",
        ),
        ({"agreement": 0.95, "confidence": 0.95}, "needs at least 144 inputs .* 72 to certify it"),
        ({"max_time": "soon"}, "--max-time is 'soon'"),
        ({"agreement": 98}, "--agreement is 98"),
        ({"agreement": 0.9, "max_drop": 0.1}, "not both"),
    ],
)
def test_what_cannot_be_done_is_refused_and_writes_nothing(tagger, tmp_path, options, message):
    (tmp_path / "few.txt").write_text("\n".join(sentences(20) * 5))
    with pytest.raises(haltwise.HaltwiseError, match=message):
        haltwise.accelerate(tagger[0] / "source", tmp_path / "few.txt", tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_max_drop_needs_labels(tagger, tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match="--max-drop needs sound labels"):
        haltwise.accelerate(tagger[0] / "source", tagger[0] / "lines.txt", tmp_path / "out", max_drop=0.01)


@pytest.mark.parametrize(("train", "validation", "most"), [(0, 100, 1000), (10, 95, 1000), (500, 90, 200), (0, 900, 9)])
def test_inputs_are_dealt_apart_and_none_that_trained_is_held_out(train, validation, most):
    splits = ["train"] * train + ["validation"] * validation + ["test"] * 50
    examples = [haltwise.Example(str(number), None, "", split=split) for number, split in enumerate(splits)]
    inputs = Inputs(examples, {"train": [], "validation": []}, fits=True, held=40, certifying=20)
    fitted, held, certifying = inputs.deal(most)
    assert len({*fitted, *held, *certifying}) == len(fitted) + len(held) + len(certifying) <= max(1.4 * most, 92)
    assert (len(fitted), len(held), len(certifying)) >= (32, 40, 20)
    assert min(len(held) - 40, len(certifying) - 20) >= 0
    assert {inputs.examples[index].split for index in (*held, *certifying)} == {"validation"}
    assert "test" not in {each.split for each in inputs.examples}


def test_every_class_of_sorted_data_is_held_out():
    examples = [haltwise.Example(str(number), f"class {number // 20}", "") for number in range(600)]
    inputs = Inputs(examples, {"train": [], "validation": []}, fits=True, held=40, certifying=0)
    assert len({inputs.examples[index].target for index in inputs.deal(1000).held}) == 30


@pytest.mark.parametrize("options", [{}, {"agreement": 0.95}])
def test_rows_of_a_test_split_are_not_counted(tagger, tmp_path, options):
    rows = [(text, "test" if number >= 20 else "validation") for number, text in enumerate(sentences(300))]
    data = toys.write_csv(tmp_path / "a.csv", [("text", "split"), *rows])
    with pytest.raises(haltwise.HaltwiseError, match="and there are 20"):
        haltwise.accelerate(tagger[0] / "source", data, tmp_path / "out", **options)


def test_one_missing_label_is_named(tagger, tmp_path):
    rows = [(text, " ".join("O" for _ in text.split())) for text in sentences(60, seed=6)]
    data = toys.write_csv(tmp_path / "a.csv", [("text", "tags"), ("spy", ""), *rows])
    with pytest.warns(haltwise.Notice, match=r"without the labels.*a\.csv:2"):
        report = haltwise.accelerate(tagger[0] / "fast", data, tmp_path / "out", max_time="1s")
    assert report["goal"] == {"agreement": 0.95}


def test_labels_of_which_none_fits_the_model_are_passed_over(vit, tmp_path):
    toys.write_gradients(tmp_path / "new", 240)
    rows = [(f"new/{number}.png", "tulip") for number in range(130, 240)]
    data = toys.write_csv(tmp_path / "a.csv", [("path", "label"), *rows])
    with pytest.warns(haltwise.Notice, match="without the labels.*tulip"):
        report = haltwise.accelerate(vit[0] / "fast", data, tmp_path / "out", max_time="1s")
    assert report["goal"] == {"agreement": 0.98}


def test_a_policy_that_gives_only_the_commonest_answer_keeps_no_promise(vit):
    model = haltwise.load(vit[0] / "fast")
    sweep = Sweep(model._loaded, split_store(model, vit[0] / "photos", "validation", is_labelled=False))
    full = sweep.at(1.0)
    usual = statistics.mode(each.answer["label"] for each in full)
    constant = [next(each for each in full if each.answer["label"] == usual)] * len(full)
    assert 0.1 < sweep.agreement(constant) < 1
    promise = Promise("agreement", 0.9)
    assert [promise.is_kept(sweep, each, is_one_of_many=False) for each in (full, constant)] == [True, False]


def test_a_lucky_time_does_not_choose_a_policy_that_saves_nothing():
    fixed, lucky, cheap = (Trial("fixed", None, name, [], cost) for name, cost in (("a", 1), ("b", 0.98), ("c", 0.8)))
    times = {"a": 1.0, "b": 0.8, "c": 0.9}
    assert (_quickest(times, [fixed], [lucky]), _quickest(times, [fixed], [cheap])) == (fixed, cheap)


def test_pictures_are_refused_by_a_model_of_text(tagger, vit, tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match="This model reads text"):
        haltwise.accelerate(tagger[0] / "fast", vit[0] / "photos", tmp_path / "out")


def test_a_second_search_tries_the_gate_again(vit):
    loaded = with_stop_rule(haltwise.load(vit[0] / "fast")._loaded, Component(name="redundancy"))
    assert [each.name for each in stop_rules(loaded, has_leads=True)] == ["margin", "gate"]
