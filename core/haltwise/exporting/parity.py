"""Holds the graphs against the core in torch, on inputs that they were not traced with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor

from haltwise.data.store import read_input, windows_of
from haltwise.engine.driver import Driver
from haltwise.engine.outputs import tensors_in
from haltwise.errors import HaltwiseError, describe, diverted_notices
from haltwise.inference.depths import Depth
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.running import jobs_of, run_core
from haltwise.interfaces.samples import Batch, Sample, check_values, windows
from haltwise.model.stopping import Running, Scores

TOLERANCE = 1e-3  # Rounding gives about 1e-6, and a graph that is wrong far more.
_NEAR_THRESHOLD = 1e-4
_LONGER = 5


def made_up(loaded: LoadedModel) -> list[Sample]:
    """The modality's own toy inputs, as far as this model can read them."""
    samples = []
    for source in loaded.modality.toy_sources():
        try:
            with diverted_notices():
                check_values(
                    sample := next(iter(windows_of(read_input(loaded.modality, loaded.task, source)))), loaded.channels
                )
            samples.append(sample)
        except HaltwiseError:
            continue
    return samples


def harder(loaded: LoadedModel, samples: Sequence[Sample], *, is_fixed: bool) -> list[Sample]:
    """Two under heavy noise, and one far longer."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        found = [loaded.modality.perturb(each, 1.0) for each in samples[:2]]
    values, segments = (shortest := min(samples, key=lambda each: each.values.numel())).values, shortest.segments
    if segments.ids.dim() == 1 and not is_fixed:
        size = -(-len(values) // len(segments.places))
        found.append(Sample(torch.cat([values] * _LONGER), windows(_LONGER * len(values), size, segments.unit)))
        try:
            with torch.no_grad():
                loaded.network.encoder(Batch.of(found[-1:]))
        except (HaltwiseError, RuntimeError, IndexError):  # It is past the encoder's limit.
            found.pop()
    return found


@torch.inference_mode()
def check_parity(loaded: LoadedModel, driver: Driver, samples: Sequence[Sample]) -> dict[str, Any]:
    """Each input alone in torch, against the graphs on that input alone and in a batch of them all."""
    worst, depths = 0.0, set[int]()
    for depth in _depths(loaded, samples):
        jobs = jobs_of(samples, depth)
        wanted = {job: _in_torch(loaded, job.sample, depth.of([index])) for index, job in enumerate(jobs)}
        try:
            finished = list(chain(driver.run(jobs), *(driver.run([job]) for job in jobs[:2])))
        except Exception as error:
            raise HaltwiseError(
                f"its graphs fail on inputs that they were not traced with: {describe(error)[:300]}"
            ) from error
        for each in finished:
            for row, job in enumerate(each.jobs):
                outputs, its_depths = wanted[job]
                if each.depths[row][: len(its_depths)] != its_depths:
                    if (
                        depth.is_gated
                        and np.abs(_scores(loaded, job.sample, depth) - depth.threshold).min() < _NEAR_THRESHOLD
                    ):
                        continue
                    raise HaltwiseError("its graphs halt at other depths than it does.")
                pairs = zip(tensors_in(each.output), outputs, strict=True)
                worst = max(worst, *(_error(ours[row], theirs[0]) for ours, theirs in pairs))
                depths.update(filter(None, its_depths))
    if worst > TOLERANCE:
        raise HaltwiseError(f"its graphs differ from it by {worst:.2g} on inputs that they were not traced with.")
    return {"inputs": len(samples), "depths": sorted(depths), "error": worst}


def _depths(loaded: LoadedModel, samples: Sequence[Sample]) -> Iterator[Depth]:
    """Whatever the rule makes of these inputs, some segments halt at every step, and beside others that go on."""
    cap, generator = loaded.config.core.max_steps, np.random.default_rng(0)
    yield Depth(cap)
    yield Depth(cap, forced=[[1 + index % cap] for index in range(len(samples))])
    yield Depth(cap, forced=[generator.integers(1, cap + 1, len(each.segments.places)).tolist() for each in samples])
    if loaded.threshold is not None and cap > loaded.config.core.min_steps:
        yield Depth(cap, loaded.threshold)
        scores = np.concatenate([_scores(loaded, each, Depth(cap, 1)) for each in samples[:4]])
        yield Depth(cap, min(max(float(scores.mean()), 1e-3), 1 - 1e-3))


def _in_torch(loaded: LoadedModel, sample: Sample, depth: Depth) -> tuple[list[Tensor], list[int]]:
    tokens = loaded.network.encoder(Batch.of([sample]))  # Even alone, an input may be given padding.
    real = {
        name: getattr(tokens, name)[~tokens.is_padding][None]
        for name in ("values", "is_padding", "segment", "positions")
    }
    readout = run_core(loaded, replace(tokens, **real), depth)
    return tensors_in(loaded.network.head(readout)), readout.depths[0].tolist()


def _scores(loaded: LoadedModel, sample: Sample, depth: Depth) -> Any:
    """All that the rule says of an input."""
    network, said = loaded.network, [torch.ones(1)]

    def noted(running: Running) -> Tensor | Scores:
        scores = network.rule(running)
        said.append((scores.values if isinstance(scores, Scores) else scores).float())
        return scores

    network.core(network.encoder(Batch.of([sample])), noted, threshold=depth.threshold or 0)
    return torch.cat(said[1:] or said).numpy()


def _error(ours: Tensor, theirs: Tensor) -> float:
    """Relative to the largest value. Ours may be padded."""
    ours = ours[tuple(map(slice, theirs.shape))].double()
    if ours.shape != theirs.shape:
        return 1.0
    scale = theirs.double().nan_to_num(posinf=0, neginf=0).abs().max().clamp(min=1)
    return float((torch.where(ours == theirs, 0, ours - theirs.double()).abs() / scale).nan_to_num(1).max())
