from collections import Counter
from dataclasses import replace
from functools import partial

import pytest

import haltwise
from annotated import REQUEST, only_problem, read_with, splits, write
from haltwise_detection.targets import Box, Objects
from haltwise_detection.voc import VocFolder

read = partial(read_with, VocFolder())


FRAME = "<bndbox><xmin>1</xmin><ymin>2.5</ymin><xmax>30</xmax><ymax>20</ymax></bndbox>"


def voc(name="cat", filename="stale.jpg"):
    return f"<annotation><filename>{filename}</filename><object><name>{name}</name>{FRAME}</object></annotation>"


def standard(names, top="", **lists):
    files = {f"{top}ImageSets/Main/{name}.txt": text for name, text in lists.items()}
    for name in names:
        files |= {f"{top}Annotations/{name}.xml": voc(name), f"{top}JPEGImages/{name}.jpg": ""}
    return files


def test_objects(tmp_path):
    text = f"""<annotation><size><width>40</width><height>30</height></size>
    <object><part><name>hand</name>{FRAME.replace("30", "9")}</part><name> cafe\u0301\xa0noir </name>{FRAME}</object>
    <object><name>007</name><difficult>1</difficult>{FRAME}</object></annotation>"""
    empty = "<annotation><size><width>0</width><height>0</height></size></annotation>"
    write(tmp_path, {"a.xml": text, "a.JPG": "", "b.XML": empty, "b.png": "", "c.jpg": ""})
    write(tmp_path, {"._a.jpg": "", "__MACOSX/a.xml": "", "notes.txt": "", "x.wav": "", "pom.xml": "<project/>"})
    (a, b, c), errors, notices = read(tmp_path)
    file, corners = tmp_path / "a.xml", (1, 2.5, 30, 20)
    boxes = Box(corners, "café noir", None, False, f"{file}:2"), Box(corners, "007", None, False, f"{file}:3", True)
    assert a == haltwise.Example(tmp_path / "a.JPG", Objects(boxes, declared_size=(40, 30)), str(file))
    assert b.target == c.target == Objects(())
    causes = ["c.jpg: an image with no XML file", "the rest: <part>.", "not used: notes.txt, pom.xml, x.wav."]
    assert not errors and all(cause in notice for cause, notice in zip(causes, notices, strict=True))


LAYOUTS = {
    "no image sets": {"Annotations/a.xml": ("JPEGImages/a.jpg", None)},
    "nested": {"VOCdevkit/VOC2007/Annotations/a.xml": ("VOCdevkit/VOC2007/JPEGImages/a.jpg", None)},
    "labelimg": {"a.xml": ("a.jpg", None), "train_station/a.xml": ("train_station/a.jpg", None)},
    "any folders": {"drawn/a.xml": ("photos/a.jpg", None)},
    "roboflow": {"train/a.xml": ("train/a.jpg", "train"), "valid/a.xml": ("valid/a.jpg", "validation")},
    "split inside": {
        "annotations/train/a.xml": ("images/train/a.jpg", "train"),
        "annotations/test/a.xml": ("images/test/a.jpg", "test"),
    },
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_layouts(tmp_path, layout):
    for file, (image, _) in layout.items():
        write(tmp_path, {file: voc(image), image: "", "SegmentationClass/a.png": ""})
    examples, *problems = read(tmp_path)
    assert splits(examples, tmp_path) == dict(layout.values())
    assert "SegmentationClass" in only_problem(problems, 1)
    assert all(each.source == tmp_path / each.target.boxes[0].label for each in examples)


@pytest.mark.parametrize(
    ("lists", "expected", "notices"),
    [
        ({"train": "a", "val": "b", "test": "c", "trainval": "a\nb"}, "train validation test", 0),
        ({"train": "a", "val": "b", "trainval": "a\nb\nc"}, "train validation train", 0),
        ({"trainval": "a\r\nb\r\n", "test": "c.jpg", "cat_train": "a -1"}, "train train test", 1),
        ({"train": "a", "trainval": "a\nb", "test": r"D:\voc\JPEGImages\c.jpg"}, "train validation test", 0),
        ({"val": "b"}, "None validation None", 0),
        ({"train": "a\nb", "val": "b"}, "train train", 2),
    ],
)
def test_image_sets(tmp_path, lists, expected, notices):
    write(tmp_path, standard("abc", "VOCdevkit/VOC2007/", **lists))
    examples, errors, told = read(tmp_path)
    assert " ".join(str(split) for _, split in sorted(splits(examples, tmp_path).items())) == expected
    assert (errors, len(told)) == ([], notices)


def test_two_years_keep_their_own_lists(tmp_path):
    write(tmp_path, standard("ab", "VOC2007/", train="a", test="b") | standard("a", "VOC2012/", val="a"))
    assert Counter(each.split for each in read(tmp_path)[0]) == {"train": 1, "test": 1, "validation": 1}


@pytest.mark.parametrize(
    ("given", "names"), [("ImageSets/Main/val.txt", "b"), ("Annotations/a.xml", "a"), ("Annotations", "ab")]
)
def test_a_part_given_directly_has_no_split(tmp_path, given, names):
    write(tmp_path, standard("ab", train="a", val="b"))
    assert splits(read(tmp_path / given)[0], tmp_path) == {f"JPEGImages/{name}.jpg": None for name in names}


def test_filename_only_settles_what_the_stem_leaves_open(tmp_path):
    files = {"a.xml": voc("a", "b.jpg"), "b.xml": voc("b", "b.png"), "1.xml": voc("c", r"C:\x\c.jpg")}
    write(tmp_path, files | {"0.xml": voc("lost", "a.jpg")} | dict.fromkeys(["a.jpg", "b.jpg", "b.png", "c.jpg"], ""))
    examples, errors, notices = read(tmp_path)
    labels = {each.source.name: [box.label for box in each.target.boxes] for each in examples}
    assert (labels, errors) == ({"a.jpg": ["a"], "b.jpg": [], "b.png": ["b"], "c.jpg": ["c"]}, [])
    assert "0.xml: an XML file with no image" in notices[0]


def test_unlabelled_test_split_serves_only_for_prediction(tmp_path):
    write(tmp_path, {"train/a.xml": voc(), "train/a.jpg": "", "test/b.jpg": "", "preview.png": ""})
    examples, errors, notices = read(tmp_path)
    assert (splits(examples, tmp_path), errors, len(notices)) == ({"train/a.jpg": "train"}, [], 2)
    examples, *_ = read(tmp_path, replace(REQUEST, needs_targets=False))
    assert splits(examples, tmp_path) == {"train/a.jpg": "train", "test/b.jpg": "test"}


@pytest.mark.parametrize(
    ("declared", "actual", "name"),
    [("GBK", "gbk", "猫"), ("ISO-8859-2", "latin2", "łoś"), ("UTF-16", "utf-16", "猫"), ("utf-16", "utf-8", "猫")],
)
def test_declared_encoding(tmp_path, declared, actual, name):
    write(
        tmp_path, {"a.xml": f'\n<?xml version="1.0" encoding="{declared}"?>\n{voc(name)}'.encode(actual), "a.jpg": ""}
    )
    (box,) = read(tmp_path)[0][0].target.boxes
    assert (box.label, box.where) == (name, f"{tmp_path / 'a.xml'}:3")


def test_every_fault_is_reported_with_its_line(tmp_path):
    faults = {
        "a": ("<annotation>\n<object>\n</annotation>", "a.xml:3: is not valid XML"),
        "b": ('\n<!DOCTYPE a [<!ENTITY x "cat">]>' + voc("&x;"), "b.xml:2: it uses an XML entity"),
        "c": ("\n" + voc().replace("2.5", "2,5"), "c.xml:2: a coordinate is not a number"),
        "d": (voc(""), "d.xml:1: an <object> has no <name>"),
        "e": (voc().replace(FRAME, ""), "e.xml:1: this object has 0 <bndbox>"),
        "f": ("<annotations/>", "f.xml:1: begins with <annotations>"),
        "g": ('<?xml version="1.0" encoding="odd"?>' + voc(), "g.xml: cannot be read in its declared encoding"),
        "h": ("", "h.xml:1: is not valid XML"),
    }
    write(tmp_path, standard(faults, train="\n".join([*faults, "gone"])))
    write(tmp_path, {f"Annotations/{name}.xml": text for name, (text, _) in faults.items()})
    causes = ["train.txt:9: no image has the name", *(cause for _, cause in faults.values())]
    for cause, error in zip(causes, read(tmp_path)[1], strict=True):
        assert cause in error


def test_no_other_file_is_read_through_an_entity_or_a_dtd(tmp_path):
    write(tmp_path, {"name.txt": "secret", "own.dtd": '<!ENTITY x "secret">'})
    heads = [f'[<!ENTITY x SYSTEM "{tmp_path / "name.txt"}">]', f'SYSTEM "{tmp_path / "own.dtd"}"']
    for index, head in enumerate(heads):
        write(tmp_path, {f"{index}.xml": f"<!DOCTYPE annotation {head}>{voc('&x;')}", f"{index}.jpg": ""})
    examples, errors, _ = read(tmp_path)
    assert (examples, len(errors), "secret" in str(errors)) == ([], 2, False)


def test_namespaces_capitals_comments_and_cdata_change_nothing(tmp_path):
    text = (
        voc("<![CDATA[c]]>a<!-- x -->t").replace("<annotation>", '<annotation xmlns="urn:x">').replace("xmin", "XMin")
    )
    write(tmp_path, {"a.xml": text, "a.jpg": ""})
    (box,) = read(tmp_path)[0][0].target.boxes
    assert (box.label, box.corners) == ("cat", (1, 2.5, 30, 20))


def test_annotations_with_no_images_fail(tmp_path):
    write(tmp_path, {"Annotations/a.xml": voc()})
    with pytest.raises(haltwise.HaltwiseError, match=r"a\.xml: its image was not found"):
        list(VocFolder().read(tmp_path, REQUEST))


def test_a_list_of_the_classes_declares_them(tmp_path):
    write(tmp_path, standard("a") | {"labelmap.txt": "# label:color_rgb:parts:actions\na:1,2,3::\nowl:4,5,6::\n"})
    (example,), *problems = read(tmp_path)
    assert (example.target.declared_labels, problems) == ({"a", "owl"}, [[], []])


def test_a_link_back_up_is_not_followed(tmp_path):
    write(tmp_path, standard("a"))
    (tmp_path / "JPEGImages/loop").symlink_to(tmp_path)
    assert len(read(tmp_path)[0]) == 1


def test_other_folders_are_not_recognised(tmp_path):
    write(tmp_path, {"cat/a.jpg": "", "annotations.xml": "<annotations><image/></annotations>"})
    assert not any(VocFolder().recognises(path, REQUEST) for path in (tmp_path, *tmp_path.rglob("*")))


def test_bccd(real_data):
    examples, errors, notices = read(real_data / "bccd")
    assert Counter(each.split for each in examples) == {"train": 205, "validation": 87, "test": 72}
    assert sum(len(each.target.boxes) for each in examples) == 4888
    assert (errors, [notice.rpartition(": ")[2] for notice in notices]) == ([], ["<truncated> (1,131)."])
