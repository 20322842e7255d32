"""A dense head: every token is a few cells, and every cell proposes a class and a box."""

import math
from collections.abc import Sequence
from typing import final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

import haltwise
from haltwise_detection.losses import Proposals, Truth, aligned_iou, detection_loss

_PRIOR = 0.01  # Nearly every cell is background; starting there keeps the first losses small.
_LARGEST_LOG = 6.0


@final
class DenseHead(haltwise.Head):
    doubt_count = 2

    def __init__(self, dim: int, classes: int, *, cells: int) -> None:
        super().__init__()
        self.cells, self.classes = cells, classes
        self.scores = nn.Linear(dim, cells**2 * classes)
        self.shapes = nn.Linear(dim, cells**2 * 4)
        nn.init.constant_(self.scores.bias, -math.log(1 / _PRIOR - 1))
        nn.init.normal_(self.scores.weight, std=0.01)
        nn.init.normal_(self.shapes.weight, std=0.01)
        nn.init.zeros_(self.shapes.bias)
        within = (torch.arange(cells) + 0.5) / cells
        self.within: Tensor
        self.register_buffer("within", torch.cartesian_prod(within, within).flip(1), persistent=False)

    def forward(self, readout: haltwise.Readout) -> Proposals:
        batch, stride = readout.values.shape[0], readout.stride
        centres = (readout.positions.flip(2)[:, :, None] + self.within).flatten(1, 2) * stride  # x, y
        offsets, logs = self.shapes(readout.values).float().view(batch, -1, 2, 2).unbind(dim=2)
        middles, halves = centres + offsets * stride, logs.clamp(max=_LARGEST_LOG).exp() * stride
        return Proposals(
            logits=self.scores(readout.values).float().view(batch, -1, self.classes),
            boxes=torch.cat([middles - halves, middles + halves], dim=2),
            centres=centres,
            is_padding=readout.is_padding.repeat_interleave(self.cells**2, dim=1),
            cell_size=stride / self.cells,
        )

    def loss(self, output: Proposals, targets: Sequence[Truth]) -> Float[Tensor, " batch"]:
        return detection_loss(output, targets)

    def marked_tokens(self, readout: haltwise.Readout, targets: Sequence[Truth]) -> Bool[Tensor, "batch token"]:
        """Those that a box touches, or comes within half a cell of."""
        middles, reach = (readout.positions.flip(2) + 0.5) * readout.stride, (1 + 1 / self.cells) * readout.stride / 2
        boxes = pad_sequence([each.boxes for each in targets], True, -math.inf).to(middles.device)[:, None]
        is_near = (middles[:, :, None] > boxes[..., :2] - reach) & (middles[:, :, None] < boxes[..., 2:] + reach)
        return (is_near.all(dim=3) & (boxes[..., 2:] > boxes[..., :2]).all(dim=3)).any(dim=2)

    def doubts(self, tokens: Float[Tensor, "*token dim"]) -> Float[Tensor, "*token doubt"]:
        """The token's best score, and how near its least settled score is to a half."""
        scores = self.scores(tokens).float().sigmoid()
        return torch.stack([scores.amax(dim=-1), 4 * (scores * (1 - scores)).amax(dim=-1)], dim=-1)

    def beliefs(self, values: Float[Tensor, "*row dim"]) -> Float[Tensor, "*row choice option"]:
        yes = self.scores(values).float().sigmoid()
        return torch.stack([1 - yes, yes], dim=-1)

    def adequacy(self, early: haltwise.Readout, final: haltwise.Readout) -> haltwise.Adequacy:
        """Falls with how far each cell's score will still move, and its box, in so far as the cell sees an object."""
        now, last = self.forward(early), self.forward(final)
        scores, last_scores = now.logits.sigmoid(), last.logits.sigmoid()
        stake = torch.maximum(scores, last_scores).amax(dim=2)
        harm = stake * ((scores - last_scores).abs().amax(dim=2) + stake * (1 - aligned_iou(now.boxes, last.boxes)[0]))
        by_token = F.max_pool1d(harm[:, None], self.cells**2).transpose(1, 2)
        worst = final.segment_sums(by_token**4)[..., 0] ** 0.25  # Nearly the greatest.
        segments = (1 - 2 * worst).clamp(min=0)
        return haltwise.Adequacy(segments, segments.amin(dim=1))
