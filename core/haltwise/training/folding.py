"""Folds a stack of layers into fewer blocks that several steps share, by distillation from the stack."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from haltwise.config.schema import Config, Fold
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.network import Network
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.core import Core
from haltwise.model.tokens import Readout, Tokens
from haltwise_runtime.architecture import letters
from haltwise_runtime.errors import HaltwiseError


@final
@dataclass(frozen=True)
class Folding:
    """First each step is fitted to the teacher's next layer. Then the chain runs on its own outputs, under the task."""

    teacher: Network
    options: Fold

    @torch.no_grad()
    def fill(self, core: Core) -> None:
        """A step takes its own layer's norms and biases, and a shared matrix is that of its phase's first layer."""
        theirs = self.teacher.core
        for step in reversed(range(1, core.options.max_steps + 1)):
            core.blocks[step - 1].load_state_dict(theirs.blocks[theirs.options.block_at(step)].state_dict())
        core.step_embedding.load_state_dict(theirs.step_embedding.state_dict())
        core.read_out.load_state_dict(theirs.read_out.state_dict())

    def fit_loss(self, core: Core, batch: Batch) -> Float[Tensor, ""]:
        with torch.no_grad():
            tokens = self._tokens(batch)
            wanted = self.teacher.core.trajectory(tokens)
        return torch.stack(list(map(_relative_error, core.trajectory(tokens, wanted), wanted))).mean()

    def chain_loss(self, readout: Readout, batch: Batch) -> Float[Tensor, ""]:
        """On the tokens that ran to the cap."""
        at_cap = readout.depths.gather(1, readout.segment) == self.teacher.core.options.max_steps
        at_cap &= ~readout.is_padding
        if not (self.options.weight and at_cap.any()):
            return readout.values.new_zeros(())
        with torch.no_grad():
            tokens, ran = self._tokens(batch), at_cap.any(dim=1)
            own: dict[str, Any] = {name: each[ran] for name, each in vars(tokens).items() if torch.is_tensor(each)}
            wanted = self.teacher.core(replace(tokens, **own)).values[at_cap[ran]]
        return self.options.weight * _relative_error(readout.values[at_cap], wanted)

    def _tokens(self, batch: Batch) -> Tokens:
        tokens: Tokens = self.teacher.to(batch.values.device).encoder(batch)
        return tokens


@torch.no_grad()
def start_folding(config: Config, teacher: LoadedModel, samples: Sequence[Sample]) -> tuple[Config, Folding]:
    """The config with its folded schedule."""
    theirs, blocks = teacher.config.core, config.fold.blocks or 1
    if blocks >= (count := len(set(theirs.schedule or "A"))):
        raise HaltwiseError(f"fold.blocks is {blocks}, but the model of --init has only {count}. Ask for fewer.")
    if config.core.max_steps != theirs.max_steps or "core" in config.freeze:
        raise HaltwiseError("folding trains every step of the stack. Leave core.max_steps and --freeze out.")
    if not samples:
        raise HaltwiseError("the first training inputs cannot be read. `haltwise data check` lists their problems.")
    states = teacher.network.core.trajectory(teacher.network.encoder(Batch.of(samples)))
    directions = F.normalize(torch.stack([each - each.mean(dim=0) for each in states]), dim=2).flatten(1)
    schedule = phases(directions @ directions.T / len(states[0]), blocks)
    core = replace(config.core, schedule=schedule, own_norms=True)
    return config.model_copy(update={"core": core}), Folding(teacher.network, config.fold)


def phases(likeness: Float[Tensor, "step step"], count: int) -> str:
    """The runs of neighbouring layers in which each one's output is, on average, most like those of its run."""

    @cache
    def best(first: int, runs: int) -> tuple[float, tuple[int, ...]]:
        ends = [len(likeness)] if runs == 1 else range(first + 1, len(likeness) - runs + 2)
        rests = ((end, *(best(end, runs - 1) if runs > 1 else (0.0, ()))) for end in ends)
        return max(
            (float(likeness[first:end, first:end].sum()) / (end - first) + score, (end - first, *lengths))
            for end, score, lengths in rests
        )

    return "".join(letter * length for letter, length in zip(letters(count), best(0, count)[1], strict=True))


def _relative_error(ours: Tensor, theirs: Tensor) -> Tensor:
    """Each channel counts by its own spread, or the few huge ones of a pretrained model would be all that counts."""
    spread = theirs.float().var(dim=0, correction=0)
    return ((ours - theirs).square() / (spread + spread.median() + 1e-8)).mean() * 2
