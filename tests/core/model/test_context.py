"""What a block sees of other tokens, against torch's own convolutions and recurrent layers."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
from networks import stopping_at

DIM = 4


class Probe(haltwise.Block):
    def __init__(self, mix):
        super().__init__()
        self.mix = mix

    def project(self, rows, rotation):
        return rows, rows

    def update(self, rows, queries, context):
        return self.mix(context)


def core_of(mix, steps, **options):
    core = haltwise.Core(haltwise.CoreOptions(dim=DIM, heads=1, max_steps=steps, **options), [Probe(mix)])
    core.step_embedding.project.weight.data.zero_()
    return core


def tokens_of(images):
    batch = haltwise.Batch.of([haltwise.Sample(each, haltwise.tiles(*each.shape[:2], 2)) for each in images])
    return batch.tokens(batch.values)


sizes = st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=3)


@settings(max_examples=25)
@given(sizes, st.sampled_from(["packed", "masked"]))
def test_neighbours_make_a_convolution_over_tiles_and_padding(sizes, execution):
    torch.manual_seed(0)
    images, weight = [torch.randn(*size, DIM) for size in sizes], torch.randn(DIM, DIM, 3, 3)
    offsets = [(y, x) for y in (-1, 0, 1) for x in (-1, 0, 1)]
    core = core_of(lambda context: torch.einsum("rkc,ock->ro", context.neighbours(offsets), weight.flatten(2)), 1)
    readout = core(tokens_of(images), execution=execution)
    for values, is_padding, image in zip(readout.values, readout.is_padding, images, strict=True):
        expected = F.conv2d(image.permute(2, 0, 1), weight, padding=1).flatten(1).T
        torch.testing.assert_close(values[~is_padding], core.read_out(expected), atol=1e-4, rtol=1e-4)


@settings(max_examples=25)
@given(sizes, st.sampled_from(["packed", "masked"]), st.integers(0, 99))
def test_sequences_are_in_order_and_hold_the_last_kv_of_halted_tokens(sizes, execution, seed):
    torch.manual_seed(seed)
    images, depths = [torch.randn(*size, DIM) for size in sizes], torch.randint(1, 4, (len(sizes), 9))
    core = core_of(lambda context: context.rows(context.sequences()[0].cumsum(dim=1).sin()), 3)
    readout = core(tokens := tokens_of(images), stopping_at(depths), execution=execution)
    for index, image in enumerate(images):
        is_real, states = ~tokens.is_padding[index], image.flatten(0, 1)
        kv = states
        for step in (1, 2, 3):
            runs = (depths[index, tokens.segment[index, is_real]] >= step)[:, None]
            kv = torch.where(runs, states, kv)
            states = torch.where(runs, kv.cumsum(dim=0).sin(), states)
        torch.testing.assert_close(readout.values[index, is_real], core.read_out(states), atol=1e-4, rtol=1e-4)


def test_offsets_in_the_wrong_number_of_axes_are_named():
    with pytest.raises(haltwise.HaltwiseError, match="2 axes, but the block's offsets have 1"):
        core_of(lambda context: context.neighbours([0]), 1)(tokens_of([torch.randn(2, 2, DIM)]))


def test_a_block_that_reads_its_neighbours_refuses_a_store_that_hides_them():
    with pytest.raises(haltwise.HaltwiseError, match=r"needs core\.store=keep, not hide"):
        core_of(lambda context: context.neighbours([(0, 0)]), 1, store="hide")(tokens_of([torch.randn(2, 2, DIM)]))


def test_a_rules_memory_follows_its_segments_as_others_halt():
    depths = torch.tensor([[3, 1, 4], [2, 4, 1]])

    def count_down(running):
        left = (depths[running.inputs, running.segments] if running.memory is None else running.memory) - 1
        return haltwise.Scores((left == 0).float(), left)

    core = haltwise.Core(haltwise.CoreOptions(dim=8, max_steps=6))
    assert torch.equal(core(haltwise.Tokens.from_sequences(torch.randn(2, 3, 8)), count_down).depths, depths)
