import copy
import math
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import Core, CoreOptions, Gate, HaltwiseError, Scores, Tokens
from haltwise.model.positions import rotate_, rotation
from haltwise.model.state import State
from haltwise.model.stopping import forced_depths

DIM = 16
EXECUTIONS = ["packed", "masked"]
FOLDED = {"schedule": "AABB", "own_norms": True, "norm": "after", "layer_scale": True, "exits": "token"}
PADDED = {"fillers": 2, "injection": True, "schedule": "AABB", "cap": "linear"}
PINNED = {"pinned": True, "pooling": "first", "schedule": "ABBC", "exits": "token"}
HIDDEN = {"store": "hide", "pinned": True, "fillers": 1}
MERGED = {"store": "merge", "pinned": True, "schedule": "ABBC", "exits": "token", "injection": True}
WINDOWED = {"window": 1, "pinned": True, "schedule": "ABCD", "drift": True}
DEVICES = ["cpu", *([torch.accelerator.current_accelerator().type] if torch.accelerator.is_available() else [])]


def make_core(**options):
    torch.manual_seed(0)
    core = Core(CoreOptions(**{"dim": DIM, "heads": 2, **options})).double()
    torch.nn.init.normal_(core.step_embedding.project.weight, std=0.3)
    for weight in (*core.exits.parameters(), *core.drift.parameters()):
        torch.nn.init.normal_(weight, std=0.1)
    return core


def make_gate():
    """Scores spread around one half, so that segments halt at all sorts of depths."""
    torch.manual_seed(1)
    gate, probe = Gate(DIM), torch.randn(500, DIM)
    gate.from_step.data.zero_()
    for layer in (gate.segment_out, gate.input_out):
        torch.nn.init.normal_(layer.weight, std=0.7)
    own, shared = gate(probe, torch.arange(500), probe.flip(0) / 2, 2)
    gate.segment_out.bias.data -= own.mean().item() + 0.5
    gate.input_out.bias.data -= shared.mean().item() + 1.0
    return gate


@st.composite
def batches(draw):
    """Uneven, scattered segments with gaps in their ids, and padding anywhere."""
    batch, length = draw(st.integers(1, 4)), draw(st.integers(1, 9))
    line = st.lists(st.integers(-1, 4), min_size=length, max_size=length).filter(lambda ids: max(ids) >= 0)
    segment = torch.tensor(draw(st.lists(line, min_size=batch, max_size=batch)))
    generator = torch.Generator().manual_seed(draw(st.integers(0, 999)))
    values = torch.randn(batch, length, DIM, generator=generator, dtype=torch.double)
    return Tokens(values, segment < 0, segment, 5 * torch.rand(batch, length, 2, generator=generator) - 0.5)


def alone(tokens, index):
    real = ~tokens.is_padding[index]
    parts = (tokens.values, tokens.is_padding, tokens.segment, tokens.positions)
    return Tokens(*(part[index, real][None] for part in parts))


def rows_through_feed_forward(core, *arguments, **options):
    rows = []
    hook = core.block.feed_forward[1].register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    core(*arguments, **options)
    hook.remove()
    return sum(rows)


@settings(max_examples=25)
@given(batches(), st.sampled_from([0.3, 0.5, 0.7, 1.0]), st.booleans(), st.sampled_from(["both", "segment", "input"]))
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"schedule": "ABBA"},
        {"checkpointing": True},
        {"backprop_steps": 2},
        FOLDED,
        PADDED,
        PINNED,
        HIDDEN,
        MERGED,
        {"store": "merge"},
        WINDOWED,
    ],
)
def test_packed_equals_masked_in_outputs_depths_and_gradients(options, tokens, threshold, rotary, gates):
    core, rule = make_core(rotary=rotary, **options), make_gate().rule(gates=gates)
    tokens.values.requires_grad_()
    results = []
    for execution in EXECUTIONS:
        readout = core(tokens, rule, threshold=threshold, execution=execution)
        gradients = torch.autograd.grad(
            readout.values.sin().sum(), [tokens.values, *core.parameters()], materialize_grads=True
        )
        results.append((readout.values, readout.depths, gradients))
    torch.testing.assert_close(*results, atol=1e-6, rtol=1e-6)  # The weights of merged keys are float32.
    with torch.no_grad():  # Here the packed path writes into its cache in place.
        torch.testing.assert_close(core(tokens, rule, threshold=threshold).values, results[0][0])


@settings(max_examples=25)
@given(batches())
def test_neighbours_and_padding_change_nothing(tokens):
    core, rule = make_core(), make_gate().rule()
    tokens.values[tokens.is_padding] = math.nan
    for execution in EXECUTIONS:
        together = core(tokens, rule, execution=execution)
        for index in range(len(tokens.values)):
            single = core(alone(tokens, index), rule)
            torch.testing.assert_close(together.pooled()[index], single.pooled()[0])
            assert (
                together.depths[index][together.sizes[index] > 0].tolist() == single.depths[single.sizes > 0].tolist()
            )


@pytest.mark.parametrize(("exits", "pinned"), [("token", False), ("pooled", False), ("token", True)])
@pytest.mark.parametrize("pooling", ["mean", "first+mean", "first+second"])
@pytest.mark.parametrize("store", ["keep", "merge"])
@torch.no_grad()
def test_a_rule_sees_the_pooled_read_out_that_the_head_would_get(exits, pinned, pooling, store):
    core, seen = make_core(exits=exits, pinned=pinned, pooling=pooling, store=store), []
    tokens = Tokens.from_sequences(torch.randn(2, 6, DIM, dtype=torch.double), torch.tensor([6, 5]), segment_size=2)
    rule, state = forced_depths(torch.tensor([[1, 4, 2], [3, 1, 4]])), core.start(tokens)
    for _ in range(3):
        wanted = core.finish(core.step(copy.deepcopy(state))).pooled()
        state = core.step(state, lambda running: seen.append(running.pooled) or rule(running))
        torch.testing.assert_close(seen[-1].float(), wanted.float())


@settings(max_examples=30)
@given(batches(), st.sampled_from([0, 200]))
def test_attention_in_groups_of_like_length_equals_the_masked_path(tokens, call_flops):
    core, rule = make_core(schedule="AABB"), make_gate().rule()
    with mock.patch("haltwise.model.attention._CALL_FLOPS", call_flops):
        values = [core(tokens, rule, execution=each).values for each in EXECUTIONS]
    torch.testing.assert_close(*values)
    torch.testing.assert_close(*(torch.autograd.grad(each.sin().sum(), core.block.parameters()) for each in values))


def test_the_test_gate_really_halts_at_mixed_depths():
    core = make_core()
    tokens = Tokens.from_sequences(torch.randn(8, 9, DIM, dtype=torch.double), segment_size=2)
    assert len(core(tokens, make_gate().rule()).depths.unique()) >= 3


@pytest.mark.parametrize("execution", EXECUTIONS)
@pytest.mark.parametrize("store", ["keep", "hide"])
@pytest.mark.parametrize(("pinned", "depths"), [(False, [1, 1, 3, 2]), (True, [3, 1, 3, 2])])
def test_matches_a_token_by_token_calculation(execution, store, pinned, depths):
    """A halted token keeps its state, and others see its last keys and values, or nothing. The first is pooled."""
    core = make_core(heads=1, rotary=False, max_steps=3, store=store, pinned=pinned, pooling="first")
    values, block = torch.randn(1, 4, DIM, dtype=torch.double), core.block
    states, seen = list(values[0]), {}
    for step in (1, 2, 3):
        running, queries = [token for token in range(4) if depths[token] >= step], {}
        seen = seen if store == "keep" else {}
        for token in running:
            states[token] = states[token] + core.step_embedding(step)[-1]
            queries[token], *seen[token] = block.attention_in(block.attention_norm(states[token])).chunk(3)
        for token in running:
            weights = torch.stack([queries[token] @ key / DIM**0.5 for key, _ in seen.values()]).softmax(0)
            mixed = sum(weight * value for weight, (_, value) in zip(weights, seen.values(), strict=True))
            states[token] = states[token] + block.attention_out(mixed)
            states[token] = states[token] + block.feed_forward(states[token])
    tokens = replace(Tokens.from_sequences(values), segment=torch.tensor([[0, 0, 1, 2]]))
    readout = core(tokens, forced_depths(torch.tensor([[1, 3, 2]])), execution=execution)
    torch.testing.assert_close(readout.values[0], core.read_out(torch.stack(states)))
    assert readout.token_depths().tolist() == depths
    assert np.vdot(*readout._executed()) == sum(depths)


@settings(max_examples=15)
@given(st.lists(st.tuples(batches(), st.sampled_from([0.3, 0.6, 1]), st.sampled_from([2, 4])), min_size=2, max_size=4))
@pytest.mark.parametrize(
    "options", [{"min_steps": 2, "injection": True}, FOLDED | {"own_norms": False}, PINNED, HIDDEN, MERGED, WINDOWED]
)
@torch.no_grad()
def test_inputs_that_come_and_go_at_any_step_get_what_they_get_in_a_masked_batch_of_their_own(options, arrivals):
    core, gate = make_core(**options), make_gate()
    torch.nn.init.normal_(gate.from_step)

    def summed(running):
        shares = gate.logits(running, None, None, "segment").sigmoid()
        total = shares if running.memory is None else shares + running.memory
        return Scores(total.clamp(max=1), total, shares)

    waiting, running, wanted, found = list(arrivals), [], [], {}
    while waiting or running:
        if waiting:
            tokens, threshold, cap = waiting.pop()
            limits, first = {"threshold": threshold, "max_steps": cap}, len(wanted)
            wanted += by_input(core(tokens, summed, **limits, execution="masked"))
            running.append((core.start(tokens, **limits), np.arange(first, len(wanted))))
        states, numbers = zip(*running, strict=True)
        every, numbers, running = State.concat(states), np.concatenate(numbers), []
        blocks = np.array([core.options.block_at(step + 1) for step in every.steps.tolist()])
        for chosen in (blocks == block for block in set(blocks)):
            state = core.step(every.select(chosen), summed)
            if (is_done := state.active.counts == 0).any():
                found |= zip(numbers[chosen][is_done], by_input(core.finish(state.select(is_done))), strict=True)
            if not is_done.all():
                running.append((state.select(~is_done), numbers[chosen][~is_done]))
    torch.testing.assert_close([found[number] for number in range(len(wanted))], wanted, atol=1e-5, rtol=1e-5)


def by_input(readout):
    """Its real tokens' read-outs, and its segments' depths."""
    rows = zip(readout.values, readout.is_padding, readout.depths, readout.sizes, strict=True)
    return [(values[~is_padding], depths[sizes > 0]) for values, is_padding, depths, sizes in rows]


def test_inputs_that_need_different_blocks_cannot_step_together():
    core, tokens = make_core(schedule="ABCD"), Tokens.from_sequences(torch.randn(1, 2, DIM))
    with pytest.raises(HaltwiseError, match="need different blocks"):
        core.step(State.concat([core.step(core.start(tokens)), core.start(tokens)]))


@settings(max_examples=25)
@given(batches())
def test_the_rule_sees_what_finishing_now_would_give(tokens):
    core, gate, seen = make_core(), make_gate().rule(), []
    state = core.start(tokens)
    while not state.is_done:
        seen.clear()
        state = core.step(state, lambda running: seen.append(running) or gate(running))
        for running in seen:
            now = core.finish(state)
            torch.testing.assert_close(running.pooled, now.pooled().float())
            torch.testing.assert_close(running.means, now.segment_means()[running.inputs, running.segments].float())


def test_halted_segments_send_no_rows_through_the_block():
    core, rule = make_core(), forced_depths(torch.tensor([[1, 1, 2, 4]]))
    tokens = Tokens.from_sequences(torch.randn(1, 64, DIM), segment_size=16)
    assert rows_through_feed_forward(core, tokens, rule) == 128
    assert rows_through_feed_forward(core, tokens, rule, execution="masked") == 256


def test_one_deep_input_does_not_hold_its_batch_back():
    tokens, depths = Tokens.from_sequences(torch.randn(8, 1, DIM)), torch.tensor([[1]] * 7 + [[8]])
    assert rows_through_feed_forward(make_core(max_steps=8), tokens, forced_depths(depths)) == 15


def test_padding_sends_no_rows_through_the_block():
    tokens = Tokens.from_sequences(torch.randn(2, 9, DIM), torch.tensor([9, 2]))
    assert rows_through_feed_forward(make_core(max_steps=2), tokens) == 22


@settings(max_examples=20)
@given(batches())
def test_a_higher_threshold_never_halts_an_input_sooner(tokens):
    core, rule = make_core(), make_gate().rule(gates="input")
    depths = torch.stack([core(tokens, rule, threshold=each).depths.amax(1) for each in (0, 0.2, 0.4, 0.6, 1)])
    assert (depths.diff(dim=0) >= 0).all()
    assert (depths[0] == 1).all()
    assert (depths[-1] == 4).all()


def test_a_saturated_gate_still_runs_to_the_cap_at_threshold_one():
    gate = make_gate()
    torch.nn.init.constant_(gate.input_out.bias, 100)
    assert make_core()(Tokens.from_sequences(torch.randn(1, 1, DIM)), gate.rule(), threshold=1).depths.item() == 4


def test_min_steps_and_each_inputs_own_threshold_and_cap():
    tokens, rule = Tokens.from_sequences(torch.randn(3, 2, DIM), segment_size=None), make_gate().rule()
    limits = {"threshold": torch.tensor([0.0, 1, 1]), "max_steps": torch.tensor([4, 3, 20])}
    readout = make_core(min_steps=2)(tokens, rule, **limits)
    assert readout.depths.flatten().tolist() == [2, 3, 20]
    assert readout.values.isfinite().all()


@pytest.mark.parametrize("execution", EXECUTIONS)
def test_a_step_after_everything_has_halted_changes_nothing(execution):
    core, rule = make_core(), make_gate().rule()
    state = core.step(core.start(Tokens.from_sequences(torch.randn(1, 1, DIM)), threshold=0, execution=execution), rule)
    again = core.finish(core.step(state, rule))
    assert again.depths.item() == 1
    assert again.values.isfinite().all()
    assert torch.equal(again.values, core.finish(state).values)


def test_more_steps_add_no_weights():
    shallow, deep = make_core(max_steps=2), copy.deepcopy(make_core(max_steps=12))
    assert sum(map(torch.numel, shallow.parameters())) == sum(map(torch.numel, deep.parameters()))
    tokens = Tokens.from_sequences(torch.randn(2, 3, DIM))
    deep.load_state_dict(shallow.state_dict())
    torch.testing.assert_close(deep(tokens, max_steps=2).values, shallow(tokens).values)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("execution", EXECUTIONS)
def test_mixed_precision_stays_near_float32(device, dtype, execution):
    core = make_core().float().to(device)
    values, lengths = torch.randn(3, 6, DIM, device=device), torch.tensor([6, 3, 1], device=device)
    tokens = Tokens.from_sequences(values, lengths, segment_size=2)
    rule = forced_depths(torch.tensor([[1, 4, 2], [3, 1, 0], [2, 0, 0]], device=device))
    with torch.autocast(device, dtype):
        low = core(tokens, rule, execution=execution).values
        gated = core(tokens, make_gate().float().to(device).rule(), execution=execution).values
    (low.sin().sum() + gated.sin().sum()).backward()
    assert all(weight.grad.isfinite().all() for weight in core.parameters())
    torch.testing.assert_close(low.float(), core(tokens, rule).values, atol=0.08, rtol=0)


def test_rotary_scores_depend_on_offsets_alone():
    pair = torch.randn(2, 8)

    def score(query_at, key_at):
        turned = pair.clone()
        rotate_(turned, rotation(torch.tensor([query_at, key_at]), 8))
        return turned[0] @ turned[1]

    torch.testing.assert_close(score([1.0, 2.0], [4.0, 3.0]), score([6.0, 9.0], [9.0, 10.0]))
    assert not torch.isclose(score([1.0, 2.0], [4.0, 3.0]), score([1.0, 2.0], [4.0, 9.0]))


def test_unusable_batches_are_refused():
    with pytest.raises(HaltwiseError, match="at least one real token"):
        make_core()(Tokens.from_sequences(torch.randn(2, 3, DIM), torch.tensor([3, 0])))
    with pytest.raises(HaltwiseError, match="8 channels"):
        make_core()(Tokens.from_sequences(torch.randn(2, 3, 8)))


def kept_for_backward(core, tokens):
    """The gradients, and how many numbers were stored for them."""
    sizes = []
    torch.manual_seed(2)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: sizes.append(each.numel()) or each, lambda each: each):
        loss = core(tokens, forced_depths(torch.tensor([[4, 2, 3]] * 2))).values.sin().sum()
    return torch.autograd.grad(loss, [tokens.values, *core.block.parameters()]), sum(sizes)


def test_checkpointing_keeps_less_and_changes_no_gradient():
    tokens = Tokens.from_sequences(torch.randn(2, 30, DIM).double().requires_grad_(), segment_size=10)
    (plain, large), (again, small) = (
        kept_for_backward(make_core(dropout=0.2, checkpointing=each), tokens) for each in (False, True)
    )
    torch.testing.assert_close(plain, again)
    assert small < large / 4


def test_truncation_differentiates_the_last_steps_and_still_reaches_the_encoder():
    core, values = make_core(backprop_steps=1, rotary=False), torch.randn(1, 5, DIM).double().requires_grad_()
    readout = core(Tokens.from_sequences(values))
    ours = torch.autograd.grad(readout.values.sin().sum(), [values, *core.block.parameters()])
    plain = make_core(rotary=False)
    state = plain.start(Tokens.from_sequences(values))
    with torch.no_grad():
        for _ in range(3):
            state = plain.step(state)
    state.rows.requires_grad_()
    last = plain.finish(plain.step(state)).values
    theirs = torch.autograd.grad(last.sin().sum(), [state.rows, *plain.block.parameters()])
    torch.testing.assert_close((readout.values, ours[0][0], ours[1:]), (last, theirs[0], theirs[1:]))


def test_a_schedule_gives_each_letter_a_block_and_has_an_end():
    core, used = make_core(schedule="BABC"), []
    for index, block in enumerate([core.block, *core.other_blocks]):
        block.feed_forward[1].register_forward_hook(lambda *_, index=index: used.append(index))
    core(tokens := Tokens.from_sequences(torch.randn(1, 3, DIM).double()))
    assert used == [0, 1, 0, 2]
    with pytest.raises(HaltwiseError, match="no block for step 5"):
        core(tokens, max_steps=5)
