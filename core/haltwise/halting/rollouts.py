"""What the objectives have in common: the read-out after each step, and the gate and the loss for each segment."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from haltwise.interfaces.head import Head
from haltwise.interfaces.network import Network
from haltwise.interfaces.objective import Losses, Objective
from haltwise.model.gate import either
from haltwise.model.stopping import Scorer
from haltwise.model.tokens import Readout, Tokens


def unroll(network: Network, tokens: Tokens, rule: Scorer | None, thresholds: Tensor) -> list[Readout]:
    """The result after each step, up to the last that any segment took. A halted segment repeats its read-out."""
    state, readouts = network.core.start(tokens, threshold=thresholds), []
    while not state.is_done:
        state = network.core.step(state, rule)
        readouts.append(network.core.finish(state))
    return readouts


def exits_loss(network: Network, readouts: Sequence[Readout], targets: Sequence[Any], growth: float) -> Tensor:
    """The mean over the exits, each weighted by its step to the power of `growth`.

    An input that has halted repeats its answer, so its exit takes the weight of the steps that it skipped.
    """
    core, head = network.core.options, network.head
    exits = [head.loss(head(readout), targets).mean() for readout in readouts[core.min_steps - 1 :]]
    exits += exits[-1:] * (core.max_steps - len(readouts))
    weights = exits[0].new_tensor(range(core.min_steps, core.max_steps + 1)) ** growth
    return (torch.stack(exits) * weights).sum() / weights.sum()


def split_cross_entropy(logits: Tensor, adequate: Tensor, weights: Tensor) -> Float[Tensor, " 2"]:
    """The price of stopping too early, and of going on when the answer was adequate.

    The first joins the task loss and the second is the termination loss. At a weight of 1 they sum to binary
    cross-entropy, and the gate is a probability; a weight w multiplies the gate's odds of halting by w.
    """
    too_early = -(1 - adequate) * F.logsigmoid(-logits)
    too_late = -adequate * F.logsigmoid(logits)
    return torch.stack([(weights * too_early).sum(), (weights * too_late).sum()])


def draw_thresholds(tokens: Tokens, lowest: float, highest: float, full_share: float) -> Float[Tensor, " batch"]:
    """About `full_share` of the inputs get 1, and so run to the cap."""
    drawn = torch.empty(len(tokens.values)).uniform_(lowest, highest)
    return drawn.masked_fill(torch.rand(len(drawn)) < full_share, 1).to(tokens.values.device)


def token_shares(readout: Readout) -> Float[Tensor, "batch segment"]:
    """Each segment's share of its input's real tokens."""
    return readout.sizes / readout.sizes.sum(dim=1, keepdim=True)


def mean_over(values: Float[Tensor, " batch"], chosen: Bool[Tensor, " batch"]) -> Float[Tensor, ""]:
    return (values * chosen).sum() / chosen.sum().clamp(min=1)


def both_logits(
    network: Network, readout: Readout, step: int, *, teaches_core: bool = False
) -> tuple[Float[Tensor, "batch segment"], Float[Tensor, " batch"]]:
    """The logits of the segment gate and the input gate. Their gradient stays in the gate, unless it `teaches_core`."""
    (batch, count), head = readout.sizes.shape, network.head
    with torch.set_grad_enabled(teaches_core and torch.is_grad_enabled()):
        means = readout.segment_means().flatten(0, 1)
    with torch.no_grad():
        pooled = readout.pooled()
        doubts = readout.segment_sums(head.doubts(readout.values)) / readout.sizes.clamp(min=1)[..., None]
        signals, inputs = head.signals(pooled), torch.arange(batch, device=means.device).repeat_interleave(count)
    own, of_inputs = network.gate(means, inputs, pooled, step, signals, doubts.flatten(0, 1))
    return own.view(batch, count).float(), of_inputs.float()


def gate_logits(network: Network, readouts: Sequence[Readout]) -> Float[Tensor, "step batch segment"]:
    """What the stop rule saw after each of these steps, the first being step 1. Before `min_steps` the gate is shut."""
    steps = []
    for step, readout in enumerate(readouts, start=1):
        own, of_inputs = both_logits(network, readout, step)
        logits = either(own, of_inputs[:, None].expand_as(own), network.gates)
        steps.append(logits if step >= network.core.options.min_steps else torch.full_like(logits, -1e4))
    return torch.stack(steps)


@torch.enable_grad()
def segment_losses(
    head: Head, readouts: Sequence[Readout], targets: Sequence[Any]
) -> Float[Tensor, "step batch segment"]:
    """An input's loss at each step, as each of its segments bears it. It has no gradient.

    From one step to the next, a segment is charged with its own move times the mean of the loss's slopes at the two
    ends, over its share of the tokens. So the mean over an input's tokens is exactly that input's loss.
    """
    losses, slopes, was_training = [], [], head.training
    head.eval()
    for readout in readouts:
        values = readout.values.detach().requires_grad_()
        loss = head.loss(head(replace(readout, values=values)), targets)
        slopes.append(torch.autograd.grad(loss.sum(), values)[0].nan_to_num(0, 0, 0))
        losses.append(loss.detach().nan_to_num(0, 0, 0))  # Augmentation can leave CTC too few frames.
    head.train(was_training)
    final, shares = readouts[-1], token_shares(readouts[-1])
    charges = [torch.zeros_like(shares)]
    for step in range(1, len(readouts)):
        move = (readouts[step].values - readouts[step - 1].values).detach()
        change = (move * (slopes[step] + slopes[step - 1])).sum(dim=2, keepdim=True) / 2
        charges.append(charges[-1] + final.segment_sums(change)[..., 0])
    charged = torch.stack(charges)
    return torch.stack(losses)[..., None] + charged / shares.clamp(min=1e-9) - charged.sum(dim=2, keepdim=True)


@final
class Fixed(Objective):
    """No halting: every segment takes `core.max_steps` steps, and only the last is trained."""

    trains_gate = False

    def losses(self, network: Network, tokens: Tokens, targets: Sequence[Any], progress: float) -> Losses:
        return at_depths(network, tokens, targets, None)


def at_depths(network: Network, tokens: Tokens, targets: Sequence[Any], depths: Tensor | None) -> Losses:
    """Train one exit of each input, and no gate."""
    readout = network.core(tokens, max_steps=depths)
    task = network.head.loss(network.head(readout), targets).mean()
    return Losses(task, task.new_zeros(()), readout)
