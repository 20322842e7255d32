import json
import random
from functools import partial

import pytest

import haltwise
from haltwise.cli import main
from haltwise.demo import files, tour
from haltwise.demo.files import make_board


def test_playing_a_board_gives_its_answer_after_uneven_numbers_of_jumps():
    generator, lengths = random.Random(0), set()
    for _ in range(300):
        squares, answer = make_board(generator)
        place = jumps = 0
        while move := {"one": 1, "two": 2, "three": 3}.get(squares[place].lower()):
            place, jumps = place + move, jumps + 1
        assert squares[place] == answer
        lengths.add(jumps)
    assert lengths == set(range(1, 8))


@pytest.mark.slow
def test_a_shortened_demo_reports_every_row_and_overwrites_nothing(tmp_path, monkeypatch, capsys, hasty):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(haltwise, "train", partial(haltwise.train, overrides={"trainer.max_epochs": 1}))
    monkeypatch.setitem(tour._STOPS, "text", (partial(files.write_text_boards, count=200), ""))
    monkeypatch.setitem(tour._STOPS, "audio", (partial(files.write_audio_boards, count=200), ""))
    monkeypatch.setitem(tour._STOPS, "speech", (partial(files.write_speech, count=40), ""))
    monkeypatch.setitem(tour._STOPS, "objects", (partial(files.write_scenes, count=40), ""))
    (tmp_path / "runs/demo").mkdir(parents=True)
    assert main(["demo", "--debug"]) == 0
    printed = capsys.readouterr().out
    assert [printed.count(word) for word in (" shuffled ", ": At batch 256, ship")] == [5, 5]
    assert json.loads((tmp_path / "runs/demo-2/audio/model.json").read_text())["config"]["modality"]["name"] == "audio"
    assert (tmp_path / "runs/demo-2/report.html").read_text().count("It takes ") == 5
    assert main(["demo", "--out", "runs/demo-2"]) == 1
