"""A task whose answers a decoder writes, and the head that holds that decoder."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NoReturn, final

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from haltwise.interfaces.head import Head
from haltwise.interfaces.runner import Runner, Targets
from haltwise.interfaces.task import Task
from haltwise.model.decoder import Decoder
from haltwise.model.indexing import to_device
from haltwise.model.tokens import Readout
from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.indexing import Indices
from haltwise_runtime.policy import Outcome, Request
from haltwise_runtime.writing.passes import written_outcomes
from haltwise_runtime.writing.stack import DecoderShape, Floats, Memory, Stack, Target

_TOGETHER = 8  # Inputs, in the core on an accelerator.


@final
class DecoderHead(Head):
    """It is also the `Stack` that a search drives."""

    _is_decoder = True

    def __init__(self, dim: int, shape: DecoderShape) -> None:
        super().__init__()
        self.shape, self.decoder = shape, Decoder(shape)
        self.remember = nn.Linear(dim, 2 * shape.layers * shape.dim)

    def forward(self, readout: Readout) -> Memory:
        rows = self.remember(readout.values.flatten(0, 1)).unflatten(0, readout.values.shape[:2])
        return Memory(rows, (~readout.is_padding).long() if readout._counts is None else readout._counts)

    def loss(self, output: Memory, targets: Sequence[Target]) -> Float[Tensor, " batch"]:
        """Nats a token."""
        ids = pad_sequence([torch.tensor(each.ids) for each in targets], True, -1).to(output.rows.device)
        if choosing := {row: list(each.choices) for row, each in enumerate(targets) if each.choices}:
            with torch.no_grad():
                logits = self.decoder.logits(self._forced(output, ids[:, :1])[:, 0])
            for row, choices in choosing.items():
                ids[row, 1] = choices[int(logits[row, choices].argmax())]
        states, is_real = self._forced(output, ids[:, :-1].clamp(min=0)), ids[:, 1:] >= 0
        nats = F.cross_entropy(self.decoder.logits(states[is_real]).float(), ids[:, 1:][is_real], reduction="none")
        return nats.new_zeros(is_real.shape).masked_scatter(is_real, nats).sum(dim=1) / is_real.sum(dim=1)

    def _forced(self, memory: Memory, ids: Tensor) -> Float[Tensor, "batch token dim"]:
        shape, positions = self.shape, torch.arange(ids.shape[1], device=ids.device)
        static = memory.rows.unflatten(2, (2 * shape.layers, shape.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        stores = [*(each[:, :, :0].detach() for each in static), *static]
        biases = (positions <= positions[:, None]).float().log(), memory.counts.float().log()
        return self.decoder.states(ids[:, None], positions, *biases, stores)[0][:, 0]

    def adequacy(self, early: Readout, final: Readout) -> NoReturn:
        raise HaltwiseError(
            "a decoder reads only the core's last step, so no gate can learn. Set halting.objective=fixed."
        )

    def zeros(self, *shape: int, like: Tensor) -> Tensor:
        return like.new_zeros(shape)

    def run(
        self, ids: Indices, positions: Indices, past_bias: Floats, key_bias: Floats, stores: Sequence[Tensor]
    ) -> tuple[Floats, Floats, Tensor]:
        found = self.decoder(*(to_device(each, stores[0]) for each in (ids, positions, past_bias, key_bias)), *stores)
        return found["logs"].numpy(force=True), found["alignment"].numpy(force=True), found["fresh"]


class DecoderTask(Task):
    """The core reads the input, and a second stack writes the answer. `encode` gives a `Target`.

    It serves Whisper. The arguments of its own members are not public.
    """

    _is_one_pass = False

    @property
    @abstractmethod
    def shape(self) -> DecoderShape: ...

    @abstractmethod
    def compose(self, stack: Stack, requests: Sequence[Request], memories: Sequence[Memory]) -> list[dict[str, Any]]:
        """Write an answer for each input. Its `_lead` says how sure it is, and `_tokens` how many it took."""

    def head(self, dim: int) -> DecoderHead:
        return DecoderHead(dim, self.shape)

    def decode(self, output: Any, batch: Any) -> NoReturn:
        raise HaltwiseError("a decoder's answers are written, and cannot be read off its head.")

    def infer(self, runner: Runner, requests: Sequence[Request], targets: Targets | None = None) -> list[Outcome]:
        """An export gives no losses."""
        head: Any = runner.network.head

        def write(some: Sequence[Request], memories: Sequence[Memory]) -> list[dict[str, Any]]:
            with runner.precision():
                answers = self.compose(runner.stack or head, some, memories)
                for answer, request, (rows, counts) in zip(answers, some, memories, strict=True):
                    if targets is not None and runner.stack is None:
                        alone = Memory(rows[None], to_device(counts[None], rows))
                        answer["_loss"] = head.loss(alone, [targets[request]]).item()
            return answers

        return written_outcomes(
            requests, runner.run, write, self.shape, 1 if runner.device.type == "cpu" else _TOGETHER
        )
