from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.model.attention import KV, Queries, attention, groups_of, onnx_attention
from haltwise.model.indexing import PaddedIndex

DIM, HEADS = 8, 2


def by_hand(queries, kv):
    """One sequence, a head at a time."""
    heads = zip(queries.chunk(HEADS, 1), kv[:, :DIM].chunk(HEADS, 1), kv[:, DIM : 2 * DIM].chunk(HEADS, 1), strict=True)
    return torch.cat([(asked @ keys.T / (DIM / HEADS) ** 0.5).softmax(1) @ values for asked, keys, values in heads], 1)


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 6), st.integers(1, 9)), min_size=1, max_size=5), st.sampled_from([0, 200, 1e9])
)
def test_each_sequence_attends_to_its_own_keys_however_the_batch_is_grouped(lengths, call_flops):
    torch.manual_seed(0)
    asking, seen = map(np.array, zip(*lengths, strict=True))
    queries, kv = torch.randn(asking.sum(), DIM), torch.randn(seen.sum(), 2 * DIM + 3)
    with mock.patch("haltwise.model.attention._CALL_FLOPS", call_flops):
        found = attention(Queries(queries, PaddedIndex(asking)), KV(kv, PaddedIndex(seen)), HEADS)
    wanted = map(by_hand, queries.split(asking.tolist()), kv.split(seen.tolist()))
    torch.testing.assert_close(found, torch.cat(list(wanted)))


@pytest.mark.parametrize("back_end", ["sdpa", "onnx"])
def test_a_log_weight_counts_a_key_so_many_times(back_end):
    queries, kv, log_weight = torch.randn(2, DIM), torch.randn(3, 2 * DIM), torch.tensor([3.0, 0, 1]).log()
    if back_end == "onnx":
        found = onnx_attention(queries[None], kv[None, :, :DIM], kv[None, :, DIM:], log_weight[None], HEADS)[0]
    else:
        weighted = KV(kv, PaddedIndex(np.array([3])), log_weight.numpy())
        found = attention(Queries(queries, PaddedIndex(np.array([2]))), weighted, HEADS)
    torch.testing.assert_close(found, by_hand(queries, kv[[0, 0, 0, 2]]))


def test_one_long_input_does_not_pad_the_attention_of_short_ones():
    lengths = np.array([14, 15, 16, 500, 512])
    assert groups_of(lengths, lengths, 256) == [slice(0, 3), slice(3, 4), slice(4, 5)]
