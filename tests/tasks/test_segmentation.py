import json
import random

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from PIL import ImageFilter
from pycocotools import mask as coco_mask
from sklearn.metrics import jaccard_score

import haltwise
import haltwise_runtime
import toys
from haltwise.cli import main
from haltwise_detection.outlines import coco_outline
from haltwise_detection.segmentation.head import MaskHead
from haltwise_runtime.cli import main as runtime_main
from haltwise_runtime.masks import Mask, at_shape
from painted import HEIGHT, NAMES, WIDTH, painting, write_paintings

TINY = {"core.dim": 32, "encoder.strides": [2, 2], "encoder.width": 16, "modality.segment_px": 8}
COLOURS = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)


def read(folder, **overrides):
    """The classes, and each training image's mask as the task has it."""
    prepared = toys.prepare(folder, TINY | {"data.test_share": 0} | overrides, "segment")
    found = zip(prepared.train.examples, prepared.train.targets, strict=True)
    return prepared.loaded.states["task"]["labels"], {int(e.source.stem): truth.classes for e, truth in found}


def with_palette(mask, colours=COLOURS):
    (image := PIL.Image.fromarray(mask)).putpalette(colours.tobytes())
    return image


def painted_layer(mask):
    return PIL.Image.fromarray(np.dstack([COLOURS[mask] | 9 * (mask == 0)[..., None], 255 * (mask > 0)]).astype("u1"))


LABEL_MAP = "# label:color_rgb:parts:actions\nbackground:0,0,0::\nred:128,0,0::\ngreen:0,128,0::\n"
FORMS = {
    "grey": (PIL.Image.fromarray, "masks/{}.png", {"classes.txt": "background\r\nred\r\ngreen\r\n"}, NAMES),
    "16 bits": (lambda mask: PIL.Image.fromarray(mask.astype(np.uint16)), "labels/{}.tif", {}, ["0", "1", "2"]),
    "grey as RGB": (lambda mask: PIL.Image.fromarray(mask).convert("RGB"), "gt/{}.PNG", {}, ["0", "1", "2"]),
    "palette": (with_palette, "SegmentationClass/{}.png", {}, ["0", "1", "2"]),
    "optimised": (lambda mask: with_palette(2 - mask, np.uint8([2, 1, 0]).repeat(3)), "masks/{}.png", {}, list("012")),
    "CVAT": (lambda mask: PIL.Image.fromarray(COLOURS[mask]), "masks/{}.png", {"labelmap.txt": LABEL_MAP}, NAMES),
    "shuffled": (lambda m: with_palette(2 - m, COLOURS[::-1]), "masks/{}.png", {"labelmap.txt": LABEL_MAP}, NAMES),
    "layer": (painted_layer, "masks/{}.png", {"class_dict.csv": "name,r,g,b\nbackground,0,0,0\nred,128,0,0\n"
                                              "green, 0, 128, 0"}, NAMES),
    "spreadsheet": (painted_layer, "masks/{}.png", {"class_dict.csv": "Classes\nB;Name;R;G;Note\n0;background;0.0;0;x\n"
                                                    ";;;;\n0;red;128;0;\n0;green;0;128;"}, NAMES),
    "Roboflow": (PIL.Image.fromarray, "images/{}_mask.png",
                 {"images/_classes.csv": "Pixel Value, Class\n0, background\n1, red\n2, green"}, NAMES),
}  # fmt: skip


@pytest.mark.parametrize("form", FORMS)
def test_a_mask_reads_alike_however_it_was_saved(tmp_path, form):
    as_image, pattern, files, names = FORMS[form]
    write_paintings(tmp_path, 12, as_image, pattern)
    for name, text in files.items():
        (tmp_path / name).write_bytes(text.encode())
    labels, masks = read(tmp_path)
    assert (labels, len(masks)) == (names, 11)
    assert all((mask == painting(index)[1]).all() for index, mask in masks.items())


def test_255_is_a_class_of_two_and_else_does_not_count(tmp_path):
    write_paintings(tmp_path / "two", 12, lambda mask: PIL.Image.fromarray(mask > 0))
    assert read(tmp_path / "two")[0] == ["0", "255"]
    (tmp_path / "two/classes.txt").write_text("road\nhole")
    labels, masks = read(tmp_path / "two")
    assert labels == ["road", "hole"]
    assert all((mask == (painting(index)[1] > 0)).all() for index, mask in masks.items())
    write_paintings(
        tmp_path / "void", 12, lambda mask: PIL.Image.fromarray(np.where(np.tri(*mask.shape, -20), 255, mask))
    )
    labels, masks = read(tmp_path / "void")
    assert (labels, {int(each[-1, 0]) for each in masks.values()}) == (["0", "1", "2"], {255})
    assert read(tmp_path / "void", **{"task.ignore": None})[0] == ["0", "1", "2", "255"]


def smoothed(mask):
    return PIL.Image.fromarray(255 * np.uint8(mask > 0)).filter(ImageFilter.BoxBlur(0.3))


def in_alpha(mask):
    return PIL.Image.fromarray(np.dstack([0 * mask] * 3 + [255 * np.uint8(mask > 0)]))


@pytest.mark.parametrize(
    ("as_image", "wanted"),
    [
        (lambda mask: PIL.Image.fromarray(np.uint8([0, 128, 255])[mask]), ["0", "128", "255"]),
        (lambda mask: PIL.Image.fromarray(np.uint8([[0] * 3, [255, 0, 0], [255] * 3])[mask]), ["0", "255", "#ff0000"]),
        (lambda mask: PIL.Image.fromarray(np.uint8(mask > 0) * np.uint8([1, 255])[mask.sum() % 2]), ["0", "1"]),
        (
            lambda mask: with_palette(mask % (2 + int(mask.sum()) % 2), np.uint8([0] * 3 + [255] * 4 + [0] * 2)),
            list("012"),
        ),
        (smoothed, ["0", "255"]),
        (in_alpha, ["0", "255"]),
    ],
)
def test_white_is_no_void_and_blur_is_no_class(tmp_path, as_image, wanted):
    labels, masks = read(write_paintings(tmp_path, 12, as_image))
    assert (labels, any(255 in each for each in masks.values())) == (wanted, as_image is smoothed)


def test_a_list_of_classes_must_fit_and_any_of_them_can_be_ignored(tmp_path):
    (write_paintings(tmp_path, 12) / "classes.txt").write_text("red\ngreen")
    with pytest.raises(
        haltwise.HaltwiseError, match=r"value 2, which the list of classes lacks\. By that list, 0 is 'red'"
    ):
        read(tmp_path)
    (tmp_path / "classes.txt").write_text("unlabelled\nred\ngreen")
    assert [read(tmp_path, **{"task.ignore": each})[0] for each in (0, "unlabelled")] == [["red", "green"]] * 2


def test_a_table_of_classes_with_a_broken_row_is_not_read_as_names(tmp_path):
    write_paintings(tmp_path, 12)
    (tmp_path / "class_dict.csv").write_text("name,r,g,b\nbackground,0,0,0\nred,n/a,0,0\ngreen,0,128,0")
    with pytest.raises(haltwise.HaltwiseError, match="'red,n/a,0,0' is not like the others"):
        read(tmp_path)


@pytest.mark.parametrize("pattern", ["ground_truth/mask_{}.png", "a/b/gt/{}_L.png", "images/{}.png_mask.png"])
def test_a_mask_finds_its_image_in_a_folder_named_after_masks(tmp_path, pattern):
    write_paintings(tmp_path / "face_mask", 12, pattern=pattern)
    assert all((mask == painting(index)[1]).all() for index, mask in read(tmp_path)[1].items())


def corners(mask, label):
    (y0, x0), (y1, x1) = np.argwhere(mask == label).min(axis=0), np.argwhere(mask == label).max(axis=0) + 1
    return np.array([(x0, y0), (x1, y0), (x1, y1), (x0, y1)], float)


def as_runs(mask, label):
    return (found := coco_mask.encode(np.asfortranarray(mask == label))) | {"counts": found["counts"].decode()}


@pytest.mark.parametrize("outline", [lambda *given: [corners(*given).ravel().tolist()], as_runs, None])
def test_outlines_give_the_masks_that_they_were_made_from(tmp_path, outline):
    write_paintings(tmp_path, 12, None)
    objects = [(index, label, painting(index)[1]) for index in range(12) for label in (1, 2)]
    if outline:
        lists = {"images": [{"id": each, "file_name": f"{each}.png"} for each in range(12)]}
        lists["categories"] = [{"id": each, "name": NAMES[each]} for each in (1, 2)]
        lists["annotations"] = [{"image_id": n, "category_id": k, "segmentation": outline(m, k)} for n, k, m in objects]
        (tmp_path / "instances.json").write_text(json.dumps(lists))
    else:
        (tmp_path / "classes.txt").write_text("red\ngreen")
        for index, label, mask in objects:
            with (tmp_path / f"images/{index}.txt").open("a") as file:
                print(label - 1, *(corners(mask, label) / (WIDTH, HEIGHT)).ravel(), file=file)
    labels, masks = read(tmp_path)
    assert labels == ["background", "green", "red"]
    assert all((np.array(labels)[mask] == np.array(NAMES)[painting(n)[1]]).all() for n, mask in masks.items())


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays(bool, st.tuples(st.integers(1, 70), st.integers(1, 70))))
def test_run_lengths_are_read_as_pycocotools_writes_them(mask):
    assert (coco_outline(as_runs(mask, True)).filled() == mask).all()


@pytest.mark.parametrize(
    "given", [{"size": [2, 2], "counts": "9999"}, {"counts": [4]}, [[1, 2, 3]], "a", [[1e999] * 6]]
)
def test_a_broken_outline_is_refused(given):
    with pytest.raises(haltwise.HaltwiseError, match="neither lists of x and y"):
        coco_outline(given)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda path: PIL.Image.new("L", (HEIGHT, WIDTH)).save(path), "24x32, perhaps drawn before its EXIF rotation"),
        (lambda path: PIL.Image.new("L", (WIDTH, HEIGHT)).save(path, "jpeg"), "is a JPEG"),
        (lambda path: path.write_bytes(path.read_bytes()[:50]), "3.png cannot be read"),
        (lambda path: PIL.Image.fromarray(painting(0)[0]).save(path), "its edges were smoothed"),
        (lambda path: with_palette(painting(3)[1], COLOURS[::-1]).save(path), "other colours than an earlier"),
    ],
)
def test_a_bad_mask_is_named_with_its_cause(tmp_path, spoil, message):
    write_paintings(tmp_path, 12, with_palette)
    spoil(tmp_path / "masks/3.png")
    with pytest.raises(haltwise.HaltwiseError, match=message):
        read(tmp_path)


def test_splits_come_from_folders_and_an_image_without_a_mask_is_left_out(tmp_path):
    for split, pattern in (("train", "../train_labels/{}.png"), ("val", "../val_masks/{}.png")):
        write_paintings(tmp_path / split, 6, pattern=pattern)
    (tmp_path / "val_masks/2.png").unlink()
    with pytest.warns(haltwise.Notice, match="with no mask"):
        prepared = toys.prepare(tmp_path, TINY | {"data.test_share": 0}, "segment")
    assert [{e.source.parts[-3] for e in each.examples} for each in (prepared.train, prepared.validation)] == [
        {"train"},
        {"val"},
    ]
    assert len(prepared.validation) == 5


@pytest.fixture(scope="module")
def prepared():
    items = [
        dict(zip(("image", "mask"), painting(each), strict=True)) if each % 2 else painting(each) for each in range(20)
    ]
    return toys.prepare(items, TINY | {"modality.colour": 0}, "segment")


def test_augmentation_moves_a_mask_with_its_image(prepared):
    task, store, unknown = prepared.loaded.task, prepared.train, 0
    random.seed(0)
    for index, target in enumerate(store.targets):
        sample = prepared.loaded.modality.augment(task.attach(target, store[index]))
        wanted, (red, green, _) = task.encode(target, sample), sample.values.int().permute(2, 0, 1)
        seen = (red - green > 100) + 2 * (green - red > 100)
        assert (seen == wanted)[wanted >= 0].float().mean() > 0.96
        assert not sample.values[wanted < 0].any()
        unknown += int((wanted < 0).sum())
    assert unknown


def test_miou_is_scikit_learns(prepared):
    task, targets = prepared.loaded.task, prepared.train.targets
    answers = [task.as_answer(each) for each in targets[1:] + targets[:1]]
    true, given = (np.ravel([each["mask"] for each in side]) for side in (map(task.as_answer, targets), answers))
    wanted, metrics = jaccard_score(true, given, average=None), task.metrics(answers, targets)
    assert [metrics["miou"], metrics["iou/2"]] == pytest.approx([wanted.mean(), wanted[2]])
    assert task.resampler(answers, targets)(range(len(targets))) == pytest.approx(wanted.mean())
    assert task.confusion_counts(answers, targets)["1", "0"] == np.count_nonzero((true == 1) & (given == 0))


def test_a_cell_learns_the_pixel_in_its_middle_and_class_tokens_learn_nothing():
    head, positions = MaskHead(4, 3, cells=2), torch.tensor([[[-1000.0, 0], [0, 0], [0, 1]]])
    tokens = haltwise.Tokens(
        torch.randn(1, 3, 4), torch.zeros(1, 3, dtype=bool), torch.zeros(1, 3).long(), positions, 4
    )
    readout = haltwise.Core(haltwise.CoreOptions(dim=4, heads=1))(tokens)
    (mask := torch.zeros(4, 6, dtype=torch.short))[3, 5] = 2
    assert head._wanted(head(readout), [mask]).flatten(2).tolist() == [[[-1] * 4, [0] * 4, [0, -1, 2, -1]]]
    assert head.marked_tokens(readout, [mask]).tolist() == [[False, False, True]]


def test_a_mask_is_scaled_as_pillow_scales_it():
    classes = painting(0)[1]
    wanted = np.asarray(PIL.Image.fromarray(classes).resize((101, 77), PIL.Image.Resampling.NEAREST))
    assert (np.array(Mask(classes, (77, 101)).tolist()) == wanted).all()
    assert (at_shape(wanted.tolist(), classes.shape) == classes).all()


@pytest.mark.slow
def test_from_masks_to_an_export_that_writes_masks(tmp_path, capsys):
    write_paintings(tmp_path / "data", 60)
    overrides = TINY | {"trainer.max_epochs": 8, "trainer.max_time": None, "trace.curves": False, "core.max_steps": 2}
    model = haltwise.train("segment", tmp_path / "data", tmp_path / "model", overrides=overrides, device="cpu")
    pixels, wanted = (each.repeat(3, axis=0).repeat(3, axis=1) for each in painting(99))
    PIL.Image.fromarray(pixels).save(photo := tmp_path / "photo.png")
    (found,) = model.predict([photo])
    assert jaccard_score(wanted.ravel(), np.ravel(found.mask), average="macro") > 0.8
    assert json.loads(json.dumps(vars(found)))["labels"] == ["0", "1", "2"]

    haltwise.export(model, tmp_path / "export")
    assert np.mean(np.array(haltwise_runtime.load(tmp_path / "export").predict([photo])[0].mask) == found.mask) > 0.999
    for run, name in ((main, "model"), (runtime_main, "export")):
        assert run(["predict", str(tmp_path / name), str(photo), "--format", "png", "--out", str(tmp_path)]) == 0
    assert (np.asarray(PIL.Image.open(tmp_path / "photo-2.png")) == found.mask).all()
    assert (np.asarray(PIL.Image.open(photo)) == pixels).all()
    assert main(["predict", str(tmp_path / "model"), str(photo), "--format", "png"]) == 1
    assert "needs --out" in capsys.readouterr().err

    haltwise.evaluate(model, tmp_path / "data", report=tmp_path / "errors.html")
    assert (tmp_path / "errors.html").read_text().count("with its label") == 6
