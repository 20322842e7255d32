"""Muon for the hidden matrices and AdamW for all else, and the schedule of their rates."""

from collections.abc import Callable, Container, Iterable, Mapping
from typing import Any, final

import torch
from torch import Tensor, nn

from haltwise.config.schema import Optimizer
from haltwise.interfaces.network import Network

_SMALLEST_MATRIX = 16  # Thinner ones, such as a first convolution, have too few directions to even out.
_GATE_LR_FACTOR = 5.0  # The gate starts far from its answer, and chases labels that move.
_MOMENTUM = 0.95
_TIME_SLACK = 0.05


@final
class MuonAdamW(torch.optim.AdamW):
    """AdamW, but for groups marked `is_matrix`, whose momentum is orthogonalised (Muon, Jordan et al. 2024).

    torch and timm orthogonalise in bfloat16, which on most CPUs is slower than the rest of an update.
    """

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None if closure is None else closure()
        for group in self.param_groups:
            for weight in group["params"] if group.get("is_matrix") else ():
                if weight.grad is not None:
                    self._step_matrix(weight, weight.grad, group)
                    weight.grad = None  # So that AdamW passes it over.
        super().step()
        return loss

    def restore(self, states: Mapping[Any, Mapping[str, Tensor] | None]) -> None:
        """Each weight's moments. The settings stay ours, since a resumed run may have lowered its rates."""
        for group in self.param_groups:
            for weight in group["params"]:
                if (state := states.get(weight)) and ("momentum" in state) == bool(group.get("is_matrix")):
                    # A fused update reads a weight and its moments as flat memory, so they must be laid out alike.
                    own = {name: torch.empty_like(weight).copy_(each) for name, each in state.items() if name != "step"}
                    self.state[weight] = own | {"step": state["step"].to(weight.device if group["fused"] else "cpu")}

    @torch.no_grad()
    def _step_matrix(self, weight: Tensor, gradient: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state.update(step=torch.zeros(()), momentum=torch.zeros_like(weight))
        momentum = state["momentum"].lerp_(gradient, 1 - _MOMENTUM)
        update = orthogonalise(gradient.lerp(momentum, _MOMENTUM).flatten(1))
        scale = 0.2 * max(update.shape) ** 0.5  # The typical size of an AdamW update, so that rates carry over.
        weight.mul_(1 - group["lr"] * group["weight_decay"])
        weight.sub_(update.reshape(weight.shape), alpha=group["lr"] * scale)


def orthogonalise(matrix: Tensor) -> Tensor:
    """Bring every singular value near 1, by five steps of a quintic Newton-Schulz iteration."""
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T.contiguous()
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(5):
        gram = matrix @ matrix.T
        matrix = torch.addmm(matrix, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), matrix, beta=3.4445)
    return matrix


def make_optimizer(
    networks: Iterable[Network], options: Optimizer, *, is_fused: bool, pretrained: Container[Tensor] = frozenset()
) -> MuonAdamW:
    """Each group keeps its `peak_lr`, for the schedule to scale."""
    groups: dict[str, dict[str, Any]] = {
        "matrix": {"peak_lr": options.matrix_lr, "is_matrix": True},
        "embedding": {"peak_lr": options.embedding_lr},
        "pretrained": {"peak_lr": options.pretrained_lr},
        "gate": {"peak_lr": options.lr * _GATE_LR_FACTOR},
        "decayed": {"peak_lr": options.lr},
        "plain": {"peak_lr": options.lr, "weight_decay": 0.0},
    }
    named = {
        weight: (each, name) for each in networks for name, weight in each.named_parameters() if weight.requires_grad
    }
    for weight, (network, name) in named.items():  # Once each, though streams share some.
        layer = network.get_submodule(name.rpartition(".")[0])
        is_last = name.startswith(("head.", "core.exits."))
        is_hidden = not is_last and isinstance(layer, nn.Linear | nn.Conv1d | nn.Conv2d)
        if weight in pretrained:
            kind = "pretrained"
        elif name.startswith("gate."):
            kind = "gate"
        elif weight.dim() < 2:
            kind = "plain"
        elif isinstance(layer, nn.Embedding | nn.EmbeddingBag):
            kind = "embedding"
        elif options.matrix_lr and is_hidden and min(weight.flatten(1).shape) > _SMALLEST_MATRIX:
            kind = "matrix"
        else:
            kind = "decayed"
        groups[kind].setdefault("params", []).append(weight)
    used = [{**group, "lr": group["peak_lr"]} for group in groups.values() if "params" in group]
    fused = is_fused or None  # False would also switch off torch's `foreach` path.
    made = MuonAdamW(used, betas=(0.9, 0.98), weight_decay=options.weight_decay, fused=fused)
    # A fused step offers to undo the loss scale itself, which would come too late for clipping and for Muon.
    made._step_supports_amp_scaling = False
    return made


def training_progress(updates: int, total_updates: float, seconds: float, max_seconds: float | None) -> float:
    """From 0 to 1. `total_updates` is infinite if only time limits the run.

    Under both limits the clock takes over only once it is clearly ahead, so a run that fits its time is repeatable.
    """
    if max_seconds is None:
        return min(updates / total_updates, 1.0)
    slack = _TIME_SLACK if total_updates < float("inf") else 0.0
    return min(max(updates / total_updates, (seconds / max_seconds - slack) / (1 - slack)), 1.0)


def learning_rate_factor(progress: float, warmup: float) -> float:
    """A straight rise over `warmup`, then a straight fall to zero. The first update still moves."""
    if progress < warmup:
        return max(progress / warmup, 0.01)
    return (1 - progress) / (1 - warmup)
