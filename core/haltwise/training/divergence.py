"""Stops a run, in all of its processes, before a number that is not finite reaches the weights."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor, nn

from haltwise.data.loading import RankBatch
from haltwise.training.checkpoint import Position
from haltwise.training.preparation import Prepared
from haltwise.training.process_group import ProcessGroup, SharedError

_SHOWN = 8


def check_loss(loss: Tensor, stream: Prepared, rank_batch: RankBatch, group: ProcessGroup, position: Position) -> None:
    is_finite = bool(loss.isfinite())
    if group.sums([not is_finite])[0]:
        value = next(each for each in group.gather(None if is_finite else loss.item()) if each is not None)
        _stop(f"the loss is {value}", stream, rank_batch, group, position)


def check_gradients(
    model: nn.Module, stream: Prepared, rank_batch: RankBatch, group: ProcessGroup, position: Position
) -> None:
    """They have been averaged, so every process sees the same."""
    if not nn.utils.get_total_norm([each.grad for each in model.parameters() if each.grad is not None]).isfinite():
        _stop("the gradient is not finite", stream, rank_batch, group, position)


def _stop(what: str, stream: Prepared, rank_batch: RankBatch, group: ProcessGroup, position: Position) -> NoReturn:
    everyones = group.gather((rank_batch.indices, _culprits(stream, rank_batch)))
    batch, culprits = (sorted({index for each in everyones for index in each[part]}) for part in (0, 1))
    lower = "lower optimizer.lr and optimizer.matrix_lr, or use trainer.precision=32, and pass --resume"
    if 0 < len(culprits) < len(batch):
        who, way_out = f"It comes from {_named(stream, culprits)}", f"Mend that data and start again; or {lower}"
    else:
        who, way_out = f"The batch held {_named(stream, batch)}", lower.capitalize()
    raise SharedError(
        f"{what} at update {position.updates + 1}, so training stopped. {who}. The last checkpoint is kept. {way_out}."
    )


def _culprits(stream: Prepared, rank_batch: RankBatch) -> list[int]:
    """The examples whose own loss, at full depth, is not finite."""
    network = stream.loaded.network
    with torch.no_grad():
        tokens = network.tokens(rank_batch.batch, rank_batch.targets)
        losses = network.head.loss(network.head(network.core(tokens)), rank_batch.targets)
    return [
        index for index, is_finite in zip(rank_batch.indices, losses.isfinite().tolist(), strict=True) if not is_finite
    ]


def _named(stream: Prepared, indices: Sequence[int]) -> str:
    more = f" and {len(indices) - _SHOWN} more" if indices[_SHOWN:] else ""
    return ", ".join(stream.train.examples[index].where for index in indices[:_SHOWN]) + more
