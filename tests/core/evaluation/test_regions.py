"""The user's regions, and those that tasks know of."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import toys
from haltwise.evaluation.regions import by_example, kinds_at, read_regions
from haltwise.inference.datasets import split_store
from traces import planted, profile

SPANS = np.array([[0, 4], [4, 8], [8, 12]])


@pytest.mark.parametrize(
    ("regions", "wanted"),
    [
        ([("a", (3, 9))], ["", "a", ""]),
        ([("a", (2, 10)), ("b", (5, 6))], ["a", "a; b", "a"]),
        ([("a", (12, 20))], ["", "", ""]),
    ],
)
def test_a_segment_lies_on_a_region_if_they_share_half_of_the_smaller(regions, wanted):
    assert kinds_at(SPANS, regions) == wanted


@settings(max_examples=50)
@given(*[st.floats(0, 30)] * 2, *[st.floats(0.1, 30)] * 2)
def test_a_box_in_an_image_marks_some_tiles_and_none_that_it_misses(x, y, width, height):
    tiles = haltwise.tiles(32, 32, 8).places.numpy()
    marked = tiles[np.array(kinds_at(tiles, [("a", (x, y, x + width, y + height))])) == "a"]
    assert len(marked)
    assert ((marked[:, :2] < (x + width, y + height)) & (marked[:, 2:] > (x, y))).all()


def test_the_end_of_a_path_must_name_one_input(tmp_path):
    examples = [haltwise.Example(tmp_path / name, None, name) for name in ("a/0.png", "b/0.png", "b/10.png")]

    def joined(*names):
        rows = [("Input", "Region", "start", "end"), *((name, "r", "0,5", 2) for name in names)]
        return by_example(read_regions(toys.write_csv(tmp_path / "r.csv", rows, delimiter=";")), examples)

    found = joined("b\\0.png", "10.png", "other.png")
    assert {index: each[0].bounds["start"] for index, each in found.items()} == {1: 0.5, 2: 0.5}
    for name, cause in (("0.png", "r.csv:2: '0.png' names 2 inputs"), ("c.png", "not among the traced inputs")):
        with pytest.raises(haltwise.HaltwiseError, match=cause):
            joined(name)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("input,region,from,to\na,r,1,2", "needs the columns"),
        ("input,region,start,end\na,r,5,2", "r.csv:2: this region does not end after it starts"),
        ('input,region,start,end\na,r,1,"1,200"', "end is '1,200'"),
        ("input,region,start,end\na,,1,2", "needs an input, a name and a place"),
    ],
)
def test_a_bad_region_is_named(tmp_path, text, cause):
    (tmp_path / "r.csv").write_text(text)
    with pytest.raises(haltwise.HaltwiseError, match=cause):
        read_regions(tmp_path / "r.csv")


def test_regions_in_texts_with_no_labels(trained, tmp_path):
    data = toys.write_csv(tmp_path / "new.csv", [("text",), ("a new spy came",), ("some new salt",)])
    rows = [("input", "region", "start", "end"), ("a new spy came", "key", 6, 9), ("new.csv:3", "key", 9, 13)]
    frame = haltwise.trace(trained("text").model, data, regions=toys.write_csv(tmp_path / "r.csv", rows))
    assert frame[frame.region == "key"].text.tolist() == ["spy", "salt"]
    assert frame[["label", "correct", "loss"]].isna().all().all()
    (source,) = haltwise.compare(frame, tmp_path / "r.html", track=False)["sources"]
    on = frame[frame.region == "key"]
    assert source["regions"]["key"]["on"]["value"] == pytest.approx(np.average(on.steps, weights=on.tokens))
    assert (source["metric"], source["quality"]) == ("agreement", None)


def test_boxes_serve_as_regions_unasked(trained):
    model, data = trained("objects").model, trained("objects").data
    frame, store = haltwise.trace(model, data, details=False), split_store(model, data, None)
    for index, target in enumerate(store.targets):
        rows = frame[frame.example == index]
        assert {kind for cell in rows.region for kind in cell.split("; ") if kind} == {
            box.label for box in target.boxes
        }


def test_the_interval_of_a_regions_depth_covers_what_was_planted():
    frames = (planted(60, 4, seed=seed).assign(max_steps=10) for seed in range(40))
    marked = (
        rows.assign(region=np.where(rows.segment == 3, "name", ""), steps=rows.steps + 2 * (rows.segment == 3))
        for rows in frames
    )
    found = [profile("a", each).by_region["name"].difference for each in marked]
    assert sum(each.low < 2 < each.high for each in found) >= 38
    assert np.mean([each.high - each.low for each in found]) / 5.3 == pytest.approx(
        np.std([each.value for each in found]), rel=0.3
    )


def test_regions_that_only_deep_inputs_have_get_no_lead_from_that():
    rows = planted(100, 4)
    rows["steps"] = rows.groupby("example").steps.transform("max")
    rows["region"] = np.where((rows.segment == 1) & (rows.steps > 4), "box", "")
    found = profile("a", rows).by_region["box"]
    assert found.on.value > found.off.value + 0.5
    assert found.difference.value == pytest.approx(0)
