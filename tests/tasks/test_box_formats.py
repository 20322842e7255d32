import json
import math
from contextlib import suppress
from xml.sax.saxutils import escape

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from annotated import read_with, write
from haltwise.data.problems import gathering
from haltwise_detection.coco import CocoFiles
from haltwise_detection.targets import in_pixels
from haltwise_detection.voc import VocFolder
from haltwise_detection.yolo import YoloFolder

REQUEST = haltwise.ReadRequest(
    target_kind="boxes",
    suffixes=frozenset({".jpg"}),
    is_inline=False,
    input_columns=(),
    target_columns=(),
    excerpt_columns=(),
)
NAMES = ["007", "no", "salt & pepper", "猫"]
WIDTH, HEIGHT = 200, 120
BOXES = st.tuples(st.integers(0, 3), st.integers(0, 100), st.integers(0, 60), st.integers(1, 100), st.integers(1, 60))


def write_all_formats(top, images):
    coco = {"images": [], "annotations": [], "categories": [{"id": i, "name": name} for i, name in enumerate(NAMES)]}
    for number, boxes in enumerate(images):
        coco["images"].append({"id": number, "file_name": f"{number}.jpg"})
        xml = rows = ""
        for label, x, y, width, height in boxes:
            coco["annotations"].append({"image_id": number, "category_id": label, "bbox": [x, y, width, height]})
            frame = f"<xmin>{x}</xmin><ymin>{y}</ymin><xmax>{x + width}</xmax><ymax>{y + height}</ymax>"
            xml += f"<object><name>{escape(NAMES[label])}</name><bndbox>{frame}</bndbox></object>"
            rows += f"{label} {(x + width / 2) / WIDTH} {(y + height / 2) / HEIGHT} {width / WIDTH} {height / HEIGHT}\n"
        (top / f"{number}.jpg").touch()
        (top / f"{number}.xml").write_text(f"<annotation>{xml}</annotation>", "utf-8")
        (top / f"{number}.txt").write_text(rows)
    (top / "coco.json").write_text(json.dumps(coco))
    (top / "data.yaml").write_text(f"names: [{', '.join(NAMES)}]", "utf-8")


@settings(max_examples=25)
@given(st.lists(st.lists(BOXES, max_size=4), min_size=1, max_size=4))
def test_the_same_objects_read_alike_in_every_format(tmp_path_factory, images):
    top = tmp_path_factory.mktemp("boxes")
    write_all_formats(top, images)
    expected = [
        (top / f"{number}.jpg", [(NAMES[label], pytest.approx((x, y, x + w, y + h))) for label, x, y, w, h in boxes])
        for number, boxes in enumerate(images)
    ]
    for reader in (CocoFiles(), VocFolder(), YoloFolder()):
        assert reader.recognises(top, REQUEST)
        found = [
            (each.source, [(box.label, box.corners) for box in in_pixels(each.target, WIDTH, HEIGHT).boxes])
            for each in reader.read(top, REQUEST)
        ]
        assert found == expected


@settings(max_examples=20)
@given(st.one_of(st.sampled_from([0, 90, 180, -90]), st.floats(-360, 360)))
def test_a_rotated_box_becomes_the_upright_one_round_its_corners(tmp_path_factory, degrees):
    points = (np.array([-40 - 5j, 40 - 5j, 40 + 5j, -40 + 5j]) * np.exp(1j * math.radians(degrees))) + (48 + 48j)
    expected = [points.real.min(), points.imag.min(), points.real.max(), points.imag.max()]
    cvat = "<bndbox><xmin>8</xmin><ymin>43</ymin><xmax>88</xmax><ymax>53</ymax></bndbox><attributes><attribute>"
    cvat += f"<name>rotation</name><value>{degrees}</value></attribute></attributes>"
    turned = f"<robndbox><cx>48</cx><cy>48</cy><w>80</w><h>10</h><angle>{math.radians(degrees)}</angle></robndbox>"
    xml = "".join(f"<object><name>rod</name>{frame}</object>" for frame in (cvat, turned))
    box = {"image_id": 1, "category_id": 1, "bbox": [8, 43, 80, 10], "attributes": {"rotation": degrees}}
    coco = {"images": [{"id": 1, "file_name": "a.jpg"}], "annotations": [box], "categories": [{"id": 1, "name": "rod"}]}
    top = tmp_path_factory.mktemp("turned")
    write(top, {"a.jpg": "", "a.xml": f"<annotation>{xml}</annotation>", "a.json": json.dumps(coco)})
    for reader, name, count in ((CocoFiles(), "a.json", 1), (VocFolder(), "a.xml", 2)):
        (example,), _, notices = read_with(reader, top / name)
        np.testing.assert_allclose([box.corners for box in example.target.boxes], [expected] * count, atol=1e-6)
        assert all("a rotated box" in notice for notice in notices)


@pytest.mark.parametrize("reader", [CocoFiles(), VocFolder()], ids=["coco", "voc"])
def test_a_wrong_declared_size_names_the_image(tmp_path, reader):
    write_all_formats(tmp_path, [[(0, 1, 1, 90, 9)]])
    for file, old, new in [
        ("coco.json", '"file_name"', '"width": 99, "height": 9, "file_name"'),
        ("0.xml", "<object>", "<size><width>99</width><height>9</height></size><object>"),
    ]:
        (tmp_path / file).write_text((tmp_path / file).read_text("utf-8").replace(old, new), "utf-8")
    (example,), *_ = read_with(reader, tmp_path)
    with pytest.raises(haltwise.HaltwiseError, match=r"0\.jpg: the image is 50x50"):
        in_pixels(example.target, 50, 50)
    with gathering(problems := {}):
        in_pixels(example.target, 200, 200)
    assert [each.where for each in problems] == [str(tmp_path / "0.jpg")]


@settings(max_examples=150)
@given(st.sampled_from(["coco.json", "0.xml", "0.txt", "data.yaml"]), st.data())
def test_a_damaged_annotation_file_gives_examples_or_problems_and_no_crash(tmp_path_factory, name, data):
    top = tmp_path_factory.mktemp("damaged")
    write_all_formats(top, [[(0, 1, 2, 30, 40), (3, 5, 6, 70, 8)]])
    text = (top / name).read_text("utf-8")
    start = data.draw(st.integers(0, len(text)))
    piece = data.draw(
        st.sampled_from(["", "null", "[]", "{}", "1e999", "-", "\0", "<a/>", "&x;", " 7 .5", '"', "9" * 400])
    )
    (top / name).write_text(text[:start] + piece + text[start + data.draw(st.integers(0, 12)) :], "utf-8")
    reader = {"coco.json": CocoFiles, "0.xml": VocFolder}.get(name, YoloFolder)()
    with suppress(haltwise.HaltwiseError), gathering({}):
        for example in reader.read(top, REQUEST):
            assert all(box.label and np.isfinite(box.corners).all() for box in example.target.boxes)


def test_priorities_are_distinct():
    assert CocoFiles.priority > YoloFolder.priority > VocFolder.priority > 10
