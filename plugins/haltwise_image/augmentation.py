"""Random variations of an image, which move its boxes and its mask with it."""

import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch
from pydantic import Field
from torch import Tensor
from torchvision.transforms import v2
from torchvision.tv_tensors import BoundingBoxes, Mask

import haltwise

_F = v2.functional


class Augmentation(haltwise.Options):
    flip: bool = False
    """In training, mirror half of the images. Off, because it would change digits and letters."""
    flip_vertical: bool = False
    """In training, turn half upside down. For views from above, and microscopes."""
    shift: float = Field(default=0.06, ge=0, lt=0.5)
    """In training, move an image by up to this share of its side."""
    zoom: float = Field(default=0.0, ge=0, le=3)
    """In training, enlarge or shrink an image by a factor of up to 1 plus this."""
    colour: float = Field(default=0.0, ge=0, lt=1)
    """In training, change the contrast, and each channel's level, by up to this share."""
    erase: float = Field(default=0.0, ge=0, le=1)
    """In training, the chance that a rectangle is blanked."""


def augment(sample: haltwise.Sample, options: Augmentation) -> haltwise.Sample:
    """Uses torchvision's functions directly: on small images, its transform objects cost more than the model."""
    pixels, boxes = sample.values.permute(2, 0, 1), sample.boxes
    _, height, width = pixels.shape
    if boxes is not None:  # Unclamped, so that the task can tell how much of each is still in view.
        boxes = BoundingBoxes(boxes, format="XYXY", canvas_size=(height, width), clamping_mode=None)
    mask = None if sample.mask is None else Mask(sample.mask)
    for move in _moves(options, height, width):
        pixels, boxes, mask = move(pixels), None if boxes is None else move(boxes), None if mask is None else move(mask)
    if options.colour:
        pixels = _recolour(pixels, options.colour)
    if random.random() < options.erase:
        rows, columns = (random.randint(1, max(1, side // 2)) for side in (height, width))
        top, left = random.randint(0, height - rows), random.randint(0, width - columns)
        pixels = _F.erase_image(pixels, top, left, rows, columns, pixels.new_zeros(()))
    boxes, mask = (None if each is None else each.as_subclass(Tensor) for each in (boxes, mask))
    return replace(sample, values=pixels.permute(1, 2, 0), boxes=boxes, mask=mask)


def _moves(options: Augmentation, height: int, width: int) -> Iterator[Callable[[Tensor], Tensor]]:
    """Each takes an image, its boxes or its mask, and keeps the size. What comes into view from outside is black."""
    rows, columns = height, width
    if options.zoom:
        factor = (1 + options.zoom) ** random.uniform(-1, 1)
        rows, columns = max(1, round(height * factor)), max(1, round(width * factor))
        yield partial(_F.resize, size=[rows, columns])
    if options.zoom or options.shift:
        top, left = (_offset(new - old, round(options.shift * old)) for new, old in ((rows, height), (columns, width)))
        yield partial(_F.crop, top=top, left=left, height=height, width=width)
    if options.flip and random.random() < 0.5:
        yield _F.horizontal_flip
    if options.flip_vertical and random.random() < 0.5:
        yield _F.vertical_flip


def _offset(spare: int, reach: int) -> int:
    return random.randint(min(spare, 0) - reach, max(spare, 0) + reach)


def _recolour(pixels: Tensor, share: float) -> Tensor:
    contrast, brightness = (1 + random.uniform(-share, share) for _ in range(2))
    gains = [brightness * (1 + random.uniform(-share, share) / 3) for _ in pixels]
    levels = pixels.to(torch.float32, copy=True)
    levels = levels.lerp_(levels.mean(), 1 - contrast).mul_(levels.new_tensor(gains)[:, None, None])
    return levels if pixels.is_floating_point() else levels.clamp_(0, 255).to(pixels.dtype)
