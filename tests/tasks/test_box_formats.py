import json
from xml.sax.saxutils import escape

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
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


def test_priorities_are_distinct():
    assert CocoFiles.priority > YoloFolder.priority > VocFolder.priority > 10
