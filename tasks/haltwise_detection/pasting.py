"""Copy-paste augmentation (Ghiasi et al. 2021), with boxes alone: an object comes with a margin of its surroundings."""

import random
from collections import defaultdict
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import box_area, box_iou, clip_boxes_to_image
from torchvision.transforms.v2.functional import resize

import haltwise
from haltwise_detection.targets import Objects

_MARGINS = (0.1, 0.7)  # As shares of the object's side. They vary, so that the seam does not give the box away.
_ZOOM = 1.7
_LARGEST_SHARE = 0.5  # Of the image's side.
_TRIES = 4
_LEAST_IN_VIEW = 0.7

Scene = tuple[Objects, haltwise.Sample]


def pasted(scene: Scene, donor: Scene) -> Scene:
    """With one of the donor's objects, where it covers no box. A scene with no room stays as it is."""
    (objects, sample), (their_objects, theirs) = scene, donor
    assert sample.boxes is not None
    assert theirs.boxes is not None
    by_class = defaultdict(list)
    for index, box in enumerate(their_objects.boxes):
        if not box.is_optional:
            by_class[box.label].append(index)
    if not by_class:
        return scene
    x0, y0, x1, y1 = _surroundings(theirs.boxes[random.choice(random.choice([*by_class.values()]))], theirs.values)
    height, width = sample.values.shape[:2]
    zoom = min(_ZOOM ** random.uniform(-1, 1), _LARGEST_SHARE * min(width / (x1 - x0), height / (y1 - y0)))
    columns, rows = max(1, round((x1 - x0) * zoom)), max(1, round((y1 - y0) * zoom))
    if (place := _free_place(sample.boxes, (height, width), (rows, columns))) is None:
        return scene

    (left, top), values = place, sample.values.clone()
    patch = resize(theirs.values[y0:y1, x0:x1].permute(2, 0, 1), [rows, columns])
    values[top : top + rows, left : left + columns] = patch.permute(1, 2, 0)
    whole = (theirs.boxes - torch.tensor([x0, y0] * 2)) * torch.tensor([columns / (x1 - x0), rows / (y1 - y0)] * 2)
    seen = clip_boxes_to_image(whole, (rows, columns))
    shares = box_area(seen) / box_area(whole)
    brought = (
        box if share >= _LEAST_IN_VIEW else replace(box, is_difficult=True)
        for box, share in zip(their_objects.boxes, shares.tolist(), strict=True)
        if share > 0
    )
    boxes = torch.cat([sample.boxes, seen[shares > 0] + torch.tensor([left, top] * 2)])
    return Objects((*objects.boxes, *brought)), replace(sample, values=values, boxes=boxes)


def _surroundings(box: Tensor, image: Tensor) -> list[int]:
    margins = (box[2:] - box[:2]).repeat(2) * torch.tensor([random.uniform(*_MARGINS) for _ in range(4)])
    region = torch.cat([(box[:2] - margins[:2]).floor(), (box[2:] + margins[2:]).ceil()])
    return [int(each) for each in clip_boxes_to_image(region, tuple(image.shape[:2]))]


def _free_place(boxes: Tensor, shape: tuple[int, int], size: tuple[int, int]) -> tuple[int, int] | None:
    for _ in range(_TRIES):
        top, left = (random.randint(0, whole - part) for whole, part in zip(shape, size, strict=True))
        if not box_iou(boxes.new_tensor([[left, top, left + size[1], top + size[0]]]), boxes).any():
            return left, top
    return None
