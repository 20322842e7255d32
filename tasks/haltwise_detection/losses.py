"""Which cells answer for which object, and what their mistakes cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor

_CELLS_AN_OBJECT = 9
_BOX_WEIGHT = 2.0
_FAR = 1e9


@final
@dataclass(frozen=True)
class Proposals:
    """In the places of the sample: its pixels after scaling."""

    logits: Float[Tensor, "batch cell label"]
    boxes: Float[Tensor, "batch cell 4"]
    centres: Float[Tensor, "batch cell 2"]
    is_padding: Bool[Tensor, "batch cell"]
    cell_size: float


@final
@dataclass(frozen=True)
class Truth:
    """One image's objects, in the places of the sample. Inside an ignored box, its class is neither right nor wrong."""

    boxes: Float[Tensor, "box 4"]
    labels: Int[Tensor, " box"]
    is_ignored: Bool[Tensor, " box"]


def detection_loss(proposals: Proposals, truths: Sequence[Truth]) -> Float[Tensor, " batch"]:
    """GIoU for boxes, and quality focal loss (Li et al. 2020), under which a score learns its box's overlap."""
    logits, device = proposals.logits, proposals.logits.device
    counts = logits.new_zeros(len(truths))
    is_counted = ~proposals.is_padding[..., None].expand_as(logits)
    matches = []
    for image, truth in enumerate(truths):
        boxes, labels, is_ignored = truth.boxes.to(device), truth.labels.to(device), truth.is_ignored.to(device)
        centres = proposals.centres[image].masked_fill(proposals.is_padding[image, :, None], _FAR)
        cells, objects = assign(centres, boxes[~is_ignored], proposals.cell_size)
        matches.append(
            (torch.full_like(cells, image), cells, boxes[~is_ignored][objects], labels[~is_ignored][objects])
        )
        counts[image] = len(cells)
        if truth.is_ignored.any():
            is_inside = ((centres[:, None] >= boxes[is_ignored, :2]) & (centres[:, None] <= boxes[is_ignored, 2:])).all(
                2
            )
            inside, region = is_inside.nonzero(as_tuple=True)
            is_counted[image, inside, labels[is_ignored][region]] = False
    images, cells, boxes, labels = map(torch.cat, zip(*matches, strict=True))
    is_counted[images, cells, labels] = True

    overlap, general = aligned_iou(proposals.boxes[images, cells], boxes)
    wanted = torch.zeros_like(logits).index_put_((images, cells, labels), overlap.detach())
    focal = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * (logits.sigmoid() - wanted).square()
    totals = (focal * is_counted).sum(dim=(1, 2)).index_add(0, images, _BOX_WEIGHT * (1 - general))
    return totals / counts.clamp(min=_CELLS_AN_OBJECT)


def assign(
    centres: Float[Tensor, "cell 2"], boxes: Float[Tensor, "box 4"], cell_size: float
) -> tuple[Int[Tensor, " match"], Int[Tensor, " match"]]:
    """Cells and their objects. Each object asks for the cells nearest its middle, and the nearest object wins a cell.

    Cells must lie in the box, or else next to its middle, so that an object smaller than a cell has some too.
    """
    if len(boxes) == 0:
        return (nothing := boxes.new_zeros(0, dtype=torch.long)), nothing
    middles, halves = (boxes[:, 2:] + boxes[:, :2]) / 2, (boxes[:, 2:] - boxes[:, :2]) / 2
    distances, cells = torch.cdist(middles, centres, compute_mode="donot_use_mm_for_euclid_dist").topk(
        min(_CELLS_AN_OBJECT, len(centres)), dim=1, largest=False
    )
    is_near = ((centres[cells] - middles[:, None]).abs() <= halves.clamp(min=cell_size)[:, None]).all(dim=2)
    claims = boxes.new_full((len(boxes), len(centres)), _FAR).scatter_(1, cells, distances.masked_fill(~is_near, _FAR))
    nearest, objects = claims.min(dim=0)
    (matched,) = (nearest < _FAR).nonzero(as_tuple=True)
    return matched, objects[matched]


def aligned_iou(first: Float[Tensor, "*box 4"], second: Float[Tensor, "*box 4"]) -> tuple[Tensor, Tensor]:
    """The IoU and the generalised IoU of each pair. torchvision's IoU is of every box against every other."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        width, height = (high - low).clamp(min=0).unbind(dim=-1)
        return width * height

    (low, high), (other_low, other_high) = first.split(2, dim=-1), second.split(2, dim=-1)
    shared = area(torch.maximum(low, other_low), torch.minimum(high, other_high))
    union = (area(low, high) + area(other_low, other_high) - shared).clamp(min=1e-6)
    hull = area(torch.minimum(low, other_low), torch.maximum(high, other_high)).clamp(min=1e-6)
    return shared / union, shared / union - (hull - union) / hull
