"""Written tokens see only their past, a cache changes nothing, and the lab's options do what they say."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import Continuation, Core, CoreOptions, Gate, HaltwiseError, Tokens
from haltwise.model.lab import attention_weights, rounded
from haltwise.model.stopping import forced_depths

DIM = 16
CORES = [
    {},
    {"schedule": "ABBA", "exits": "token"},
    {"fillers": 3, "cap": "log", "step_embedding": False},
    {"attention": "average_hard", "norm": "after"},
    {"injection": True, "schedule": "AABB", "fillers": 1},
    {"pinned": True, "pooling": "first"},
]


def make_core(**options):
    torch.manual_seed(0)
    core = Core(CoreOptions(dim=DIM, heads=2, **options)).double()
    for weight in (core.step_embedding.project.weight, *core.exits.parameters()):
        torch.nn.init.normal_(weight, std=0.3)
    return core


def make_rule():
    """Halts at all sorts of depths, and would listen to the pooled read-out if that held anything."""
    torch.manual_seed(1)
    gate = Gate(DIM)
    gate.from_step.data.zero_()
    torch.nn.init.normal_(gate.segment_out.weight, std=0.7)
    own, _ = gate(torch.randn(500, DIM), torch.arange(500), torch.zeros(500, DIM), 2)
    gate.segment_out.bias.data -= own.mean().item() + 0.3
    return gate.rule(gates="segment")


@st.composite
def texts(draw):
    """A prefix, what is written after it, how much of that is real, and a reach."""
    batch, generator = draw(st.integers(1, 3)), torch.Generator().manual_seed(draw(st.integers(0, 999)))
    given, written = (torch.tensor(draw(st.lists(st.integers(1, 7), min_size=batch, max_size=batch))) for _ in range(2))
    before, after = (
        torch.randn(batch, int(each.max()), DIM, generator=generator).double() for each in (given, written)
    )
    prefix = Tokens.from_sequences(before, given, segment_size=draw(st.sampled_from([1, 2, None])))
    return prefix, after, written, draw(st.sampled_from([None, 2, 4]))


def test_the_test_rule_halts_written_tokens_at_mixed_depths():
    tokens = Tokens.from_sequences(torch.randn(4, 2, DIM)).followed_by(torch.randn(4, 20, DIM), torch.full((4,), 20))
    assert len(make_core()(tokens, make_rule()).depths[:, 2:].unique()) >= 3


@settings(max_examples=15)
@given(texts(), st.integers(0, 6))
@pytest.mark.parametrize("options", CORES)
def test_no_token_sees_the_future_through_attention_or_the_gate(options, text, kept):
    (prefix, values, lengths, reach), core, rule = text, make_core(**options), make_rule()
    other = torch.cat([values[:, :kept], torch.randn(len(values), 3, DIM).double()], dim=1)
    ours = core(prefix.followed_by(values, lengths, reach), rule)
    theirs = core(prefix.followed_by(other, torch.where(lengths < kept, lengths, other.shape[1]), reach), rule)
    shared = prefix.values.shape[1] + min(kept, values.shape[1])
    real = ~ours.is_padding[:, :shared]
    torch.testing.assert_close(ours.values[:, :shared][real], theirs.values[:, :shared][real])
    assert torch.equal(*(each.depths.gather(1, each.segment)[:, :shared][real] for each in (ours, theirs)))


def test_a_written_token_does_see_its_past_within_reach():
    core, values = make_core(max_steps=1), torch.randn(1, 5, DIM).double().requires_grad_()
    prefix = Tokens.from_sequences(torch.randn(1, 2, DIM).double())
    last = core(prefix.followed_by(values, torch.tensor([5]), reach=3)).values[0, 5]
    assert torch.autograd.grad(last.sin().sum(), values)[0][0].any(dim=1).tolist() == [False, True, True, True, False]


@settings(max_examples=15)
@given(texts(), st.integers(1, 3))
@pytest.mark.parametrize("options", CORES)
def test_cached_decoding_equals_a_full_masked_pass(options, text, at_once):
    (prefix, values, lengths, reach), core, rule = text, make_core(**options), make_rule()
    full = core(prefix.followed_by(values, lengths, reach), rule, execution="masked")
    wanted, begun = full.values[:, prefix.values.shape[1] :], lengths.clamp(max=at_once)
    continuation, everyone = Continuation(core, prefix, rule), torch.arange(len(values))
    torch.testing.assert_close(continuation.begin(values[:, :at_once], begun, reach), wanted[everyone, begun - 1])
    for place in range(at_once, values.shape[1]):
        running = everyone[lengths > place]
        torch.testing.assert_close(continuation.add(values[running, place], running.tolist()), wanted[running, place])
    assert continuation.depths == [list(filter(None, depths)) for depths in full._executed()[0]]


def test_the_cache_grows_and_a_halted_token_costs_no_later_step():
    core, rows = make_core(), []
    prefix, values = Tokens.from_sequences(torch.randn(1, 1, DIM).double()), torch.randn(1, 90, DIM).double()
    rule = forced_depths(torch.tensor([[1, 4, 2]]))
    full = core(prefix.followed_by(values, torch.tensor([90])), rule)
    core.block.feed_forward[1].register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    continuation = Continuation(core, prefix, rule)
    continuation.begin(values[:, :1], torch.tensor([1]))
    found = torch.cat([continuation.add(values[:, place], [0]) for place in range(1, 90)])
    torch.testing.assert_close(found, full.values[0, 2:])
    assert sum(rows) == 30 * (1 + 4 + 2) + 1


@pytest.mark.parametrize(
    ("options", "depths"),
    [
        ({"cap": "linear", "cap_rate": 0.5}, [1, 3, 6]),
        ({"cap": "log"}, [1, 3, 4]),
        ({"cap": "log", "min_steps": 2}, [2, 3, 4]),
    ],
)
def test_a_cap_grows_with_each_inputs_own_length(options, depths):
    tokens = Tokens.from_sequences(torch.randn(3, 16, DIM), torch.tensor([1, 5, 16]), segment_size=None)
    assert make_core(max_steps=6, **options)(tokens).depths.flatten().tolist() == depths


def test_a_growing_cap_needs_a_prefix():
    nothing = Tokens.from_sequences(torch.zeros(1, 1, DIM), torch.tensor([0]))
    with pytest.raises(HaltwiseError, match="need an input before the written tokens"):
        make_core(cap="log")(nothing.followed_by(torch.randn(1, 3, DIM), torch.tensor([3])))


def test_injection_adds_the_input_before_each_later_step():
    core, values = make_core(injection=True, norm="after", step_embedding=False), torch.randn(1, 4, DIM).double()
    once = core(Tokens.from_sequences(values), max_steps=1).values
    twice = core(Tokens.from_sequences(once + values), max_steps=1).values
    torch.testing.assert_close(core(Tokens.from_sequences(values), max_steps=2).values, twice)


def test_fillers_are_tokens_before_the_input_that_no_head_sees():
    core, tokens = make_core(fillers=2), Tokens.from_sequences(torch.randn(1, 4, DIM).double())
    plain = make_core()
    plain.load_state_dict({name: each for name, each in core.state_dict().items() if name != "fillers"})
    by_hand = Tokens.from_sequences(torch.cat([core.fillers[None], tokens.values], dim=1))
    by_hand = replace(by_hand, positions=torch.tensor([-3.0, -2, 0, 1, 2, 3]).view(1, 6, 1))
    torch.testing.assert_close(core(tokens).values, plain(by_hand).values[:, 2:])


@given(st.lists(st.floats(2**-10, 2**10, width=32), min_size=1, max_size=8), st.integers(1, 23))
def test_rounding_gives_a_nearest_number_of_so_many_bits(numbers, bits):
    numbers = np.array([*numbers, *(-each for each in numbers)])
    found, unit = rounded(torch.tensor(numbers).float(), bits).double().numpy(), 2.0 ** (np.frexp(numbers)[1] - bits)
    assert (found % unit == 0).all()
    assert (np.abs(found - numbers) <= unit / 2).all()


def test_hard_attention_averages_the_top_scores_and_learns_as_softmax():
    scores = torch.tensor([2.0, 1.0, 2.0, -torch.inf], requires_grad=True)
    weights = attention_weights(scores, is_hard=True, bits=None)
    assert weights.tolist() == [0.5, 0, 0.5, 0]
    torch.testing.assert_close(*(torch.autograd.grad(each[0], scores) for each in (weights, scores.softmax(0))))


def test_fewer_bits_move_the_cores_result_further():
    tokens = Tokens.from_sequences(torch.randn(2, 6, DIM))
    exact, *others = (make_core(bits=bits).float()(tokens).values for bits in (None, 20, 8, 3))
    errors = [float((each - exact).abs().max().detach()) for each in others]
    assert 0 < 100 * errors[0] < errors[1] < errors[2] / 4
