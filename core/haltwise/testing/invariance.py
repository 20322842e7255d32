"""Checks that an input's result is the same however it is batched, executed or stored."""

from collections.abc import Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

import torch
from torch import Tensor

from haltwise.config.layers import ALONE
from haltwise.inference.folder import read_folder, write_folder
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.samples import Batch, Sample
from haltwise.model.stopping import Running, Scores, as_scores
from haltwise.testing.harness import STEPS, Fault, Harness, Skip, demand
from haltwise_runtime.architecture import Execution, StoreKind, Unsupported

_ROWS_ALONE = "Treat each row alone, and reach other tokens only through the context."
_NO_STATE = "Score each segment from its own rows, and keep what you need from earlier steps in Scores.memory."
_NO_CHANCE = "Draw nothing at random, and keep nothing, unless self.training."
_NEIGHBOURS = {
    "block": _ROWS_ALONE,
    "stop_rule": _NO_STATE,
    "": "Take no statistic over the batch axis in evaluation: use LayerNorm, or statistics from the modality's fit.",
}
_PADDING = {
    "block": f"{_ROWS_ALONE} Pack the sequences by their lengths before a layer that runs backwards.",
    "task": "Leave out readout.is_padding: use readout.pooled() in place of a mean over the tokens.",
    "stop_rule": _NO_STATE,
    "": "Zero the features at batch.is_padding(stride) before each layer that mixes places, and keep them from means.",
}


@torch.no_grad()
def observe(
    loaded: LoadedModel, samples: Sequence[Sample], targets: Sequence[Any], execution: Execution = "packed"
) -> list[dict[str, Tensor]]:
    """Each input's values at every stage. Segments halt at mixed depths, and the stop rule's scores are only noted."""
    network, noted = loaded.network.eval(), []

    def rule(running: Running) -> Scores:
        scores = as_scores(network.rule(running))
        noted.append((running.inputs, scores.values.float()))
        return Scores((STEPS - running.segments % STEPS <= running.step).float(), scores.memory)

    tokens = network.tokens(Batch.of(samples).to(loaded.device), targets)
    readout = network.core(tokens, rule, execution=execution)
    losses = network.head.loss(network.head(readout), targets)
    return [
        {
            "tokens": tokens.values[index, is_real],
            "positions": tokens.positions[index, is_real].float(),
            "states": readout.values[index, is_real],
            "scores": torch.cat([scores[inputs == index] for inputs, scores in noted]),
            "loss": losses[index],
        }
        for index, is_real in enumerate(~tokens.is_padding)
    ]


def _compare(first: dict[str, Tensor], second: dict[str, Tensor], change: str, advice: str) -> None:
    for stage, one in first.items():
        other = second[stage]
        demand(one.shape == other.shape, f"the number of an input's {stage} changes {change}. {advice}")
        if not torch.allclose(one, other, rtol=1e-3, atol=2e-4 * max(1.0, float(one.abs().max()))):
            verb, gap = "changes" if stage == "loss" else "change", (one - other).abs().max()
            raise Fault(f"an input's {stage} {verb} by {gap:.2g} {change}. {advice}")


def neighbours(harness: Harness) -> None:
    advice = _NEIGHBOURS.get(harness.entry.kind, _NEIGHBOURS[""])
    for sample, target, other in zip(harness.samples[:3], harness.encoded(), harness.samples[::-1], strict=False):
        alone, again = (observe(harness.loaded, [sample], [target])[0] for _ in range(2))
        _compare(alone, again, "from one call to the next", _NO_CHANCE)
        filling = other.values.flatten().repeat(sample.values.numel() // other.values.numel() + 1)
        twin = replace(sample, values=filling[: sample.values.numel()].view(sample.values.shape))  # So no padding.
        _, between, _ = observe(harness.loaded, [twin, sample, twin], [target] * 3)
        _compare(alone, between, "with its batch neighbours", advice)


def padding(harness: Harness) -> None:
    samples, targets = harness.samples, harness.encoded()
    if len({sample.values.shape for sample in samples}) == 1:
        sides = [max(1, 2 * side // 3) for side in samples[0].segments.ids.shape]
        samples = [_crop(harness, samples[0], sides), *samples[1:]]
    for sample, target, together in zip(samples, targets, observe(harness.loaded, samples, targets), strict=True):
        advice = _PADDING.get(harness.entry.kind, _PADDING[""])
        _compare(observe(harness.loaded, [sample], [target])[0], together, "when it is padded", advice)


def one_token(harness: Harness) -> None:
    loaded, first = harness.loaded, harness.samples[0]
    sample = _crop(harness, first, [1] * first.segments.ids.dim())
    network, batch = loaded.network.eval(), harness.batch([sample])
    with torch.no_grad():
        readout = network.core(tokens := network.tokens(batch, harness.encoded()[:1]), network.rule, threshold=0.5)
        advice = "A standard deviation of one value is NaN, and a kernel needs padding to fit one place."
        demand(readout.values.isfinite().all(), f"an input of one place gives NaN or infinity. {advice}")
        answers = loaded.task.decode(network.head(readout), batch)
        numbers = [value for answer in answers for value in answer.values() if isinstance(value, float)]
        demand(
            len(answers) == 1 and torch.tensor(numbers).isfinite().all(),
            f"an input of one place gets no finite answer. {advice}",
        )
        if harness.entry.kind == "objective":
            losses = harness.objective.losses(network, tokens, harness.encoded()[:1], 1.0)
            demand((losses.task + losses.termination).isfinite(), f"an input of one place has no finite loss. {advice}")


def _crop(harness: Harness, sample: Sample, sides: Sequence[int]) -> Sample:
    corner = tuple(map(slice, sides))
    cropped = Sample(sample.values[corner], replace(sample.segments, ids=sample.segments.ids[corner]))
    if len({each.values.shape for each in harness.samples}) == 1:
        reason = "every input here has one size, and {}. If sizes can differ, check with inputs that do."
        if harness.entry.kind == "task" and max(sides) > 1:
            raise Skip(reason.format("a target cannot be cut"))
        try:
            with torch.no_grad():
                harness.loaded.network.eval().encoder(harness.batch([cropped]))
        except Exception as error:
            raise Skip(reason.format("the encoder takes no other")) from error
    return cropped


def masked_and_packed(harness: Harness) -> None:
    packed, masked = (
        observe(harness.loaded, harness.samples, harness.encoded(), each) for each in ("packed", "masked")
    )
    for pair in zip(packed, masked, strict=True):
        _compare(*pair, "when halted tokens are computed and thrown away, rather than left out", _ROWS_ALONE)


def stores(harness: Harness) -> None:
    """Packed against masked again, with halted segments hidden or merged, and with a window."""
    loaded = harness.loaded
    for store in get_args(StoreKind):
        network, core = copy(loaded.network), copy(loaded.network.core)
        core.options = replace(core.options, store=store, window=int(store == "keep"))
        network._modules = {**network._modules, "core": core}
        try:
            packed, masked = (
                observe(replace(loaded, network=network), harness.samples, harness.encoded(), each)
                for each in get_args(Execution)
            )
        except Unsupported:  # A clear refusal is right, from a block that reads neighbours or a task that writes.
            continue
        for pair in zip(packed, masked, strict=True):
            _compare(*pair, f"between the packed and the masked path, under core.store={store}", _ROWS_ALONE)


def save_and_load(harness: Harness) -> None:
    with TemporaryDirectory() as folder:
        write_folder(Path(folder), {ALONE: harness.loaded}, {})
        again = read_folder(Path(folder), harness.loaded.registry, {})[ALONE]
    again.network.to(harness.loaded.device)
    samples = [again.modality.read(source) for source in harness.sources]
    targets = [again.task.encode(*pair) for pair in zip(harness.targets, samples, strict=True)]
    advice = (
        "Hold every tensor in a parameter or register_buffer, and layers in an nn.ModuleList. "
        "What is learned from data must be returned by fit and taken up in restore."
    )
    before, after = observe(harness.loaded, harness.samples, harness.encoded()), observe(again, samples, targets)
    for pair in zip(before, after, strict=True):
        _compare(*pair, "when the model is saved and loaded", advice)
