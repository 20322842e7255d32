"""Which cells answer for which object, and what their mistakes cost."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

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
    """GIoU for boxes, and quality focal loss (Li et al. 2020), under which a score learns its box's overlap.

    No shape depends on what matches, so a GPU never has to report back.
    """
    logits, (boxes, labels, is_object, is_ignored) = proposals.logits, _padded(truths, proposals.logits.device)
    centres = proposals.centres.masked_fill(proposals.is_padding[..., None], _FAR)
    cells, is_match = assign(centres, boxes, is_object, proposals.cell_size)
    chosen = torch.arange(len(truths), device=logits.device)[:, None, None], cells
    overlap, general = aligned_iou(proposals.boxes[chosen], boxes[:, :, None])
    places = (cells * logits.shape[2] + labels[..., None]).flatten(1)

    def spread(values: Float[Tensor, "batch box match"]) -> Float[Tensor, "batch cell label"]:
        return (
            torch.zeros_like(logits).flatten(1).scatter_add(1, places, (values * is_match).flatten(1)).view_as(logits)
        )

    wanted, is_counted = spread(overlap.detach()), ~proposals.is_padding[..., None]
    if any(each.is_ignored.any() for each in truths):
        is_inside = ((centres[:, None] >= boxes[:, :, None, :2]) & (centres[:, None] <= boxes[:, :, None, 2:])).all(3)
        is_of_class = labels[..., None] == torch.arange(logits.shape[2], device=logits.device)
        crowds = is_inside.float().mT @ (is_of_class & is_ignored[..., None]).float()
        is_counted = is_counted & ((crowds == 0) | (spread(torch.ones_like(overlap)) > 0))
    focal = F.binary_cross_entropy_with_logits(logits, wanted, reduction="none") * (logits.sigmoid() - wanted).square()
    totals = (focal * is_counted).sum(dim=(1, 2)) + _BOX_WEIGHT * ((1 - general) * is_match).sum(dim=(1, 2))
    return totals / is_match.sum(dim=(1, 2)).clamp(min=_CELLS_AN_OBJECT)


def _padded(truths: Sequence[Truth], device: torch.device) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """By image and box, in one upload: the boxes, their labels, and whether each is an object, or ignored."""
    rows = [torch.column_stack([each.boxes, each.labels, ~each.is_ignored, each.is_ignored]) for each in truths]
    table = F.pad(pad_sequence(rows, batch_first=True), (0, 0, 0, 1)).to(device)  # So that there is at least one.
    return table[..., :4], table[..., 4].long(), table[..., 5] > 0, table[..., 6] > 0


def assign(
    centres: Float[Tensor, "batch cell 2"],
    boxes: Float[Tensor, "batch box 4"],
    is_object: Bool[Tensor, "batch box"],
    cell_size: float,
) -> tuple[Int[Tensor, "batch box match"], Bool[Tensor, "batch box match"]]:
    """The cells nearest each object's middle, and which of them it gets. The nearest object wins a cell.

    Cells must lie in the box, or else next to its middle, so that an object smaller than a cell has some too.
    """
    middles, halves = (boxes[..., 2:] + boxes[..., :2]) / 2, (boxes[..., 2:] - boxes[..., :2]) / 2
    apart = torch.cdist(middles, centres, compute_mode="donot_use_mm_for_euclid_dist")
    distances, cells = apart.topk(min(_CELLS_AN_OBJECT, centres.shape[1]), dim=2, largest=False)
    images, own = (torch.arange(count, device=cells.device)[:, None] for count in cells.shape[:2])
    offsets = (centres[images[..., None], cells] - middles[:, :, None]).abs()
    is_near = (offsets <= halves.clamp(min=cell_size)[:, :, None]).all(dim=3) & is_object[..., None]
    owners = apart.fill_(_FAR).scatter_(2, cells, distances.masked_fill(~is_near, _FAR)).min(dim=1).indices
    return cells, is_near & (owners[images[..., None], cells] == own)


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
