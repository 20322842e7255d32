import json
import random
from functools import partial

import pytest

import haltwise
from haltwise.cli import main
from haltwise.demo import tour
from haltwise.demo.files import make_story


def test_playing_a_story_gives_its_tags_after_uneven_numbers_of_jumps():
    generator, lengths = random.Random(0), set()
    for _ in range(100):
        words, tags = zip(*make_story(generator), strict=True)
        for place, tag in enumerate(tags):
            jumps = 0
            while move := {"one": 1, "two": 2, "three": 3}.get(words[place]):
                place, jumps = place + move, jumps + 1
            assert tag == (f"B-{words[place]}" if jumps else "O")
            lengths.add(jumps)
    assert lengths >= set(range(8))


@pytest.mark.slow
def test_a_shortened_demo_reports_every_row_and_overwrites_nothing(tmp_path, monkeypatch, capsys, hasty):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(haltwise, "train", partial(haltwise.train, overrides={"trainer.max_epochs": 1}))
    bench, benchmarks = haltwise.bench, []
    monkeypatch.setattr(haltwise, "bench", lambda *a, **k: benchmarks.append(bench(*a, **k)) or benchmarks[-1])
    for name, count in {"text": 100, "audio": 60, "speech": 40, "objects": 30}.items():
        stop = tour._STOPS[name]
        monkeypatch.setitem(tour._STOPS, name, stop._replace(write=partial(stop.write, count=count)))
    (tmp_path / "runs/demo").mkdir(parents=True)
    assert main(["demo", "--debug"]) == 0
    printed = capsys.readouterr().out
    assert [printed.count(word) for word in (" shuffled ", ": At batch 32, ship")] == [5, 5]
    assert json.loads((tmp_path / "runs/demo-2/audio/model.json").read_text())["config"]["modality"]["name"] == "audio"
    page = (tmp_path / "runs/demo-2/report.html").read_text()
    assert [page.count(words) for words in ("It takes ", "<td>At batch 32, ship")] == [5, 5]
    seconds = {row["name"]: row["seconds"] for row in benchmarks[0]["rows"]}
    assert f">{seconds['fixed'] / seconds['adaptive']:.2f}x<" in page
    assert main(["demo", "--out", "runs/demo-2"]) == 1


def test_compare_refuses_benchmarks_that_are_not_by_name(tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match="each name what `bench` returned"):
        haltwise.compare([], tmp_path / "report.html", benchmarks={"rows": [], "verdict": "Ship it."})
