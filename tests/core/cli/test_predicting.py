"""`predict` as a batch job: one output for each input, in order, whatever fails."""

import errno
import json
import os
import shutil
import zipfile

import pandas as pd
import pytest
import soundfile

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise.cli import main
from haltwise.inference import predictor
from haltwise_runtime import predicting

STORED = toys.ROOT / "tests/released/format-1"


@pytest.fixture
def predict(capsys):
    def run(model, *arguments, status=0):
        assert main(["predict", str(STORED / model), "--json", *map(str, arguments)]) == status
        printed = capsys.readouterr()
        return [json.loads(line) for line in printed.out.splitlines()], printed.err

    return run


@pytest.fixture
def pictures(tmp_path):
    """The third of four is bad."""
    (folder := tmp_path / "pictures").mkdir()
    for name in "abd":
        shutil.copy(STORED / "inputs/0.png", folder / f"{name}.png")
    (folder / "c.png").write_bytes((STORED / "inputs/0.png").read_bytes()[:60])
    return folder


def failed(lines):
    return ["error" in each for each in lines]


def test_a_bad_file_ends_the_job_in_its_turn_or_gets_a_line(predict, pictures):
    before, errors = predict("detection", pictures, status=1)
    assert (failed(before), "c.png" in errors) == ([False, False], True)
    lines, errors = predict("detection", pictures, "--skip-errors", status=1)
    assert [each["input"] for each in lines] == [str(pictures / f"{name}.png") for name in "abcd"]
    assert (failed(lines), lines[:2], [*lines[2]]) == ([False, False, True, False], before, ["input", "error"])
    assert "1 of 4 inputs" in errors
    found = haltwise.load(STORED / "detection").predict(sorted(pictures.iterdir()), skip_errors=True)
    assert [vars(each) for each in found] == lines


def test_what_a_folder_holds_is_answered_or_named(predict, pictures):
    (pictures / "c.png").rename(pictures / "c.xcf")
    (pictures / "more.png").mkdir()
    shutil.copy(pictures / "a.png", pictures / os.fsdecode(b"caf\xe9.png"))
    lines, errors = predict("detection", pictures, "--draw", pictures / "more.png")
    assert [os.path.isfile(each["input"]) for each in lines] == [True] * 4  # noqa: PTH113
    assert "2 subfolder(s) or file(s) of other endings are not read: more.png/, c.xcf." in errors


def test_a_format_is_written_for_the_inputs_that_it_can_take(predict, pictures, monkeypatch):
    def write(task, format, examples, answers):
        return json.dumps([1 / (each.source.stem != "a") and each.source.stem for each in examples])

    monkeypatch.setattr("haltwise_detection.task.Detection.write", write)
    lines, errors = predict("detection", pictures, "--skip-errors", "--format", "coco", status=1)
    assert lines == [["b", "d"]]
    assert [json.loads(line)["input"][-5:] for line in errors.splitlines() if line[0] == "{"] == ["a.png", "c.png"]


def test_a_full_disk_leaves_no_picture(predict, pictures, tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    lines, _ = predict("detection", pictures / "a.png", "--skip-errors", "--draw", tmp_path / "drawn", status=1)
    assert ["No space left" in each["error"] for each in lines] == [True]
    assert list((tmp_path / "drawn").iterdir()) == []


def test_a_recording_may_fail_in_a_later_window(tmp_path, monkeypatch):
    clip, rate = soundfile.read(short := STORED / "inputs/0.wav")
    soundfile.write(long := tmp_path / "long.wav", list(clip) * 40, rate)
    model = haltwise.load(STORED / "transcription")
    read_windows = model._loaded.modality.read_windows

    def damaged(source):
        for number, window in enumerate(read_windows(source)):
            if number == 3:
                raise HaltwiseError("damaged here.")
            yield window

    monkeypatch.setattr(model._loaded.modality, "read_windows", damaged)
    first, middle, last = model.predict([short, long, short], batch_size=1, skip_errors=True)
    assert (middle.error, first.text) == (f"{long}: damaged here.", last.text)
    with pytest.raises(HaltwiseError, match=r"long\.wav: damaged here"):
        model.predict([short, long])


def test_an_input_that_fails_in_the_model_costs_no_neighbour(monkeypatch):
    model, infer = haltwise.load(STORED / "classification"), predicting.infer
    texts = ["spy", "salt", "the spy " * 20, "kitten", "agent"]
    wanted = [each.label for each in model.predict(texts)]

    def fussy(loaded, samples, **given):
        if any(len(each.values) > 30 for each in samples):
            raise MemoryError("too long")
        return infer(loaded, samples, **given)

    monkeypatch.setattr(predicting, "infer", fussy)
    found = [vars(each).get("label") or each.error[:21] for each in model.predict(texts, skip_errors=True)]
    assert found == [*wanted[:2], "MemoryError: too long", *wanted[3:]]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", "first spy\n\nthird spy\n"),
        ("a.csv", 'text\nfirst spy\n""\nthird spy\n'),
        ("a.csv", "id,text\n1,first spy\n2,too,many\n3,third spy\n"),
        ("a.jsonl", '{"text": "first spy"}\n{"text": "cut\n{"text": "third spy"}\n'),
    ],
)
def test_a_row_without_an_input_keeps_its_place(predict, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    lines, _ = predict("classification", "--from", tmp_path / name, status=1)
    assert ([each["input"] for each in lines], failed(lines)) == (["first spy", "", "third spy"], [False, True, False])
    assert lines[1]["error"].startswith(f"{tmp_path / name}:")


def test_answers_come_before_the_inputs_end_and_before_a_failure_of_their_source():
    def examples():
        for index in range(300):
            taken.append(index)
            yield haltwise.Example("spy", None, str(index))
        raise HaltwiseError("cut short")

    taken, counts = [], []
    with pytest.raises(HaltwiseError, match="cut short"):
        for _ in predictor.answers(haltwise.load(STORED / "classification")._loaded, examples(), 8):
            counts.append(len(taken))
    assert counts == [128] * 128 + [256] * 128 + [300] * 44


def test_a_data_frame_gives_its_rows(pictures):
    model, texts = haltwise.load(STORED / "classification"), ["the spy", "some salt"]
    first, empty, last = model.predict(pd.DataFrame({"id": [7, 8, 9], "Text": [texts[0], None, texts[1]]}, [5, 1, 3]))
    assert ([first, last], "row 1" in empty.error) == (model.predict(texts), True)
    model, paths = haltwise.load(STORED / "detection"), [str(pictures / "a.png")]
    assert model.predict(pd.DataFrame({"image": paths})) == model.predict(paths)


def test_files_in_an_archive_are_named_by_it(predict, pictures, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("inputs.csv", "path\nb.png\nc.png\n")
        for name in ("b.png", "c.png"):
            archive.write(pictures / name, f"clips/{name}")
    lines, _ = predict("detection", "--from", tmp_path / "a.zip", "--skip-errors", status=1)
    assert [each["input"] for each in lines] == ["a.zip/clips/b.png", "a.zip/clips/c.png"]
    assert lines[1]["error"].startswith("a.zip/inputs.csv:3: a.zip/clips/c.png")
