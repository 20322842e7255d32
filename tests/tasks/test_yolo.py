from dataclasses import replace
from functools import partial

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from annotated import REQUEST, only_problem, read_with, splits, write
from haltwise_detection.targets import Box, Objects
from haltwise_detection.yolo import YoloFolder

read = partial(read_with, YoloFolder())


ROW = "1 0.5 0.5 0.5 0.25\n"
NAMES = "names: [cat, dog]\n"
BY_KIND = {"images/train/a.jpg": "train", "images/val/a.JPG": "validation"}
BY_SPLIT = {"train/images/a.jpg": "train", "valid/images/a.jpg": "validation"}


def with_labels(images):
    labels = (image.replace("images/", "labels/").rpartition(".")[0] + ".txt" for image in images)
    return dict.fromkeys(images, "") | dict.fromkeys(labels, ROW)


def test_rows(tmp_path):
    rows = "1 0.5 0.5 0.5 0.25\r\n\r\n0.0\t1 0.5 0.25 1.125 0.93\r\n0 0.25 0.5 0.75 0.125 0.5 1\r\n"
    write(tmp_path, {"data.yaml": NAMES, "a.jpg": "", "a.txt": rows.encode("utf-16")})
    file = tmp_path / "a.txt"
    boxes = (
        Box((0.25, 0.375, 0.75, 0.625), "dog", 1, where=f"{file}:1"),
        Box((0.875, -0.0625, 1.125, 1.0625), "cat", 0, where=f"{file}:3"),
        Box((0.25, 0.125, 0.75, 1), "cat", 0, where=f"{file}:4"),
    )
    examples, errors, (confidence, outline) = read(tmp_path)
    assert (examples, errors) == ([haltwise.Example(tmp_path / "a.jpg", Objects(boxes, True), str(file))], [])
    assert "a confidence" in confidence and "polygons: 1 row(s)" in outline


def random_row(kind, generator):
    """The values after the class, and the box that they stand for."""
    size = generator.uniform(0.1, 0.3, 2)
    low = generator.uniform(0, 1 - size)
    box, points = [*(low + size / 2), *size], low + size * generator.random((4, 2))
    if kind in ("polygon", "oriented"):
        points = points if kind == "polygon" else low + size * [[0.2, 0], [1, 0.2], [0.8, 1], [0, 0.8]]
        return points.ravel(), [*points.min(axis=0), *points.max(axis=0)]
    more = {
        "tracked": [generator.uniform(0.3, 1), generator.integers(0, 3)],
        "points": points.ravel(),
        "marked points": np.c_[points, generator.integers(0, 2, 4)].ravel(),
        "scored points": np.c_[points, generator.random(4)][:3].ravel(),
    }
    return [*box, *more[kind]], [*low, *(low + size)]


@settings(max_examples=60)
@given(
    st.sampled_from(["polygon", "oriented", "tracked", "points", "marked points", "scored points"]),
    st.integers(0, 10_000),
)
def test_long_rows_give_their_objects_box_and_one_notice(tmp_path_factory, kind, seed):
    generator, top = np.random.default_rng(seed), tmp_path_factory.mktemp("rows")
    rows, expected = zip(*(random_row(kind, generator) for _ in range(8)), strict=True)
    write(top, {"data.yaml": NAMES, "a.jpg": "", "a.txt": "\n".join(" ".join(map(str, [0, *row])) for row in rows)})
    (example,), errors, (notice,) = read(top)
    np.testing.assert_allclose([box.corners for box in example.target.boxes], expected)
    assert (errors, "8 row(s)" in notice, "data.options.rows" in notice) == ([], True, True)


def test_rows_with_two_readings_are_refused_until_one_is_chosen(tmp_path):
    write(tmp_path, {"data.yaml": NAMES, "a.jpg": "", "a.txt": "0 .5 .5 .75 .75 .25 .75 .75 .25\n" * 3})
    with pytest.raises(haltwise.HaltwiseError, match=r"3 row.* polygons, or boxes followed by key points"):
        read(tmp_path)
    for rows, corners in (("box", (0.125, 0.125, 0.875, 0.875)), ("polygon", (0.25, 0.25, 0.75, 0.75))):
        (example,), *_ = read_with(YoloFolder(YoloFolder.Options(rows=rows)), tmp_path)
        assert example.target.boxes[0].corners == corners


def test_a_folder_that_the_description_leaves_out_is_named(tmp_path):
    spare = with_labels([f"images/extra/{index}.jpg" for index in range(9)])
    write(tmp_path, {"data.yaml": NAMES + "train: images/train\nval: images/val"} | with_labels(BY_KIND) | spare)
    assert "images/extra/*.jpg (9)" in only_problem(read(tmp_path / "data.yaml")[1:], 18)


def test_keypoints_are_not_a_polygon(tmp_path):
    write(tmp_path, {"data.yaml": NAMES + "kpt_shape: [2, 3]", "a.jpg": "", "a.txt": ROW.strip() + " 0 0 2 1 1 2"})
    assert read(tmp_path)[0][0].target.boxes[0].corners == (0.25, 0.375, 0.75, 0.625)


@pytest.mark.parametrize("names", ["[007, no, NA, null]", "\n  3: null\n  0: 007\n  1: no\n  2: ' NA'", "my.names"])
def test_names_stay_as_typed(tmp_path, names):
    rows = "".join(f"{index} .5 .5 .1 .1\n" for index in range(4))
    write(tmp_path, {"x.yml": f"names: {names}", "my.names": "007\nno\nNA\nnull\n\n", "a.jpg": "", "a.txt": rows})
    assert [box.label for box in read(tmp_path / "x.yml")[0][0].target.boxes] == ["007", "no", "NA", "null"]


LAYOUTS = {
    "ultralytics": ({"pets.yaml": NAMES + "train: images/train\nval: images/val\ntest:  # none"}, BY_KIND),
    "path": (
        {"data.yaml": NAMES + "path: ../datasets/pets\ntrain: images/train"},
        {"pets/images/train/a.jpg": "train"},
    ),
    "stale path": ({"data.yaml": NAMES + "path: /gone/pets\ntrain: images/train\nval: images/val"}, BY_KIND),
    "windows": ({"data.yaml": NAMES + "train: C:\\pets\\images\\train\nval: images\\val\\"}, BY_KIND),
    "roboflow": ({"data.yaml": NAMES + "train: ../train/images\nvalid: ../valid/images"}, BY_SPLIT),
    "many folders": ({"data.yaml": NAMES + "train: [x, y]"}, {"x/images/a.jpg": "train", "y/a.jpg": "train"}),
    "lists": (
        {
            "data.yaml": NAMES + "train: one.txt\nval: two.txt",
            "one.txt": "./images/train/a.jpg\n",
            "two.txt": r"D:\pets\images\val\a.jpg",
            **with_labels(["images/train/unlisted.jpg"]),
        },
        BY_KIND,
    ),
    "names only": ({"data.yaml": NAMES, "hyp.yaml": "lr0: 0.01"}, BY_SPLIT),
    "classes.txt": ({"classes.txt": "cat\ndog\n"}, BY_KIND),
    "label studio": ({"classes.txt": "cat\ndog\n"}, {"images/a.jpg": None}),
    "labelimg": ({"labels/classes.txt": "cat\ndog\n"}, {"images/a.jpg": None}),
    "beside": ({"classes.txt": "cat\ndog\n"}, {"a.jpg": None, "train.jpg": None}),
    "darknet": (
        {"obj.names": "cat\ndog\n", "train.txt": "data/obj/a.jpg", "valid.txt": "data/obj/b.jpg"},
        {"obj/a.jpg": "train", "obj/b.jpg": "validation"},
    ),
}


@pytest.mark.parametrize(("files", "images"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, files, images):
    write(tmp_path, files | with_labels(images) | {"images/train/._a.jpg": "", "images/train/notes.txt": "Hello"})
    examples, *problems = read(tmp_path)
    assert splits(examples, tmp_path) == images
    assert "notes.txt" in only_problem(problems, 1 + ("hyp.yaml" in files) + 2 * ("one.txt" in files))
    assert all([box.label for box in each.target.boxes] == ["dog"] for each in examples)


@pytest.mark.parametrize(
    ("images", "given"), [(BY_KIND, "images/val"), (BY_SPLIT, "valid"), (BY_SPLIT, "valid/images")]
)
@pytest.mark.parametrize("files", [{"data.yaml": NAMES + "train: gone"}, {"classes.txt": "cat\ndog"}])
def test_one_splits_folder_has_no_split(tmp_path, images, given, files):
    write(tmp_path, files | with_labels(images))
    examples, *problems = read(tmp_path / given)
    assert (splits(examples, tmp_path), problems) == ({list(images)[1]: None}, [[], []])


def test_each_split_may_have_its_own_class_list(tmp_path):
    write(tmp_path, with_labels(BY_SPLIT) | {"train/classes.txt": "cat\ndog", "valid/labels/classes.txt": "dog\ncat"})
    assert [each.target.boxes[0].label for each in read(tmp_path)[0]] == ["dog", "cat"]


def test_validation_that_repeats_train_is_dropped(tmp_path):
    text = NAMES + f"train: images\nval: ./images\ndownload: touch {tmp_path / 'ran'}"
    write(tmp_path, {"data.yaml": text} | with_labels(["images/a.jpg"]))
    examples, _, (notice,) = read(tmp_path)
    assert splits(examples, tmp_path) == {"images/a.jpg": "train"}
    assert "also in the train split" in notice
    assert not (tmp_path / "ran").exists()


def test_missing_and_spare_label_files(tmp_path):
    files = {"images/a.jpg": "", "labels/a.txt": "", "images/b.jpg": "", "labels/c.txt": ROW, "test/d.jpg": ""}
    write(tmp_path, files | {"data.yaml": NAMES + "train: images\ntest: test"})
    examples, errors, notices = read(tmp_path)
    assert ([each.target for each in examples], errors) == ([Objects((), True)] * 2, [])
    causes = ["b.jpg: an image with no label file", "test: the test split has no", "c.txt: a label file with no image"]
    assert all(cause in notice for cause, notice in zip(causes, notices, strict=True))
    examples, *problems = read(tmp_path, replace(REQUEST, needs_targets=False))
    assert ([each.source.stem for each in examples], problems) == (["a", "b", "d"], [[], []])


def test_every_bad_row_is_reported_with_its_line(tmp_path):
    faults = {
        "0 320 240 50 50": "this row looks like pixels",
        "2 .5 .5 .1 .1": "class 2 is not among the 2 named classes (0 to 1)",
        "-1 .5 .5 .1 .1": "class -1 is not",
        "0.5 .5 .5 .1 .1": "a class with a fraction",
        "cat .5 .5 .1 .1": "this row holds something that is not",
        "0 nan .5 .1 .1": "this row holds something that is not",
        "0 .5 .5 .1": "this row has 4 value(s)",
        "0 .1 .1 .2 .2 .3 .3 .4": "this row has 8 value(s)",
    }
    write(tmp_path, {"data.yaml": NAMES, "a.jpg": "", "a.txt": "\n".join([*faults, ROW])})
    (example,), errors, _ = read(tmp_path)
    for line, (cause, error) in enumerate(zip(faults.values(), sorted(errors), strict=True), start=1):
        assert error.startswith(f"{tmp_path / 'a.txt'}:{line}: {cause}")
    assert len(example.target.boxes) == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"data.yaml": NAMES + "train: bare", "bare/a.jpg": ""}, "bare: no image here has a matching label file"),
        ({"data.yaml": NAMES + "train: images\nval: ../valid/images"}, "data.yaml:3: the validation split, "),
        ({"data.yaml": NAMES + "train: list.txt", "list.txt": "\ngone.jpg"}, "list.txt:2: the image on this line"),
        ({"data.yaml": NAMES + "train: a: b"}, "data.yaml:2: is not valid YAML"),
        ({"data.yaml": "names: [cat dog]\nnc: 2"}, "data.yaml:2: 'nc' is 2, but 'names' lists 1"),
        ({"data.yaml": "names:\n  cat: 0"}, "data.yaml:2: 'cat' is not a class index"),
        ({"data.yaml": "names:\n  0: cat\n  0: dog"}, "data.yaml:3: class 0 is named twice"),
        ({"data.yaml": "names: []"}, "'names' lists no classes"),
        ({"a.yaml": NAMES, "b.yaml": NAMES}, "both a.yaml and b.yaml"),
        ({"classes.txt": "cat\n\ndog"}, "classes.txt:2: this line is blank"),
    ],
)
def test_outside_a_check_a_fault_raises(tmp_path, files, message):
    write(tmp_path, files | with_labels(["images/a.jpg"]))
    with pytest.raises(haltwise.HaltwiseError, match=message):
        list(YoloFolder().read(tmp_path, REQUEST))


def test_other_folders_are_not_recognised(tmp_path):
    write(tmp_path, {"classes.txt": "cat", "a.jpg": "", "a.xml": "<annotation/>", "run.yaml": "class_names: [a]"})
    assert not any(YoloFolder().recognises(path, REQUEST) for path in (tmp_path, *tmp_path.iterdir()))
