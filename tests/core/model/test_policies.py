"""Windows, merging, logits and the trimmed last step, against calculations that share nothing with them."""

from dataclasses import replace
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import Batch, Core, CoreOptions, HaltwiseError, Sample, Tokens, tiles
from haltwise.model.stopping import forced_depths

DIM = 8


def make_core(**options):
    torch.manual_seed(0)
    return Core(CoreOptions(**{"dim": DIM, "heads": 1, "rotary": False, **options})).double()


def grid_tokens(rows, columns):
    """Tiles of 2 by 2 tokens."""
    batch = Batch.of([Sample(torch.zeros(2 * rows, 2 * columns), tiles(2 * rows, 2 * columns, 2))])
    return batch.tokens(torch.randn(1, 2 * rows, 2 * columns, DIM).double())


@settings(max_examples=20)
@given(st.integers(1, 4), st.integers(1, 5), st.sampled_from([0, 1, 2, "input"]), st.randoms())
def test_a_segment_halts_when_all_in_its_window_are_sure(rows, columns, window, random):
    sure_at = np.array([[random.randint(1, 4) for _ in range(columns)] for _ in range(rows)])
    readout = make_core(window=window)(grid_tokens(rows, columns), forced_depths(torch.tensor(sure_at).view(1, -1)))
    reach = 9 if window == "input" else window
    wanted = [
        sure_at[max(y - reach, 0) : y + reach + 1, max(x - reach, 0) : x + reach + 1].max()
        for y, x in product(range(rows), range(columns))
    ]
    assert readout.depths[0].tolist() == wanted


def test_a_window_counts_segments_whatever_their_size_and_stays_within_an_input_and_a_part():
    tokens = Tokens.from_sequences(torch.randn(2, 8, DIM).double())
    segment = torch.tensor([[0, 0, 0, 0, 1, 2, 2, 3]] * 2)
    part = torch.tensor([[0] * 8, [0] * 5 + [1] * 3])
    rule = forced_depths(torch.tensor([[1, 4, 1, 1]] * 2))
    depths = make_core(window=1)(replace(tokens, segment=segment, part=part), rule).depths
    assert depths.tolist() == [[4, 4, 4, 1], [4, 4, 1, 1]]


def test_a_rule_sees_positions_and_running_neighbours():
    seen, halts = [], forced_depths(torch.tensor([[4, 1, 4, 4, 4, 4]]))
    make_core()(
        grid_tokens(2, 3), lambda running: seen.append((running.positions, running.neighbours())) or halts(running)
    )
    assert seen[0][0].tolist() == [[0, 0], [0, 2], [0, 4], [2, 0], [2, 2], [2, 4]]
    assert seen[0][1][0].tolist() == [1, 3, 4, -1, -1]
    assert seen[1][1].tolist() == [[2, 3, -1, -1], [3, 4, -1, -1], [0, 3, -1, -1], [0, 1, 2, 4], [1, 3, -1, -1]]


@pytest.mark.parametrize("execution", ["packed", "masked"])
def test_merging_equal_tokens_changes_nothing(execution):
    values = torch.randn(1, 3, DIM).double()[:, [0, 1, 1, 2, 1, 2]]
    core, tokens = make_core(store="merge"), Tokens.from_sequences(values)
    merged = core(tokens, forced_depths(torch.tensor([[4, 1, 2, 4, 4, 1]])), execution=execution)
    assert merged.depths.tolist() == [[4, 1, 2, 4, 4, 1]]
    torch.testing.assert_close(merged.values, core(tokens).values, atol=1e-6, rtol=0)


def test_merged_tokens_go_on_as_their_mean_and_never_join_a_pinned_one():
    core = make_core(store="merge", pinned=True, pooling="first", max_steps=2, step_embedding=False)
    values = torch.randn(1, 3, DIM).double()[:, [0, 0, 1, 2]]  # The second is most like the class token.
    readout = core(Tokens.from_sequences(values), forced_depths(torch.tensor([[1, 1, 1, 2]])))
    (first, _) = core.trajectory(Tokens.from_sequences(values))
    copies = torch.stack([first[0], *[first[1:].mean(dim=0)] * 3])
    wanted = core(Tokens.from_sequences(copies[None]), max_steps=1).values
    torch.testing.assert_close(readout.values, wanted, atol=1e-6, rtol=0)


@pytest.mark.parametrize("options", [{"store": "merge"}, {"window": 1}])
def test_written_tokens_are_refused(options):
    tokens = Tokens.from_sequences(torch.randn(1, 2, DIM)).followed_by(torch.randn(1, 2, DIM), torch.tensor([2]))
    with pytest.raises(HaltwiseError, match=r"core\.store must be keep, and core\.window 0"):
        make_core(**options)(tokens)
