"""Fits the exits, the drift and the gate to a frozen model's own answers, on states that are computed once."""

import math
import random
import time
from collections.abc import Callable, Iterable, Sequence
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from haltwise.halting.rollouts import both_logits
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.head import Head, leads_of, probabilities_of
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.exits import Exit
from haltwise.model.indexing import take
from haltwise.model.state import State
from haltwise.model.tokens import Readout
from haltwise.progress import tracked
from haltwise_runtime.errors import notice

_CACHE_BYTES = 1 << 30
_EPOCHS, _FEWEST_UPDATES, _MOST_UPDATES = 6, 200, 1500
_LOOKS = 10  # At the rows that are kept aside, to stop an exit before it overfits.
_GATE_UPDATES = 600
_CUT_SHORT = 0.25  # Of the updates that were planned.
_LR = 3e-3
_SURE_LEAD, _FEWEST_ROWS = 5, 500
_Loss = Callable[[Tensor, Tensor | slice], Tensor]  # Of what a layer gives for some of its rows.


class Trajectory(NamedTuple):
    """A batch at full depth: its state before the first step, and its rows after each, in half precision."""

    start: State
    rows: list[Tensor]

    def after(self, step: int) -> State:
        steps = np.full_like(self.start.steps, step)
        return self.start._replace(rows=self.rows[step - 1].float(), steps=steps, step=step)


@torch.no_grad()
def cache_states(loaded: LoadedModel, batches: Sequence[Sequence[Sample]]) -> list[Trajectory]:
    """For as many batches as the cache holds."""
    network, found, room = loaded.network, list[Trajectory](), _CACHE_BYTES
    for samples in tracked(batches, "Running the model"):
        tokens = network.encoder(Batch.of(samples).to(loaded.device))
        rows, start = [each.bfloat16() for each in network.core.trajectory(tokens)], network.core.start(tokens)
        layout = start.layout.select(np.ones(len(samples), np.bool_))  # Without the encoder's values.
        found.append(Trajectory(start._replace(active=start.active.of(layout), rows=rows[0], injected=None), rows))
        if (room := room - sum(each.nbytes for each in rows)) < 0:
            break
    return found


def fit_exits(loaded: LoadedModel, trajectories: Sequence[Trajectory], seconds: float) -> None:
    """Each learns to give the head what the last step does. The last first, in case time runs short."""
    network = loaded.network
    exits, cap, deadline = network.core.exits, network.core.options.max_steps, time.monotonic() + seconds
    head, final = network.head, _given_to_exit(network, trajectories, cap)
    loss = _logit_loss(head, final) if network.core.matcher else _exit_loss(head, final, loaded.task.labels_places)
    for step in tracked(range(len(exits.steps), 0, -1), "Fitting the exits"):
        rows, share = _given_to_exit(network, trajectories, step), (deadline - time.monotonic()) / step
        _fit(exits.layers[step - 1], rows, loss, share)


@torch.no_grad()
def _given_to_exit(network: Network, trajectories: Sequence[Trajectory], step: int) -> Tensor:
    core, parts = network.core, []
    for each in trajectories:
        active, reads = each.start.active, core.read_out(each.rows[step - 1].float())
        is_pooled, every = core.options.exits == "pooled", np.arange(len(reads))
        parts.append(each.start.accumulator.pooled(active, reads, every, None) if is_pooled else active.own_rows(reads))
    return torch.cat(parts)


def _exit_loss(head: Head, final: Tensor, are_tags: bool) -> _Loss:
    """Tags are all in the probabilities. A box is not, and a pooled exit has too few rows to learn from them alone."""
    with torch.no_grad():
        wanted, distance = head.beliefs(final), _distance_from(final)
    if wanted is None:
        return distance

    def loss(given: Tensor, chosen: Tensor | slice) -> Tensor:
        nats = F.kl_div(probabilities_of(head, given).clamp(min=1e-12).log(), wanted[chosen], reduction="batchmean")
        return nats if are_tags else nats + distance(given, chosen)

    return loss


def _logit_loss(head: Head, final: Tensor) -> _Loss:
    """On the numbers that the head gives the gate. Made to copy a whole read-out, an exit blurs what matchers need."""
    measure = head.signals if head.is_pooled else head.doubts
    distance = _distance_from(measure(final).detach())
    return lambda given, chosen: distance(measure(given), chosen)


def _distance_from(wanted: Tensor) -> _Loss:
    spread = wanted.var(dim=0, correction=0).mean() + 1e-12
    return lambda given, chosen: F.mse_loss(given, wanted[chosen]) / spread


def fit_drift(network: Network, trajectories: Sequence[Trajectory], seconds: float) -> None:
    """Each learns where a token would be by its step, from the state in which that token first became sure."""
    core, deadline = network.core, time.monotonic() + seconds
    if not core.drift.steps or network.head.beliefs(core.zeros(1, core.options.dim)) is None:
        return

    def states(step: int) -> Tensor:
        return torch.cat(
            [take(each.rows[step - 1], each.start.active.is_free.nonzero()[0]) for each in trajectories]
        ).float()

    halted, is_halted = states(1), None
    for step, layer in enumerate(tracked(core.drift.layers, "Fitting the halted tokens' keys"), start=1):
        with torch.no_grad():
            rows = states(step)
            is_sure = leads_of(network.head, core.exits.at(step)(core.read_out(rows))) > _SURE_LEAD
            halted = rows if is_halted is None else torch.where(is_halted[:, None], halted, rows)
            is_halted = is_sure if is_halted is None else is_halted | is_sure
        if is_halted.sum() >= _FEWEST_ROWS:
            share = (deadline - time.monotonic()) / (len(core.drift.steps) + 1 - step)
            _fit(layer, halted[is_halted], _distance_from(states(step + 1)[is_halted]), share)


def _fit(layer: Exit, rows: Tensor, loss: _Loss, seconds: float) -> None:
    """It keeps the weights that did best on the last tenth of the rows."""
    count = len(rows) - max(1, len(rows) // 10)
    size = min(max(count // 10, 16), 128)
    updates = min(max(_EPOCHS * count // size, _FEWEST_UPDATES), _MOST_UPDATES)
    layer.standardise(rows)
    best, aside = (math.inf, layer.state_dict()), slice(count, None)
    batches = (torch.randint(count, (size,), device=rows.device) for _ in range(updates))
    for update in descend(list(layer.parameters()), (loss(layer(rows[n]), n) for n in batches), updates, seconds):
        if update % (updates // _LOOKS) == 0 or update == updates:
            with torch.no_grad():
                if (found := float(loss(layer(rows[aside]), aside))) < best[0]:
                    best = found, deepcopy(layer.state_dict())
    layer.load_state_dict(best[1])


def fit_gate(network: Network, trajectories: Sequence[Trajectory], seconds: float) -> None:
    """It learns the head's adequacy, as under the supervised objective."""
    cap, generator = network.core.options.max_steps, random.Random(0)

    @torch.no_grad()
    def readout(trajectory: Trajectory, step: int) -> Readout:
        return network.core.finish(trajectory.after(step))

    def loss(trajectory: Trajectory, step: int) -> Tensor:
        early = readout(trajectory, step)
        with torch.no_grad():
            adequacy = network.head.adequacy(early, readout(trajectory, cap))
        (own, of_inputs), is_real = both_logits(network, early, step), early.sizes > 0
        if network.gates == "input":
            return F.binary_cross_entropy_with_logits(of_inputs, adequacy.inputs)
        return F.binary_cross_entropy_with_logits(own[is_real], adequacy.segments[is_real])

    losses = (loss(generator.choice(trajectories), generator.randrange(1, cap)) for _ in range(_GATE_UPDATES))
    for _ in descend(list(network.gate.parameters()), losses, _GATE_UPDATES, seconds):
        pass


def descend(weights: list[nn.Parameter], losses: Iterable[Tensor], updates: int, seconds: float) -> Iterable[int]:
    """Yields each update's number, from 0, and `updates` at the end. The rate falls to 0 as updates or time run out."""
    optimizer, started = torch.optim.AdamW(weights, _LR, weight_decay=0.1, fused=True), time.monotonic()
    yield 0
    for update, loss in enumerate(losses, start=1):
        progress = max(update / updates, (time.monotonic() - started) / max(seconds, 1e-9))
        if progress >= 1:
            if update < _CUT_SHORT * updates:
                notice("fitting was cut short to keep to --max-time. A longer one may find a faster policy.")
            break
        optimizer.param_groups[0]["lr"] = _LR * min(20 * progress, 1 - progress)
        loss.backward(inputs=weights)
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        yield update
    yield updates
