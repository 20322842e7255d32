import json
from dataclasses import replace
from functools import partial

import pytest

import haltwise
from annotated import REQUEST, only_problem, read_with, splits, write
from haltwise_detection.coco import CocoFiles
from haltwise_detection.targets import Box, Objects, Unlabelled

read = partial(read_with, CocoFiles())


def coco(*names, **changes):
    content = {
        "images": [{"id": index, "file_name": name} for index, name in enumerate(names or ["a.jpg"])],
        "annotations": [{"id": 9, "image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    return json.dumps({key: value for key, value in (content | changes).items() if value is not None})


SAMPLE = """{"info": {"note": "images: [{"},
"annotations": [
  {"image_id": "x", "category_id": 90, "bbox": [1, 2, 3.5, 4], "iscrowd": 1, "segmentation": {"counts": "a"}},
  {"image_id": "x", "category_id": 0.0,
   "bbox": ["5", 6, 0, 2]}],
"images": [
  {"id": "x", "file_name": "a.jpg", "width": 40, "height": 30},
  {"id": 7.0, "file_name": "b.jpg", "width": 0, "height": 0}],
"categories": [{"id": 90, "name": " cafe\u0301 "}, {"id": 0, "name": "007"}]}
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_one_file(tmp_path, encoding):
    write(tmp_path, {"val.json": SAMPLE.replace("\n", "\r\n").encode(encoding), "a.jpg": "", "b.jpg": ""})
    file = tmp_path / "val.json"
    boxes = (
        Box((1, 2, 4.5, 6), "café", 90, True, f"{file}, annotations[0]"),
        Box((5, 6, 5, 8), "007", 0, False, f"{file}, annotations[1]"),
    )
    first = Objects(boxes, declared_size=(40, 30))
    expected = [
        haltwise.Example(tmp_path / "a.jpg", first, f"{file}, images[0] ('a.jpg')", id="x"),
        haltwise.Example(tmp_path / "b.jpg", Objects(()), f"{file}, images[1] ('b.jpg')", id=7),
    ]
    assert read(file)[:2] == (expected, [])
    assert type(read(file)[0][1].id) is int


LAYOUTS = {
    "official": (
        ["annotations/instances_train2017.json", "annotations/instances_val2017.json"],
        {"train2017/a.jpg": "train", "val2017/a.jpg": "validation"},
    ),
    "official under images": (
        ["annotations/instances_train2017.json", "annotations/instances_val2017.json"],
        {"images/train2017/a.jpg": "train", "images/val2017/a.jpg": "validation"},
    ),
    "roboflow": (
        [f"{name}/_annotations.coco.json" for name in ("train", "valid", "test")],
        {"train/a.jpg": "train", "valid/a.jpg": "validation", "test/a.jpg": "test"},
    ),
    "beside images": (["train.json"], {"images/a.jpg": "train"}),
    "val or valid": (["train.json", "val.json"], {"train/images/a.jpg": "train", "valid/images/a.jpg": "validation"}),
    "cvat": (["annotations/instances_default.json"], {"images/a.jpg": None}),
    "cvat project": (["annotations/instances_default.json"], {"images/default/a.jpg": None}),
    "label studio": (["result.json"], {"images/A.JPG": None}),
    "fiftyone": (["labels.json"], {"data/a.jpg": None}),
    "fiftyone zoo": (["validation/labels.json"], {"validation/data/a.jpg": "validation"}),
}


@pytest.mark.parametrize(("files", "images"), LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, files, images):
    others = ["annotations/captions_val2017.json", "annotations/person_keypoints_val2017.json", "._train.json"]
    write(tmp_path, dict.fromkeys(files + others, coco()) | dict.fromkeys(images, "") | {"notes.json": "{}"})
    examples, *problems = read(tmp_path)
    assert splits(examples, tmp_path) == images
    assert "captions_val2017.json" in only_problem(problems, 3)
    alone, *_ = read(tmp_path / files[0])
    assert splits(alone, tmp_path) == {next(iter(images)): None}


def test_one_splits_folder_has_no_split(tmp_path, monkeypatch):
    write(tmp_path, {"valid/val.json": coco(), "valid/a.jpg": ""})
    monkeypatch.chdir(tmp_path / "valid")
    assert splits(read(type(tmp_path)())[0], tmp_path) == {"valid/a.jpg": None}


@pytest.mark.parametrize("name", [r"C:\work\images\x\a.jpg", r"x\a.jpg", "/gone/x/a.jpg", "../../up/x/a.jpg"])
def test_paths_from_other_machines(tmp_path, name):
    write(tmp_path, {"result.json": coco(name), "images/x/a.jpg": "", "images/a.jpg": ""})
    assert splits(read(tmp_path)[0], tmp_path) == {"images/x/a.jpg": None}


def test_every_fault_is_reported_with_its_record(tmp_path):
    text = """{"images": [{"id": 1, "file_name": "a.jpg"},
    {"id": 1, "file_name": "b.jpg"},
    {"id": 2, "file_name": "gone.jpg"}],
    "categories": [{"id": 1, "name": "cat"}], "annotations": [
    {"image_id": 5, "category_id": 1, "bbox": [1, 2, 3, 4]},
    {"image_id": 1, "category_id": 6, "bbox": [1, 2, 3, 4]},
    {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3]},
    {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, NaN]},
    {"image_id": 1, "category_id": 1},
    {"category_id": 1, "bbox": [1, 2, 3, 4]},
    {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "iscrowd": "maybe"},
    null,
    {"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4]}]}"""
    write(tmp_path, {"x.json": text, "a.jpg": "", "b.jpg": ""})
    (example,), errors, _ = read(tmp_path)
    causes = {
        "images[1] ('b.jpg')": "an earlier record of this list has the same id",
        "images[2] ('gone.jpg')": "the image is not in",
        "annotations[0]": "no image has its 'image_id'",
        "annotations[1]": "no category has the id 6",
        "annotations[2]": "its 'bbox' is not four numbers",
        "annotations[3]": "its 'bbox' is not four numbers",
        "annotations[4]": "its 'bbox' is missing",
        "annotations[5]": "its 'image_id' is missing",
        "annotations[6]": "its 'iscrowd' is 'maybe'",
        "annotations[7]": "this record is not an object",
    }
    assert len(errors) == len(causes)
    assert all(any(f"x.json, {record}: {cause}" in error for error in errors) for record, cause in causes.items())
    assert len(example.target.boxes) == 1


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"x.json": coco(categories=[])}, r"x.json, annotations\[0\] \(id 9\): no category has the id 1"),
        ({"x.json": SAMPLE.replace("30},", "30}")}, "x.json:8: is not valid COCO JSON"),
        ({"x.json": "// Exported\n" + SAMPLE}, "x.json:1: is not valid COCO JSON"),
        ({"x.json": SAMPLE[:-30]}, "x.json:9: is not valid COCO JSON"),
        ({"x.json": coco(categories=None)}, "has no 'categories' list"),
        ({"x.json": coco(annotations=None)}, "has no 'annotations' list"),
        ({"x.json": coco("b.jpg", "c.jpg")}, "none of its 2 images"),
        ({"x.json": coco("x/a.jpg", "y/a.jpg")}, "leads to the same file"),
        ({"x.json": coco()[:-1] + ', "images": []}'}, "two 'images' lists"),
        ({"x.json": coco(categories={})}, "'categories' is not a list"),
        ({"train.json": coco(), "train_small.json": coco()}, "could be the train split"),
    ],
)
def test_outside_a_check_a_fault_raises(tmp_path, files, message):
    write(tmp_path, files | {"a.jpg": ""})
    with pytest.raises(haltwise.HaltwiseError, match=message):
        list(CocoFiles().read(tmp_path, REQUEST))


def test_unlabelled_test_file_serves_only_for_prediction(tmp_path):
    unlabelled = coco("b.jpg", annotations=None, categories=None)
    write(tmp_path, {"train.json": coco(), "image_info_test.json": unlabelled, "a.jpg": "", "b.jpg": ""})
    examples, errors, (notice,) = read(tmp_path)
    assert (splits(examples, tmp_path), errors) == ({"a.jpg": "train"}, [])
    assert "image_info_test.json: a file of images with no 'annotations'" in notice
    (example,), errors, _ = read(tmp_path / "image_info_test.json", replace(REQUEST, needs_targets=False))
    assert (example.source.name, example.id, example.target, errors) == ("b.jpg", 0, Unlabelled({}), [])


def test_the_whole_is_passed_over_beside_its_splits(tmp_path):
    write(tmp_path, {"all.json": coco("a.jpg", "b.jpg"), "train.json": coco(), "a.jpg": "", "b.jpg": ""})
    examples, _, notices = read(tmp_path)
    assert splits(examples, tmp_path) == {"a.jpg": "train"}
    assert all(name in notice for name, notice in zip(("all.json", "b.jpg"), notices, strict=True))


def test_masks_key_points_and_attributes_get_one_notice_for_all_splits(tmp_path):
    plain = {"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4], "segmentation": [], "attributes": {"lit": False}}
    rich = plain | {"segmentation": [[1, 2, 3, 4, 5, 6]], "keypoints": [1, 2, 2], "attributes": {"lit": True}}
    files = {"train.json": coco(annotations=[plain, rich, rich]), "val.json": coco("b.jpg", annotations=[rich])}
    write(tmp_path, files | {"a.jpg": "", "b.jpg": "", "README.roboflow.txt": ""})
    _, errors, (notice,) = read(tmp_path)
    assert (errors, notice.endswith("'keypoints' (3), 'lit' (3), 'segmentation' (3).")) == ([], True)


@pytest.mark.parametrize(
    "text", [f"{coco()}\n{coco()}\n", '[{"image_id": 1}]', '{"a": ' * 9_999, "", b"\xff\x00\x01"], ids=len
)
def test_other_json_is_not_recognised(tmp_path, text):
    write(tmp_path, {"train.json": text})
    assert not CocoFiles().recognises(tmp_path, REQUEST)
    assert not CocoFiles().recognises(tmp_path / "train.json", REQUEST)


def test_detectrons_box_modes(tmp_path):
    def with_modes(*modes):
        boxes = [{"image_id": 0, "category_id": 1, "bbox": [1, 2, 3, 4], "bbox_mode": mode} for mode in modes]
        write(tmp_path, {"a.json": coco(annotations=boxes), "a.jpg": ""})
        return read(tmp_path / "a.json")

    assert [box.corners for box in with_modes(0, 1)[0][0].target.boxes] == [(1, 2, 3, 4), (1, 2, 4, 6)]
    assert "'bbox_mode' is 2" in str(with_modes(2)[1])
