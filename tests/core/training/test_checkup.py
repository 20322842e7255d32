import json

import pytest
import soundfile
from PIL import Image

import haltwise
import toys
from haltwise.cli import main


@pytest.fixture
def clips(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return toys.write_tones(tmp_path / "data", count=10)


def test_sound_data_gets_counts_classes_sizes_and_a_picture(clips, capsys):
    assert main(["data", "check", "classify", "--data", str(clips), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["splits"] == {"train": 16, "validation": 2, "test": 2}
    assert report["classes"] == {name: {"train": 8, "validation": 1, "test": 1} for name in ("low", "high")}
    assert 0.15 <= report["sizes"]["smallest"][0] < report["sizes"]["largest"][0] <= 0.61
    assert (report["sizes"]["unit"], report["problems"]) == ("second", [])
    assert [(each["target"], each["input"][-4:]) for each in report["preview"]] == [("low", ".wav")] * 5
    for each in report["preview"]:
        assert each["seconds"] == pytest.approx(soundfile.info(each["input"]).duration, abs=0.02)
    assert Image.open("data-check.png").width > 1000


def test_every_problem_is_listed_with_its_line_and_training_stops_on_the_same(clips, capsys):
    lines = clips.read_text().splitlines()
    lines[2], lines[4] = "low1.wav,", "gone.wav,low"
    clips.write_text("\n".join(lines))
    for index in range(10):
        (clips.parent / f"high{index}.wav").write_text(f"noise {index}")
    wrong = {f"{clips}:{line}" for line in (3, 5, *range(12, 22))}
    report = haltwise.check_data("classify", clips)
    assert {each["where"] for each in report["problems"] if each["is_error"]} == wrong
    assert main(["data", "check", "classify", "--data", str(clips)]) == 1
    printed = capsys.readouterr()
    assert all(f"error: {where}: " in printed.out for where in wrong)
    assert "12 errors" in printed.err
    with pytest.raises(haltwise.HaltwiseError, match=r"(?s)12 problems.*:3: .*4 more; `haltwise data check`"):
        toys.train(clips, "model")


def test_a_mended_fault_is_one_notice_in_training_and_listed_by_the_check(clips):
    overrides = {"modality.max_seconds": 0.3}
    places = [each["where"] for each in haltwise.check_data("classify", clips, overrides=overrides)["problems"]]
    with pytest.warns(haltwise.Notice) as caught:
        toys.prepare(clips, overrides)
    assert [f"({len(places) - 1} more like it" in str(each.message) for each in caught] == [True]


def test_labels_and_text_are_drawn_and_printed_as_text(tmp_path, capsys):
    rows = [(f"$\\frac{{{index}$ 猫", f"$\\bad{{$\x1b[2J{index % 2}") for index in range(20)]
    table = toys.write_csv(tmp_path / "a.csv", [("text", "label"), *rows])
    assert main(["data", "check", "classify", "--data", str(table), "--picture", str(tmp_path / "a.png")]) == 0
    assert "\\x1b[2J1" in capsys.readouterr().out
    with pytest.raises(haltwise.HaltwiseError, match=r"must end in \.png"):
        haltwise.check_data("classify", table, picture=table)


def test_the_first_examples_and_one_message_a_cause_are_printed_where_no_picture_can_be_saved(tmp_path, capsys):
    rows = [(f"note\t{index}", "" if index >= 30 else "ab"[index % 2]) for index in range(60)]
    table = toys.write_csv(tmp_path / "a.csv", [("text", "label"), *rows])
    assert main(["data", "check", "classify", "--data", str(table), "--picture", str(table / "a.png")]) == 1
    printed = capsys.readouterr().out
    assert printed.count("cell is empty") == 1
    assert "In 30 places" in printed
    assert "a.png could not be saved" in printed
    preview = haltwise.check_data("classify", table)["preview"]
    assert [(each["input"], each["target"]) in rows[:10] for each in preview] == [True] * 5
    assert all(
        f"{each['input'].replace(chr(9), chr(92) + 't')}\n    -> {each['target']}" in printed for each in preview
    )
    with pytest.raises(haltwise.HaltwiseError, match=r"^\S+a\.csv:32: the 'label' cell is empty.*\(29 more like it"):
        toys.prepare(table)


def test_the_preview_shows_both_texts_of_a_pair(tmp_path):
    rows = [(f"why {index}", f"because {index}", index % 2) for index in range(20)]
    table = toys.write_csv(tmp_path / "a.csv", [("question", "sentence", "label"), *rows])
    report = haltwise.check_data("classify", table, overrides=["parts=[sentence,question]"])
    first = report["preview"][0]["input"]
    assert (first["question"].replace("why", "because"), report["problems"]) == (first["sentence"], [])
