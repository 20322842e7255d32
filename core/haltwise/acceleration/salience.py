"""Fits a probe for each step, which tells from a token's read-out how much the answer hangs on that token."""

import time
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.head import leads_of
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.indexing import to_device
from haltwise.model.state import State
from haltwise.progress import tracked

_FLOOR = 0.05  # Of an input's mean salience. Differences far below it would only distract the fit.
_RIDGE = 0.01


def fit_salience(loaded: LoadedModel, batches: Sequence[Sequence[Sample]], seconds: float) -> None:
    """A ridge regression on the log of the answer's gradient, within each input.

    A class token's attention would need no fitting, but in a ViT's first layers it says little of what will matter.
    """
    core, deadline = loaded.network.core, time.monotonic() + seconds
    assert core.salience is not None
    steps, dim = core.salience.shape
    products = core.zeros(steps, dim, dim + 1)
    for samples in tracked(batches, "Finding what matters"):
        start, states, gradients = _gradients(loaded.network, Batch.of(samples).to(loaded.device))
        active = start.active
        with torch.no_grad():
            is_member = to_device(start.layout.inputs[active.is_free] == active.running[:, None], products).float()
            means, is_free = (
                is_member / is_member.sum(dim=1, keepdim=True).clamp(min=1),
                to_device(active.is_free, products),
            )
            for product, rows, gradient in zip(products, states, gradients, strict=True):
                sizes = (gradient.norm(dim=1) * rows.std(dim=1))[is_free, None]
                logs = (sizes / (is_member.T @ (means @ sizes)).clamp(min=1e-30) + _FLOOR).log()
                table = torch.cat([core.read_out(rows[is_free]), logs], dim=1)
                table = table - is_member.T @ (means @ table)
                product += table[:, :dim].T @ table
        if time.monotonic() > deadline:
            break
    for probe, product in zip(core.salience, products, strict=True):
        ridge = (_RIDGE * product.diagonal().mean() + 1e-9) * torch.eye(dim, device=product.device)
        probe.copy_(torch.linalg.solve(product[:, :dim] + ridge, product[:, dim]))


@torch.enable_grad()
def _gradients(network: Network, batch: Batch) -> tuple[State, list[Tensor], tuple[Tensor, ...]]:
    """Of the answer's lead, or of a random direction of the read-out, by the rows after each step before the cap."""
    tokens, core, head = network.encoder(batch), network.core, network.head
    state = start = core.start(replace(tokens, values=tokens.values.detach().requires_grad_()))
    states = []
    while not (state := core.step(state)).is_done:
        states.append(state.rows)
    pooled = core.finish(state).pooled()
    answer = pooled * torch.randn_like(pooled) if head.beliefs(pooled) is None else leads_of(head, pooled)
    return start, states, torch.autograd.grad(answer.sum(), states)
