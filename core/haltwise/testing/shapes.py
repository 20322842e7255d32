"""Checks that each kind of component gives what the rest of a model expects."""

import json
import math
from typing import Any

import torch
from torch import Tensor

from haltwise.interfaces.head import Adequacy
from haltwise.interfaces.objective import Losses
from haltwise.model.stopping import Running, Scores, as_scores
from haltwise.model.tokens import Readout, Tokens
from haltwise.testing.harness import Fault, Harness, demand
from haltwise_runtime.masks import Mask


@torch.no_grad()
def shapes(harness: Harness) -> None:
    tokens = _encoder(harness)
    if harness.entry.kind == "block":
        _block(harness, tokens)
    elif harness.entry.kind == "task":
        _head(harness, harness.loaded.network.head.extend(tokens, harness.encoded()))
    elif harness.entry.kind == "stop_rule":
        _stop_rule(harness, tokens)
    elif harness.entry.kind == "objective":
        _objective(harness, tokens)


def _expect(found: Any, shape: tuple[int, ...], subject: str, meaning: str) -> None:
    seen = f"shape {tuple(found.shape)}" if isinstance(found, Tensor) else f"a {type(found).__name__}"
    demand(isinstance(found, Tensor) and found.shape == shape, f"{subject} is {seen}. Make it {shape}: {meaning}.")


def _is_share(values: Tensor) -> bool:
    return bool(((values >= -1e-5) & (values <= 1 + 1e-5)).all())


def _encoder(harness: Harness) -> Tokens:
    tokens = harness.loaded.network.encoder(harness.batch())
    demand(isinstance(tokens, Tokens), f"forward returns a {type(tokens).__name__}. Return batch.tokens(values).")
    grid, dim = (len(harness.samples), tokens.values.shape[1]), harness.loaded.config.core.dim
    _expect(tokens.values, (*grid, dim), "the encoder's output", "project to the `dim` that it is built with")
    _expect(tokens.is_padding, grid, "is_padding", "a flag for each token")
    _expect(tokens.segment, grid, "segment", "an id for each token")
    _expect(tokens.positions, (*grid, tokens.positions.shape[-1]), "positions", "batch, token and axis")
    demand(tokens.is_padding.dtype == torch.bool, "is_padding is not boolean. Make it True at padding.")
    real = tokens.values[~tokens.is_padding]
    demand(real.isfinite().all(), "the tokens hold NaN or infinity. Guard divisions and logs.")
    for ids, is_padding, sample in zip(tokens.segment, tokens.is_padding, harness.samples, strict=True):
        demand(not is_padding.all(), "an input has no real token. Make is_padding True only at padding.")
        demand(
            ids[~is_padding].min() >= 0 and ids[~is_padding].max() < len(sample.segments.places),
            "a real token is in a segment that its sample does not have. Return batch.tokens(values), which sets "
            "the padding and the segments.",
        )
    return tokens  # type: ignore[no-any-return]


def _block(harness: Harness, tokens: Tokens) -> None:
    core, rows = harness.loaded.network.core, tokens.values[0]
    halves = core.block.project(rows, None)
    demand(
        isinstance(halves, tuple) and len(halves) == 2,
        "project must return two tensors: what it keeps, and what other tokens see.",
    )
    for half in halves:
        _expect(half, (len(rows), half.shape[-1]), "a result of project", "a row for each row")
    updated = core.step(core.start(tokens)).rows
    _expect(updated, (int((~tokens.is_padding).sum()), core.options.dim), "the result of update", "the shape of `rows`")
    demand(
        core(tokens).values.isfinite().all(),
        "the states become NaN or infinite. Normalise the rows, and guard divisions.",
    )


def _head(harness: Harness, tokens: Tokens) -> None:
    network, count = harness.loaded.network, len(harness.samples)
    head, early, final = network.head, network.core(tokens, max_steps=1), network.core(tokens)
    losses = head.loss(output := head(final), harness.encoded())
    _expect(losses, (count,), "the head's loss", 'one for each example, with reduction="none"')
    demand(losses.isfinite().all(), "the loss is NaN or infinite. Guard divisions and logs.")
    adequacy = head.adequacy(early, final)
    demand(isinstance(adequacy, Adequacy), "the head's adequacy must return a haltwise.Adequacy.")
    _expect(adequacy.segments, tuple(final.sizes.shape), "adequacy.segments", "one for each segment")
    _expect(adequacy.inputs, (count,), "adequacy.inputs", "one for each input")
    demand(
        _is_share(adequacy.inputs) and _is_share(adequacy.segments[final.sizes > 0]),
        "adequacy lies outside 0 to 1. Squash it, as exp(-distance) does.",
    )
    demand(
        head.adequacy(final, final).inputs.float().mean() >= adequacy.inputs.float().mean() - 1e-5,
        "the last step is less adequate than the first. Adequacy is 1 where stopping costs nothing: turn it round.",
    )
    _expect(head.signals(final.pooled()), (count, head.signal_count), "the head's signals", "set signal_count to match")
    doubts = head.doubts(final.values)
    _expect(doubts, (*final.values.shape[:2], head.doubt_count), "the head's doubts", "set doubt_count to match")
    demand(_is_share(doubts), "the head's doubts lie outside 0 to 1. Make them probabilities.")
    _answers(harness, output)


def _answers(harness: Harness, output: Any) -> None:
    task, count = harness.loaded.task, len(harness.samples)
    answers = task.decode(output, harness.batch())
    demand(
        len(answers) == count and all(isinstance(each, dict) for each in answers),
        "decode must return a dict for each input.",
    )
    demand(
        {"input", "steps"}.isdisjoint(answers[0]),
        "decode uses the key 'input' or 'steps', which haltwise adds. Rename it.",
    )
    try:
        shown = (value for each in answers for key, value in each.items() if not key.startswith("_"))
        json.dumps([value for value in shown if not isinstance(value, Mask)])
    except TypeError as error:
        raise Fault(f"an answer cannot be written as JSON: {error}. In decode, call .tolist() on tensors.") from error
    metrics, name = task.metrics(answers, harness.targets), getattr(task, "metric", None)
    demand(
        name in metrics, f"the task's metric is {name!r}, but metrics gives {', '.join(metrics)}. Set metric to one."
    )
    demand(
        all(isinstance(value, int | float) and math.isfinite(value) for value in metrics.values()),
        "a metric is not a finite Python number. Call float() on it.",
    )


def _stop_rule(harness: Harness, tokens: Tokens) -> None:
    network = harness.loaded.network

    def checked(running: Running) -> Scores:
        scores, count = as_scores(network.rule(running)), len(running.inputs)
        values = scores.values
        _expect(values, (count,), "the score", "one for each running segment; index an input's by running.inputs")
        demand(_is_share(values.float()), "a score is NaN or outside 0 to 1, where thresholds are. Squash it.")
        if scores.memory is not None:
            _expect(scores.memory, (count, *scores.memory.shape[1:]), "the memory", "a row for each running segment")
        return scores

    network.core(tokens, checked, threshold=1.0)


def _objective(harness: Harness, tokens: Tokens) -> None:
    for progress in (0.0, 0.5, 1.0):
        losses = harness.objective.losses(harness.loaded.network, tokens, harness.encoded(), progress)
        demand(isinstance(losses, Losses), "losses must return a haltwise.Losses.")
        for name, loss in (("task", losses.task), ("termination", losses.termination)):
            _expect(loss, (), f"the {name} loss", "take the mean over the batch")
            demand(
                loss.isfinite(), f"the {name} loss is {float(loss)} at progress {progress}. Guard divisions and logs."
            )
        demand(isinstance(losses.readout, Readout), "Losses.readout must be what core(...) or core.finish(...) gave.")
