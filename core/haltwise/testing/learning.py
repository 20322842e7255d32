"""Checks that a component can be trained."""

from functools import partial

import torch
from torch import Tensor, nn

from haltwise.testing.harness import STEPS, Fault, Harness, demand
from haltwise_runtime.running import infer

_MOST_UPDATES, _CHECK_INTERVAL = 300, 15
_FITTED_SHARE = 0.3  # Of the loss at the start.


def gradients(harness: Harness) -> None:
    network, kind = harness.loaded.network.train(), harness.entry.kind
    network.zero_grad()
    for progress in (0.0, 0.5, 1.0):
        loss = _loss(harness, progress)
        demand(
            loss.requires_grad,
            "the loss has no gradient. Remove .detach(), .item(), .numpy() and no_grad from its path.",
        )
        loss.backward()
    parts: dict[str, nn.Module] = {"encoder": network.encoder, "block": network.core.block, "head": network.head}
    own = {"modality": "encoder", "task": "head"}.get(kind, kind)
    for part, module in parts.items():
        moved = {name: weight.grad for name, weight in module.named_parameters() if weight.requires_grad}
        for name, gradient in moved.items():
            demand(
                gradient is None or gradient.isfinite().all(),
                f"the gradient of the {part}'s {name} is NaN or infinite. Keep sqrt, log and division away from 0, "
                "at padding too: masking a NaN afterwards does not mend its gradient.",
            )
            demand(
                gradient is not None or part != own,
                f"the {part}'s {name} gets no gradient. Use it without .detach(), or remove or freeze it.",
            )
        demand(
            not moved or any(each is not None and each.any() for each in moved.values()),
            f"no gradient reaches the {part}. Remove .detach(), rounding and no_grad between it and the loss.",
        )
    if kind == "objective" and harness.objective.trains_gate:
        demand(
            any(weight.grad is not None and weight.grad.any() for weight in network.gate.parameters()),
            "no gradient reaches the gate. Use network.gate in a loss, or set trains_gate = False.",
        )


def overfit(harness: Harness) -> None:
    task, network = harness.loaded.task, harness.loaded.network
    optimizer = torch.optim.Adam(network.parameters(), lr=3e-3)
    first_loss, first_metric = _quality(harness)
    for update in range(1, _MOST_UPDATES + 1):
        network.train().zero_grad()
        _loss(harness, update / _MOST_UPDATES).backward()
        nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        optimizer.step()
        if update % _CHECK_INTERVAL == 0:
            loss, metric = _quality(harness)
            if first_loss - loss >= (1 - _FITTED_SHARE) * abs(first_loss):
                break
    else:
        raise Fault(
            f"it cannot learn {len(harness.samples)} examples by heart: in {_MOST_UPDATES} updates the loss went from "
            f"{first_loss:.3g} to {loss:.3g}. Look for something that drops or drowns the input, such as values far "
            "from 1 in size, or a loss that does not compare the output with its target."
        )
    demand(
        metric >= first_metric if task.higher_is_better else metric <= first_metric,
        f"the loss fell, but {task.metric} went from {first_metric:.3g} to {metric:.3g}. "
        f"If that is better, set higher_is_better = {not task.higher_is_better}. If not, look at decode and metrics.",
    )


def _loss(harness: Harness, progress: float) -> Tensor:
    network, targets = harness.loaded.network, harness.encoded()
    losses = harness.objective.losses(network, network.tokens(harness.batch(), targets), targets, progress)
    return losses.task + losses.termination


def _quality(harness: Harness) -> tuple[float, float]:
    loaded, task = harness.loaded, harness.loaded.task
    loaded.network.eval()
    run = partial(loaded.run, targets=harness.targets)
    outcomes = infer(loaded, harness.samples, loaded.halting.fixed(STEPS), len(harness.samples), run)
    loss = sum(outcome.loss or 0 for outcome in outcomes) / len(outcomes)
    return loss, task.metrics([outcome.answer for outcome in outcomes], harness.targets)[task.metric]
