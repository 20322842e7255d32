"""Holds the graphs against the core in torch, on inputs that they were not traced with."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.exporting.stages import tensors_in
from haltwise.inference.graphs import Graphs
from haltwise.inference.loaded import LoadedModel
from haltwise.interfaces.decoding import DecoderHead
from haltwise.interfaces.samples import Batch, Sample, windows
from haltwise.model.stopping import Running, Scores, as_scores
from haltwise_runtime.engine.stack import GraphStack
from haltwise_runtime.errors import HaltwiseError, describe, diverted_notices
from haltwise_runtime.idling import PADDING_ALONE
from haltwise_runtime.pipeline import windows_of
from haltwise_runtime.policy import HaltingPolicy, Request
from haltwise_runtime.writing.passes import Encode
from haltwise_runtime.writing.stack import Memory, Stack
from haltwise_runtime.writing.stores import Stores

TOLERANCE = 1e-3  # Rounding gives about 1e-6, and a graph that is wrong far more.
_NEAR_THRESHOLD = 1e-4
_LONGER = 5


def toy_samples(loaded: LoadedModel) -> list[Sample]:
    """The modality's own toy inputs, as far as this model can read them."""
    samples = []
    for source in loaded.modality.toy_sources():
        with suppress(HaltwiseError), diverted_notices():
            samples.append(next(iter(windows_of(loaded.read(source)))))
    return samples


def stress_samples(loaded: LoadedModel, samples: Sequence[Sample], *, is_fixed: bool) -> list[Sample]:
    """Two under heavy noise, and one far longer."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        found = [loaded.modality.perturb(each, 1.0) for each in samples[:2]]
    values, segments = (shortest := min(samples, key=lambda each: each.values.numel())).values, shortest.segments
    if segments.ids.dim() == 1 and segments.idle is None and not is_fixed:
        size = -(-len(values) // len(segments.places))
        found.append(Sample(torch.cat([values] * _LONGER), windows(_LONGER * len(values), size, segments.unit)))
        try:
            with torch.no_grad():
                loaded.network.encoder(Batch.of(found[-1:]))
        except (HaltwiseError, RuntimeError, IndexError):  # It is past the encoder's limit.
            found.pop()
    return found


@torch.inference_mode()
def check_parity(loaded: LoadedModel, graphs: Graphs, samples: Sequence[Sample]) -> dict[str, Any]:
    """Each input alone in torch, against the graphs on that input alone and in a batch of them all."""
    worst, depths = 0.0, set[int]()
    for policy in _policies(loaded, samples):
        requests = [Request(sample, policy, index) for index, sample in enumerate(samples)]
        wanted = {request: _in_torch(loaded, request) for request in requests}
        try:
            finished = list(chain(graphs.run(requests), *(graphs.run([request]) for request in requests[:2])))
        except Exception as error:
            raise HaltwiseError(
                f"its graphs fail on inputs that they were not traced with: {describe(error)[:300]}"
            ) from error
        for each in finished:
            for row, request in enumerate(each.requests):
                outputs, its_depths, lead = wanted[request]
                if each.depths[row][: len(its_depths)] != its_depths:
                    if policy.is_gated and np.abs(_scores(loaded, request) - policy.threshold).min() < _NEAR_THRESHOLD:
                        continue
                    raise HaltwiseError("its graphs halt at other depths than it does.")
                pairs = zip(tensors_in(each.output), outputs, strict=True)
                worst = max(worst, *(_error(ours[row], theirs[0]) for ours, theirs in pairs))
                if lead is not None and each.leads is not None:
                    worst = max(worst, _error(torch.tensor(each.leads[row]), torch.tensor(lead)))
                depths.update(filter(None, its_depths))
    if graphs.driver.stack and isinstance(head := loaded.network.head, DecoderHead):
        requests = [Request(each, loaded.policy) for each in samples[:3]]
        written = (
            _some_steps(head, loaded.runner.run, requests),
            _some_steps(graphs.driver.stack, graphs.run, requests),
        )
        worst = max(worst, *map(_error, *written))
    if worst > TOLERANCE:
        raise HaltwiseError(f"its graphs differ from it by {worst:.2g} on inputs that they were not traced with.")
    return {"inputs": len(samples), "depths": sorted(depths), "error": worst}


def _some_steps(stack: Stack, encode: Encode, requests: Sequence[Request]) -> list[Tensor]:
    """What a decoder gives for a prefix, and then for two beams of the last input alone."""
    outputs = (finished.output for each in requests for finished in encode([each]))
    stores = Stores(
        stack,
        [
            Memory(rows[0].numpy() if isinstance(stack, GraphStack) else rows[0], counts[0].numpy())
            for rows, counts in outputs
        ],
    )
    first = stores.add(np.arange(4 * len(requests)).reshape(-1, 1, 4))
    stores.keep({len(requests) - 1: [0, 0]})
    return [torch.from_numpy(each) for each in (*first, *stores.add(np.array([[[1], [2]]])))]


def _policies(loaded: LoadedModel, samples: Sequence[Sample]) -> Iterator[HaltingPolicy]:
    """Whatever the rule makes of these inputs, some segments halt at every step, and beside others that go on."""
    cap, generator = loaded.config.core.max_steps, np.random.default_rng(0)
    yield loaded.halting.fixed(cap)
    if loaded.core.merged:  # Nothing halts after the start.
        yield from map(loaded.halting.at, (PADDING_ALONE, 0.5))
        return
    yield from (each for each in (loaded.policy, loaded.halting) if each.scale < 1 and not each.is_gated)
    yield loaded.halting.forcing([[1 + index % cap] for index in range(len(samples))])
    drawn = [generator.integers(1, cap + 1, len(each.segments.places)).tolist() for each in samples]
    if loaded.calibration.threshold is not None:
        yield loaded.halting.forcing(drawn)
    if loaded.calibration.threshold is not None and cap > loaded.config.core.min_steps:
        yield loaded.halting
        scores = np.concatenate([_scores(loaded, Request(each, loaded.halting.at(1))) for each in samples[:4]])
        yield loaded.halting.at(min(max(float(scores.mean()), 1e-3), 1 - 1e-3))


def _in_torch(loaded: LoadedModel, request: Request) -> tuple[list[Tensor], list[int], float | None]:
    batch, tokens = loaded.runner.encode([request])  # Even alone, an input may be given padding.
    by_token = ("values", "is_padding", "segment", "positions", "is_read", "_counts")
    real = {name: each[~tokens.is_padding][None] for name in by_token if (each := getattr(tokens, name)) is not None}
    finished = loaded.runner.run_tokens([request], batch, replace(tokens, **real))
    return tensors_in(finished.output), finished.depths[0], finished.leads[0] if finished.leads else None


def _scores(loaded: LoadedModel, request: Request) -> Any:
    """All that the rule says of an input."""
    network, said = loaded.network, [torch.ones(1)]

    def noted(running: Running) -> Tensor | Scores:
        scores = network.rule(running)
        said.append(as_scores(scores).values.float())
        return scores

    network.core._to_end(loaded.runner.start([request], loaded.runner.encode([request])[1]), noted)
    return torch.cat(said[1:] or said).numpy()


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Relative to the largest value. Ours may be padded."""
    ours = ours[tuple(map(slice, theirs.shape))].double()
    if ours.shape != theirs.shape:
        return 1.0
    scale = theirs.double().nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=1)
    return float((torch.where(ours == theirs, 0, ours - theirs.double()).abs() / scale).nan_to_num(1).max())
