"""Targets, augmentation, losses and mAP, without a trained model."""

import json
import random

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image as PILImage
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou, generalized_box_iou

import haltwise
from haltwise.data.problems import gathering
from haltwise_detection.losses import Proposals, Truth, aligned_iou, assign, detection_loss
from haltwise_detection.targets import Box, Objects, in_pixels
from haltwise_detection.task import Detection
from haltwise_image.modality import Image

IDS = {"cat": 0, "dog": 17, "猫": 5}


def detection():
    task = Detection(Detection.Options())
    task.restore({"labels": list(IDS), "label_ids": list(IDS.values())})
    return task


def random_case(seed):
    generator = random.Random(seed)

    def corners():
        x, y = generator.randint(0, 60), generator.randint(0, 60)
        return (x, y, x + generator.randint(10, 40), y + generator.randint(10, 40))

    targets, answers = [], []
    for index in range(6):
        count = generator.randint(0 if index else 1, 5)
        boxes = [
            Box(corners(), generator.choice(list(IDS)), None, index and generator.random() < 0.2) for _ in range(count)
        ]
        found = [([v + generator.randint(-3, 3) for v in box.corners], box.label) for box in boxes * 2]
        found = [*generator.sample(found, len(found) // 2), (list(corners()), generator.choice(list(IDS)))]
        targets.append(Objects(tuple(boxes)))
        scores = [round(generator.random(), 1) for _ in found]  # With ties.
        labels = [label for _, label in found]
        answers.append({"input": "", "boxes": [box for box, _ in found], "labels": labels, "scores": scores})
        answers[-1]["label_ids"] = [IDS[label] for label in labels]
    return answers, targets


def by_pycocotools(answers, targets):
    truth = COCO()
    boxes = [(image, box) for image, target in enumerate(targets) for box in target.boxes]
    truth.dataset = {
        "info": {},
        "images": [{"id": index} for index in range(len(targets))],
        "categories": [{"id": each} for each in IDS.values()],
        "annotations": [
            {"id": n, "image_id": image, "category_id": IDS[box.label], "iscrowd": int(box.is_crowd)}
            | {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0)}
            for n, (image, box) in enumerate(boxes, start=1)
            for x0, y0, x1, y1 in [box.corners]
        ],
    }
    truth.createIndex()
    examples = [haltwise.Example(None, None, "", id=index) for index in range(len(targets))]
    judge = COCOeval(truth, truth.loadRes(json.loads(detection().write("coco", examples, answers))), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    expected = {"map": judge.stats[0], "map50": judge.stats[1]}
    for index, label in enumerate(sorted(IDS, key=IDS.get)):
        if (precision := judge.eval["precision"][:, :, index, 0, -1]).min() >= 0:
            expected |= {f"map/{label}": precision.mean(), f"map50/{label}": precision[0].mean()}
    return expected


@settings(max_examples=30)
@given(st.integers(0, 10_000))
def test_map_is_pycocotools_overall_and_for_each_class(seed):
    answers, targets = random_case(seed)
    assert detection().metrics(answers, targets) == pytest.approx(by_pycocotools(answers, targets), abs=1e-9)


def test_a_draw_of_images_scores_as_those_images_would():
    answers, targets = random_case(3)
    for number, answer in enumerate(answers):  # Tied scores are ranked by image, and so would depend on the draw.
        answer["scores"] = [score + (number * 20 + rank) / 1e4 for rank, score in enumerate(answer["scores"])]
    drawn = [0, 0, 2, 5, 5, 5]
    expected = by_pycocotools([answers[index] for index in drawn], [targets[index] for index in drawn])["map50"]
    assert detection().resampler(answers, targets)(drawn) == pytest.approx(expected)


def test_a_difficult_object_excuses_only_the_detections_that_match_it():
    def map50(extra, **kind):
        target = Objects((Box((0, 0, 50, 50), "cat", **kind), Box((60, 60, 80, 80), "cat")))
        answer = {"boxes": [*extra, [60, 60, 80, 80]], "labels": ["cat"] * 3, "scores": [0.9, 0.8, 0.7]}
        return detection().metrics([answer], [target])["map50"]

    inside, matching = [[1, 1, 9, 9], [20, 20, 30, 30]], [[0, 0, 50, 50], [1, 1, 50, 50]]
    assert map50(inside, is_difficult=True) == pytest.approx(1 / 3)
    assert map50(inside, is_crowd=True) == map50(matching, is_difficult=True) == 1


def test_a_declared_class_with_no_training_box_counts_as_missed():
    task, sample = detection(), haltwise.Sample(torch.zeros(64, 64, 3), haltwise.tiles(64, 64, 16))
    with pytest.warns(haltwise.Notice, match="'owl' has no box in training"):
        target = task.check(Objects((Box((0, 0, 9, 9), "owl", 3), Box((20, 20, 40, 40), "dog", 17))), sample)
    assert task.encode(target, sample).labels.tolist() == [1]
    scores = task.metrics([{"boxes": [[20, 20, 40, 40]], "labels": ["dog"], "scores": [1]}], [target])
    assert (scores["map50"], scores["map50/owl"]) == (0.5, 0)
    for box in (Box((0, 0, 9, 9), "Dog", 3), Box((0, 0, 9, 9), "Hund", 17)):
        with pytest.raises(haltwise.HaltwiseError, match="a new class, or 'dog'"):
            task.check(Objects((box,)), sample)
    with pytest.warns(haltwise.Notice, match="'masks'"):
        task.check({"boxes": [], "labels": [], "masks": []}, sample)


def test_boxes_are_clipped_or_dropped_with_their_lines_and_their_neighbours_kept():
    corners = [(0.1, 0.2, 0.5, 0.6), (0.5, 0.5, 1.02, 1), (0.3, 0.3, 0.3, 0.9), (1.0, 0, 1.1, 1)]
    objects = Objects(tuple(Box(each, "cat", where=f"a:{line}") for line, each in enumerate(corners, 1)), True)
    with gathering(problems := {}):
        kept = in_pixels(objects, 200, 100).boxes
    assert [box.corners for box in kept] == [(20, 20, 100, 60), (100, 50, 200, 100)]
    assert [(each.where, each.cause.split()[-1]) for each in problems] == [
        ("a:2", "clipped."), ("a:3", "dropped."), ("a:4", "dropped."),
    ]  # fmt: skip


def test_boxes_for_another_size_are_refused_and_a_merely_wrong_size_is_noted():
    with pytest.raises(haltwise.HaltwiseError, match="before its EXIF rotation"):
        in_pixels(Objects((Box((120, 10, 190, 50), "cat"),), declared_size=(200, 100)), 100, 200)
    with pytest.warns(haltwise.Notice, match="size differs"):
        assert len(in_pixels(Objects((Box((10, 10, 50, 50), "cat"),), declared_size=(200, 100)), 100, 200).boxes) == 1


@settings(max_examples=40)
@given(st.integers(0, 10_000))
def test_augmentation_keeps_a_box_on_its_object(seed):
    pixels = np.zeros((150, 400, 3), np.uint8)
    pixels[30:90, 240:340] = 255
    options = {"size": 200, "keep_aspect": True, "flip": True, "flip_vertical": True, "zoom": 0.6, "shift": 0.2}
    modality, task = Image(Image.Options(**options)), detection()
    modality.restore(modality.fit([pixels]))
    sample = modality.read(PILImage.fromarray(pixels))
    target = task.check({"boxes": [[240, 30, 340, 90]], "labels": ["dog"]}, sample)
    random.seed(seed)
    varied = modality.augment(task.attach(target, sample))
    truth, (rows, columns) = task.encode(target, varied), (varied.values[..., 0] > 127).nonzero().T
    if len(rows):
        lit = [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]
        assert truth.boxes[0].tolist() == pytest.approx([each.item() for each in lit], abs=1)
    else:
        assert truth.is_ignored.tolist() == [True]


def test_aligned_overlaps_are_torchvisions():
    boxes = torch.rand(2, 20, 2, 2, generator=torch.Generator().manual_seed(0)).cumsum(dim=2).flatten(2)
    overlap, general = aligned_iou(*boxes)
    torch.testing.assert_close(overlap, box_iou(*boxes).diagonal())
    torch.testing.assert_close(general, generalized_box_iou(*boxes).diagonal())


CENTRES = torch.cartesian_prod(*[torch.arange(4.0, 32, 8)] * 2)


def test_tiny_objects_in_one_token_each_get_a_cell():
    boxes = torch.tensor([[[1.0, 1, 3, 3], [13, 1, 15, 3], [9, 13, 11, 15], [3, 3, 5, 5]]])
    (cells,), (is_match,) = assign(CENTRES[None], boxes, torch.tensor([[True, True, True, False]]), 8)
    owners = {tuple(CENTRES[cells[box, n]].tolist()): box for box, n in is_match.nonzero().tolist()}
    assert (owners[4, 4], owners[12, 4], owners[12, 12]) == (0, 1, 2)


def test_an_empty_image_costs_its_false_scores_except_in_a_crowd_of_that_class_and_in_padding():
    is_padding = torch.zeros(3, 16, dtype=torch.bool)
    is_padding[2, 12:] = True
    proposals = Proposals(torch.zeros(3, 16, 2), torch.zeros(3, 16, 4), CENTRES.expand(3, -1, -1), is_padding, 8)
    nothing = Truth(torch.zeros(0, 4), torch.zeros(0, dtype=torch.long), torch.zeros(0, dtype=torch.bool))
    crowd = Truth(torch.tensor([[0.0, 0, 16, 16]]), torch.tensor([1]), torch.tensor([True]))
    each_score = np.log(2) * 0.5**2 / 9
    assert detection_loss(proposals, [nothing, crowd, nothing]).tolist() == pytest.approx(
        each_score * np.array([32, 28, 24])
    )


def test_shares_where_pixels_are_due_are_refused():
    with pytest.raises(haltwise.HaltwiseError, match="look like shares"):
        in_pixels(Objects((Box((0.1, 0.2, 0.9, 1.0), "cat"),)), 200, 100)
