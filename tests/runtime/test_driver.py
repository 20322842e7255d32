"""The driver against the masked core, on each input alone."""

import inspect
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from haltwise.exporting.stages import Traits, stages_of
from haltwise.halting.redundancy import Redundancy
from haltwise.halting.rules import Change, Confidence, Cumulative, Patience, Summed
from haltwise.interfaces.network import Gated
from haltwise_classification.head import ClassHead
from haltwise_classification.tagging_head import TagHead
from haltwise_runtime.engine.batch import RunningBatch
from haltwise_runtime.engine.driver import Driver
from haltwise_runtime.engine.sessions import Sessions
from haltwise_runtime.policy import HaltingPolicy, Request
from haltwise_text.encoder import TextEmbedding

STACK = {"schedule": "AABC", "norm": "after", "rotary": False, "exits": "pooled", "pooling": "first+mean"}
TOKEN_EXITS = {"schedule": "ABBA", "exits": "token", "norm": "after"}
LOOPED = {"injection": True, "min_steps": 2, "cap": "linear"}
PINNED = STACK | {"pinned": True}
HIDDEN = {"store": "hide", "pinned": True, "pooling": "first"}
DRIFTING = TOKEN_EXITS | {"schedule": "ABAB", "drift": True, "window": 1, "injection": True}
MERGED = HIDDEN | {"store": "merge"}


class UntracedGraphs(Sessions):
    """The modules that an export traces, run as they are, which spares each case seconds of tracing."""

    def __init__(self, network):
        traits = Traits(merges=network.core.options.store == "merge")
        self.network, (self.stages, self.manifest) = network, stages_of(network, traits)

    def encode(self, samples):
        tokens = self.network.encoder(haltwise.Batch.of(samples))
        found = {"states": tokens.values, "segment": tokens.segment, "positions": tokens.positions}
        found = {name: each[~tokens.is_padding].numpy() for name, each in found.items()}
        return found | {"lengths": (~tokens.is_padding).sum(dim=1).numpy()}

    def inputs(self, stage):
        unused = {"is_read", "is_passed", *([] if self.manifest.windows else ["neighbours"])}
        return inspect.signature(self.stages[stage][0].forward).parameters.keys() - unused

    def run(self, stage, variant, given):
        given = {"stale": np.zeros((0, 16), np.float32), "added": np.zeros((1, 16), np.float32)} | given
        module = self.stages[stage][variant]
        names = inspect.signature(module.forward).parameters
        found = module(*(torch.from_numpy(given[name]) if name in given else None for name in names))
        return {name: each.numpy() for name, each in found.items()}


def driver_of(network):
    return Driver(
        UntracedGraphs(network), network.core.options, network.core.step_embedding.project.weight.numpy(force=True)
    )


def request_for(network, sample, cap, threshold):
    options = network.core.options
    limits = {"threshold": threshold, "max_steps": cap, "store": options.store, "pinned": options.pinned}
    return Request(sample, HaltingPolicy(rule=network.stop_rule, window=options.window, **limits))


class ByStep(haltwise.StopRule):
    """As a plugin's might, it needs the step as a number."""

    def score(self, network, running):
        return (running.segments + running.step) % 3 / 2 if running.step % 2 else running.means[:, 0].sigmoid()


class ByNeighbours(haltwise.StopRule):
    def score(self, network, running):
        own = F.pad(running.means[:, 0], (0, 1))
        near = sum(own[running.neighbours(window)].sum(dim=1) for window in (2, 1))
        return (near + running.positions[:, 0] % 2).sigmoid()


def ranked(_):
    return Redundancy(Redundancy.Options(ranked=True))


def redundant(_):
    return Redundancy(Redundancy.Options())


def make_network(options, rule):
    torch.manual_seed(0)
    shape = haltwise.CoreOptions(dim=16, heads=2, max_steps=4, **options)
    head = ClassHead(shape.pooled_dim, 3, smoothing=0, dropout=0)
    head = TagHead(16, 3, by_segment=True, dropout=0, weights=None) if shape.exits == "token" else head
    network = haltwise.Network(
        TextEmbedding(TextEmbedding.Options(), 16), haltwise.Core(shape), head, stop_rule=rule(None)
    )
    for weight in (
        *network.core.exits.parameters(),
        *network.core.drift.parameters(),
        *network.gate.parameters(),
        *network.encoder.parameters(),
    ):
        torch.nn.init.normal_(weight, std=0.4)
    return network.eval()


@st.composite
def inputs(draw, count=5):
    """Uneven, scattered segments with gaps in their ids, and a depth of any kind."""
    ids = torch.tensor(draw(st.lists(st.integers(0, max(0, count - 2)), min_size=1, max_size=7)), dtype=torch.int32)
    values = torch.randint(256, ids.shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    sample = haltwise.Sample(values, haltwise.Segments(ids, torch.zeros(count, 2), "token"))
    return (sample, draw(st.sampled_from([2, 4, 4])), draw(st.sampled_from([None, 0.15, 0.35, 0.55, 0.8, 1])))


def logits(output):
    return getattr(output, "logits", output)


@settings(max_examples=10)
@given(st.lists(st.lists(inputs(), min_size=1, max_size=3), min_size=1, max_size=3), inputs(count=1), st.booleans())
@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({}, Gated),
        ({}, Summed),
        ({}, ByStep),
        (STACK, Cumulative),
        (STACK, Summed),
        (STACK, Patience),
        (TOKEN_EXITS, Confidence),
        (TOKEN_EXITS, Gated),
        (LOOPED, Change),
        (PINNED, Summed),
        (HIDDEN, Gated),
        (DRIFTING, Confidence),
        (DRIFTING | {"schedule": "ABCD", "window": 0}, Gated),
        (STACK | {"window": "input"}, Gated),
        ({"window": 1}, ByNeighbours),
        (MERGED, redundant),
        (MERGED | {"pinned": False}, Gated),
        (TOKEN_EXITS | {"store": "merge"}, Summed),
        (STACK | {"store": "merge"}, ranked),
    ],
)
@torch.inference_mode()
def test_inputs_that_join_at_any_step_get_what_the_core_gives_them_alone(options, rule, arrivals, lone, is_cut):
    network = make_network(options, rule)
    driver, running, finished = driver_of(network), [], []
    waiting = [[request_for(network, *each) for each in together] for together in arrivals]
    while waiting or running:
        running += [driver.start(waiting.pop())] if waiting else []
        every, running = RunningBatch.concat(running), []
        for batch in every.split(np.array([driver.queue_of(step + 1) for step in every.inputs["steps"]])):
            with patch("haltwise_runtime.engine.driver._ROWS_A_CALL", 6 if is_cut else 1024):
                ended, left = driver.advance([batch])
            finished, running = finished + ended, running + [each for _, each in left]
    assert sum(len(each.requests) for each in finished) == sum(map(len, arrivals))
    for each in (*finished, *driver.run([request_for(network, *lone)])):
        for request, output, *executed in zip(each.requests, each.output[0], each.depths, each.sizes, strict=True):
            tokens, policy = network.encoder(haltwise.Batch.of([request.sample])), request.policy
            limits = {"threshold": policy.threshold or 1, "max_steps": policy.max_steps}
            readout = network.core(tokens, policy.threshold and network.rule, **limits, execution="masked")
            assert [np.trim_zeros(row, "b") for row in executed] == [row for (row,) in readout._executed()]
            wanted = logits(network.head(readout))[0]
            torch.testing.assert_close(torch.from_numpy(output[: len(wanted)]), wanted, atol=1e-4, rtol=1e-4)


@torch.inference_mode()
def test_halted_segments_send_no_rows_through_the_block():
    network, rows = make_network({}, Gated), []
    driver = driver_of(network)
    network.core.block.feed_forward[1].register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    request = request_for(network, haltwise.Sample(torch.arange(64), haltwise.windows(64, 16, "token")), 4, None)
    (finished,) = driver.run([Request(request.sample, request.policy.forcing([[1, 1, 2, 4]]))])
    assert (rows, finished.depths) == ([64, 32, 16, 16], [[1, 1, 2, 4]])
