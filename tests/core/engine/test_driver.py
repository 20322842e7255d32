"""The driver against the masked core, on each input alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from haltwise.engine.cohort import Cohort, Job
from haltwise.engine.driver import Driver
from haltwise.engine.eager import Eager
from haltwise.halting.rules import Change, Confidence, Cumulative, Patience, Summed
from haltwise.interfaces.network import Gated
from haltwise_classification.head import ClassHead
from haltwise_classification.tagging_head import TagHead
from haltwise_text.encoder import TextEmbedding

STACK = {"schedule": "AABC", "norm": "after", "rotary": False, "exits": "pooled", "pooling": "first+mean"}
TOKEN_EXITS = {"schedule": "ABBA", "exits": "token", "norm": "after"}
LOOPED = {"injection": True, "min_steps": 2, "cap": "linear"}


class ByStep(haltwise.StopRule):
    """As a plugin's might, it needs the step as a number."""

    def score(self, network, running):
        return (running.segments + running.step) % 3 / 2 if running.step % 2 else running.means[:, 0].sigmoid()


def make_network(options, rule):
    torch.manual_seed(0)
    shape = haltwise.CoreOptions(dim=16, heads=2, max_steps=4, **options)
    head = ClassHead(shape.pooled_dim, 3, smoothing=0, dropout=0)
    head = TagHead(16, 3, by_segment=True, dropout=0, weights=None) if options is TOKEN_EXITS else head
    network = haltwise.Network(
        TextEmbedding(TextEmbedding.Options(), 16), haltwise.Core(shape), head, stop_rule=rule(None)
    )
    for weight in (*network.core.exits.parameters(), *network.gate.parameters(), *network.encoder.parameters()):
        torch.nn.init.normal_(weight, std=0.4)
    return network.eval()


@st.composite
def jobs(draw, count=5):
    """Uneven, scattered segments with gaps in their ids, and a depth of any kind."""
    ids = torch.tensor(draw(st.lists(st.integers(0, max(0, count - 2)), min_size=1, max_size=7)), dtype=torch.int32)
    values = torch.randint(256, ids.shape, generator=torch.Generator().manual_seed(draw(st.integers(0, 99))))
    sample = haltwise.Sample(values, haltwise.Segments(ids, torch.zeros(count, 2), "token"))
    return Job(sample, draw(st.sampled_from([2, 4, 4])), draw(st.sampled_from([None, 0.15, 0.35, 0.55, 0.8, 1])))


def logits(output):
    return getattr(output, "logits", output)


@settings(max_examples=15)
@given(st.lists(st.lists(jobs(), min_size=1, max_size=3), min_size=1, max_size=3), jobs(count=1))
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
    ],
)
@torch.inference_mode()
def test_inputs_that_join_at_any_step_get_what_the_core_gives_them_alone(options, rule, arrivals, lone):
    network = make_network(options, rule)
    driver, running, finished = Driver(Eager(network, is_gated=True), network.core), [], []
    waiting = list(arrivals)
    while waiting or running:
        running += [driver.start(waiting.pop())] if waiting else []
        every, running = Cohort.joined(running), []
        for cohort in every.split(driver.blocks[every.inputs["steps"] + 1]):
            ended, left = driver.advance(cohort)
            finished, running = finished + ended, running + left
    assert sum(len(each.jobs) for each in finished) == sum(map(len, arrivals))
    for each in (*finished, *driver.run([lone])):
        for job, output, depths in zip(each.jobs, logits(each.output), each.depths, strict=True):
            tokens, asked = network.encoder(haltwise.Batch.of([job.sample])), job.threshold and network.rule
            readout = network.core(tokens, asked, threshold=job.threshold or 1, max_steps=job.cap, execution="masked")
            assert (
                depths
                == torch.nn.functional.pad(readout.depths[0], (0, len(depths) - readout.depths.shape[1])).tolist()
            )
            wanted = logits(network.head(readout))[0]
            torch.testing.assert_close(output[: len(wanted)], wanted, atol=1e-4, rtol=1e-4)


@torch.inference_mode()
def test_halted_segments_send_no_rows_through_the_block():
    network, rows = make_network({}, Gated), []
    driver = Driver(Eager(network, is_gated=True), network.core)
    network.core.block.feed_forward[1].register_forward_hook(lambda _, given, __: rows.append(len(given[0])))
    sample = haltwise.Sample(torch.arange(64), haltwise.windows(64, 16, "token"))
    (finished,) = driver.run([Job(sample, 4, forced=[1, 1, 2, 4])])
    assert (rows, finished.depths) == ([64, 32, 16, 16], [[1, 1, 2, 4]])
