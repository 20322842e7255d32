import csv
import io
import json
import re

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise.inference.datasets import split_store
from haltwise.report.tracefile import as_csv, checked, read_trace
from haltwise_detection.scoring import disagreement
from traces import planted


@pytest.mark.parametrize("kind", ["text", "image", "audio", "speech", "objects"])
def test_a_trace_agrees_with_eval_and_predict(trained, tmp_path, kind):
    model, data = trained(kind).model, trained(kind).data
    frame = haltwise.trace(model, data, tmp_path / "trace.csv", threshold=0.9, details=False)
    report, examples = haltwise.evaluate(model, data, threshold=0.9), frame.groupby("example").first()
    assert (frame.steps * frame.tokens).sum() / frame.tokens.sum() == pytest.approx(report["mean_steps"])
    assert (len(examples), examples.loss.mean()) == pytest.approx((report["examples"], report["metrics"]["loss"]))
    if "accuracy" in report["metrics"]:
        assert (
            examples.correct.mean() == (examples.label == examples.prediction).mean() == report["metrics"]["accuracy"]
        )
    source, rows = split_store(model, data, None).examples[0].source, frame[frame.example == 0]
    assert rows.steps.tolist() == model.predict([source], threshold=0.9)[0].steps
    if kind == "text":
        assert (
            [source[int(start) : int(end)].strip() for start, end in zip(rows.start, rows.end, strict=True)]
            == source.split()
            == rows.text.tolist()
        )
    places = ["x0", "y0", "x1", "y1"] if kind in ("image", "objects") else ["start", "end", "unit"]
    assert pd.read_csv(tmp_path / "trace.csv")[["example", "segment", "steps", *places]].notna().all().all()
    (summary,) = haltwise.compare(frame, tmp_path / "r.html", track=False)["sources"]
    assert all(summary[key] == pytest.approx(report[key]) for key in ("saved_by_inputs", "saved_by_segments"))


def test_the_curves_are_what_eval_gives(trained):
    model, data = trained("text").model, trained("text").data
    details = json.loads(haltwise.trace(model, data).attrs["details"])["streams"][""]
    for kind, option in (("fixed", "steps"), ("adaptive", "threshold")):
        for point in details[kind]:
            report = haltwise.evaluate(
                model, data, **{option: int(point["setting"]) if kind == "fixed" else point["setting"]}
            )
            assert (point["quality"], point["mean_steps"]) == (report["metrics"]["accuracy"], report["mean_steps"])
    assert details["noise"][0]["quality"] == details["quality"] > details["noise"][-1]["quality"]
    depths = {
        kind: [each["mean_steps"] for each in details["exhibits"] if each["kind"] == kind]
        for kind in ("shallowest", "deepest")
    }
    assert max(depths["shallowest"]) <= min(depths["deepest"])


@pytest.mark.slow
def test_a_folder_can_be_kept_free_of_inputs(tmp_path):
    toys.train(toys.texts(), tmp_path, {"trainer.max_epochs": 1, "trace.examples": 0})
    kept = "".join(file.read_text() for file in tmp_path.glob("validation-trace*"))
    assert "007" in kept
    assert not any(word in kept for words in toys.WORDS.values() for word in words)


def test_a_model_with_a_given_threshold_still_gets_a_curve(trained):
    model = haltwise.load(trained("text").folder)
    del model._loaded.calibration.validation["by_threshold"][1:]
    details = json.loads(haltwise.trace(model, trained("text").data).attrs["details"])["streams"][""]
    assert len({each["mean_steps"] for each in details["adaptive"]}) > 1


def test_a_trace_never_overwrites_its_data(trained):
    with pytest.raises(HaltwiseError, match="part of the data"):
        haltwise.trace(trained("text").model, trained("text").data, trained("text").data)


@settings(max_examples=60)
@given(st.text("=+-@'\";,\t\n a1猫", min_size=1, max_size=8))
def test_no_cell_can_be_a_formula_and_every_label_comes_back(tmp_path_factory, label):
    (path := tmp_path_factory.getbasetemp() / "labels.csv").write_bytes(as_csv(planted(2, 1).assign(label=label)))
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(path.read_text()), delimiter=delimiter) for cell in row]
        assert not [cell for cell in cells if re.match(r"\s*[=+\-@]", cell) and not re.fullmatch(r"[+-]\d+", cell)]
    assert read_trace(path)["label"].tolist() == [label.strip()] * 2


SAVED = {
    "excel": lambda frame: (
        frame.to_csv(index=False, sep=";", decimal=",", lineterminator="\r\n")
        .upper()
        .replace("TEXT", "text")
        .replace("CLASS", "class")
        .replace("SECOND", "second")
        .encode("utf-8-sig")
    ),
    "unicode text": lambda frame: frame.to_csv(index=False, sep="\t").encode("utf-16"),
    "with a title and an index": lambda frame: ("Run 3\n\n" + frame.to_csv() + ",,,,\n\n").encode(),
}


@pytest.mark.parametrize("form", SAVED)
def test_a_trace_saved_by_other_tools_reads_alike(tmp_path, form):
    (tmp_path / "t.csv").write_bytes(SAVED[form](planted(5)))
    pd.testing.assert_frame_equal(read_trace(tmp_path / "t.csv"), checked(planted(5), ""))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda frame: frame.drop(columns="steps"), "lacks the columns steps"),
        (lambda frame: frame.assign(steps=["2", "deep", *["2"] * 8]), "steps is 'deep' in row 2"),
        (lambda frame: frame.assign(tokens=0), "tokens is '0'"),
        (lambda frame: frame.assign(steps=9, max_steps=4), "at most max_steps"),
        (lambda frame: frame[:0], "no rows"),
        (lambda frame: pd.concat([frame, frame]), "a segment twice"),
    ],
)
def test_a_bad_trace_is_named(tmp_path, spoil, cause):
    spoil(planted(1)).to_csv(tmp_path / "t.csv", index=False)
    with pytest.raises(HaltwiseError, match=cause):
        haltwise.compare(tmp_path / "t.csv", tmp_path / "r.html", track=False)
    assert not (tmp_path / "r.html").exists()


def test_the_disagreement_of_boxes_by_hand():
    first = [("a", [0, 0, 10, 10]), ("a", [1, 0, 11, 10]), ("b", [20, 20, 30, 30])]
    assert disagreement(first, [("a", [0, 0, 10, 9]), ("a", [20, 20, 30, 30])]) == pytest.approx(3 / 5)
    assert (disagreement(first, first), disagreement([], []), disagreement(first, [])) == (0, 0, 1)
