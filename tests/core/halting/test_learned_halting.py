"""ACT, Ponder and REINFORCE against hand calculations, and every objective with every head."""

import itertools
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

import haltwise
import toys
from haltwise.config.layers import read_layers
from haltwise.halting.act import Act, step_weights
from haltwise.halting.depth import DepthController
from haltwise.halting.ponder import Ponder, halting_logs
from haltwise.halting.reinforce import Reinforce
from haltwise.halting.rollouts import segment_losses, token_shares
from haltwise.halting.rules import Cumulative, Summed
from haltwise.halting.supervised import Supervised, divergence, is_best_stop
from haltwise.model.stopping import forced_depths
from haltwise_asr.head import CtcHead
from haltwise_classification.multilabel_head import MultiLabelHead
from haltwise_classification.tagging_head import TagHead
from haltwise_detection.head import DenseHead
from haltwise_detection.losses import Truth
from networks import TARGETS, loss_at, make_network, make_tokens


def constant_gate(network, chance, gates="segment"):
    for weight in network.gate.parameters():
        torch.nn.init.zeros_(weight)
    layer, network.gates = getattr(network.gate, f"{gates}_out"), gates
    torch.nn.init.constant_(layer.bias, math.log(chance / (1 - chance)))
    return layer.bias


def run(cls, network, tokens, targets=TARGETS, **options):
    return cls(cls.Options(**options)).losses(network, tokens, targets, 1.0)


def test_act_by_hand_in_training_and_at_inference():
    network, tokens = make_network(), make_tokens()
    bias, network.stop_rule = constant_gate(network, 0.1), Summed(None)
    steps = [network.core(tokens, max_steps=count) for count in (1, 2, 3)]
    mixed = replace(steps[2], values=0.1 * steps[0].values + 0.1 * steps[1].values + 0.8 * steps[2].values)
    losses = run(Act, network, tokens, full_share=0)
    torch.testing.assert_close(losses.task, network.head.loss(network.head(mixed), TARGETS).mean())
    assert losses.termination.item() == pytest.approx(3 + 0.8)
    assert torch.autograd.grad(losses.termination, bias)[0].item() == pytest.approx(-2 * 0.1 * 0.9)
    torch.testing.assert_close(network.core(tokens, network.rule, threshold=0.99).values, mixed.values)
    torch.testing.assert_close(network.core(tokens, network.rule, threshold=1).values, steps[2].values)


def test_act_gives_the_remainder_to_the_halting_step():
    weights, remainder = step_weights(torch.tensor([0.3, 0.9, 0.5]).view(3, 1, 1), torch.tensor([[2]]))
    assert (weights.flatten().tolist(), remainder.item()) == (pytest.approx([0.3, 0.7, 0]), pytest.approx(0.7))


@pytest.mark.parametrize("execution", ["packed", "masked"])
@pytest.mark.parametrize("gates", ["both", "segment", "input"])
def test_act_really_stops_and_mixes_as_it_was_trained(execution, gates):
    network, tokens = make_network(max_steps=6, min_steps=2), make_tokens()
    network.stop_rule, network.gates = Summed(None), gates
    for layer in (network.gate.segment_out, network.gate.input_out):
        torch.nn.init.normal_(layer.weight, std=0.6)
        torch.nn.init.zeros_(layer.bias)
    trained = run(Act, network, tokens, full_share=0).readout
    with torch.no_grad():
        inferred = network.core(tokens, network.rule, threshold=0.99, execution=execution)
    assert inferred.token_depths().min() < 6
    torch.testing.assert_close((inferred.values, inferred.depths), (trained.values, trained.depths))


def test_ponder_by_hand():
    network, tokens = make_network(), make_tokens()
    constant_gate(network, 0.2)
    chances, prior = [0.2, 0.8 * 0.2, 0.8 * 0.8], [4 / 7, 2 / 7, 1 / 7]
    losses = run(Ponder, network, tokens, prior=0.5, full_share=1, entropy=0.1)
    expected = sum(chance * loss_at(network, tokens, step) for step, chance in enumerate(chances, start=1))
    torch.testing.assert_close(losses.task, expected + 0.1 * sum(each * math.log(each) for each in chances))
    kl = sum(ours * math.log(ours / theirs) for ours, theirs in zip(chances, prior, strict=True))
    assert losses.termination.item() == pytest.approx(kl, rel=1e-5)


def test_ponder_on_whole_inputs_has_pondernets_gradient():
    network, tokens = make_network(), make_tokens()
    bias = constant_gate(network, 0.2, "input")
    gate, (first, second, third) = bias.sigmoid()[0], (loss_at(network, tokens, step) for step in (1, 2, 3))
    by_hand = gate * first + (1 - gate) * gate * second + (1 - gate) ** 2 * third
    weights = [bias, network.head.project.weight]
    ours = torch.autograd.grad(run(Ponder, network, tokens, full_share=1, entropy=0).task, weights)
    torch.testing.assert_close(ours, torch.autograd.grad(by_hand, weights))


def test_halting_chances_survive_extreme_gates():
    logs = halting_logs(torch.tensor([[-1e4, 90.0], [200.0, -90.0], [0.0, 0.0]]))
    assert logs.isfinite().all()
    assert logs.exp().T.tolist() == [[0, 1, 0], pytest.approx([1, 0, 0])]


class Planted(haltwise.Head):
    """Each input has a loss of 1, except at its own right step."""

    def forward(self, readout):
        return readout

    def loss(self, output, targets):
        return (output.depths[:, 0] != torch.tensor(targets)).float() + 0 * output.values.sum()

    def adequacy(self, early, final):
        raise NotImplementedError


@pytest.mark.parametrize("cls", [Ponder, Reinforce])
def test_losses_are_weighed_for_each_example_before_any_mean(cls):
    network, right = make_network(), [1, 2, 3, 2] * 4
    network = haltwise.Network(network.encoder, network.core, Planted(), gates="input", stop_rule=Cumulative(None))
    tokens = haltwise.Tokens.from_sequences(torch.randn(4, 1, 16).repeat(4, 1, 1))
    torch.nn.init.constant_(network.gate.input_out.bias, -0.5)
    optimizer = torch.optim.Adam(network.gate.parameters(), 0.02)
    for _ in range(150):
        optimizer.zero_grad()
        run(cls, network, tokens, right, full_share=int(cls is Ponder)).task.backward()
        optimizer.step()
    assert network.core(tokens, network.rule, threshold=0.5).depths[:, 0].tolist() == right


@pytest.mark.parametrize("gates", ["segment", "input"])
def test_reinforce_follows_the_exact_gradient_over_all_depths(gates):
    network, count = make_network(max_steps=2), 20_000
    network.head.project.weight.data *= 20
    bias, values = constant_gate(network, 0.3, gates), torch.randn(1, 2, 16)
    gate, exact = bias.sigmoid()[0], torch.zeros(2)
    for depths in itertools.product((1, 2), repeat=2) if gates == "segment" else [(1, 1), (2, 2)]:
        chance = math.prod(gate if depth == 1 else 1 - gate for depth in depths[: 1 + (gates == "segment")])
        readout = network.core(haltwise.Tokens.from_sequences(values), forced_depths(torch.tensor([depths])))
        exact = exact + chance * torch.tensor([network.head.loss(network.head(readout), [1]).item(), sum(depths) / 2])
    many = haltwise.Tokens.from_sequences(values.expand(count, -1, -1))
    losses = run(Reinforce, network, many, [1] * count, full_share=0, entropy=0)
    for ours, theirs in zip((losses.task, losses.termination), exact, strict=True):
        slopes = [torch.autograd.grad(each, bias, retain_graph=True)[0].item() for each in (ours, theirs)]
        assert [ours.item(), slopes[0]] == pytest.approx([theirs.item(), slopes[1]], rel=0.05)


def test_segments_bear_the_loss_that_they_cause():
    class Squares(Planted):
        def loss(self, output, targets):
            return output.values.square().sum(dim=(1, 2))

    shape = make_network().core(haltwise.Tokens.from_sequences(torch.zeros(1, 2, 16)))
    steps = [replace(shape, values=torch.tensor(each).view(1, 2, 1)) for each in ([3.0, 1.0], [1.0, 1.0])]
    borne = segment_losses(Squares(), steps, [None])
    assert borne[:, 0].tolist() == [[10, 10], [-6, 10]]  # All of the fall of 8 is the first half's.
    assert (borne * token_shares(shape)).sum(dim=2).flatten().tolist() == [10, 2]


def test_looking_ahead_crosses_a_plateau():
    losses = torch.tensor([1.0, 1.0, 0.5, 0.45])
    assert is_best_stop(losses, 0.1).tolist() == [False, False, True, True]
    assert is_best_stop(losses, 0.3).tolist() == [True, False, True, True]


def test_distillation_by_hand():
    network, tokens = make_network(), make_tokens()
    early, final = (network.core(tokens, max_steps=steps) for steps in (1, 3))
    now, last = (network.head(each).softmax(dim=1) for each in (early, final))
    torch.testing.assert_close(divergence(network.head, early, final), (last * (last / now).log()).sum(dim=1))


BOX = Truth(torch.tensor([[0.0, 0, 2, 2]]), torch.tensor([1]), torch.tensor([False]))
HEADS = {
    "class": lambda: (make_network().head, TARGETS),
    "labels": lambda: (MultiLabelHead(16, [0.5] * 3, dropout=0, weights=None), list(torch.eye(4, 3))),
    "tags": lambda: (TagHead(16, 3, by_segment=False, dropout=0, weights=None), [torch.arange(6) % 3] * 4),
    "ctc": lambda: (CtcHead(16, 5, dropout=0), [[1], [2], [3], [4]]),
    "boxes": lambda: (DenseHead(16, 2, cells=2), [BOX] * 4),
}
OBJECTIVES = {
    "supervised": (Supervised, {}),
    "look-ahead": (Supervised, {"look_ahead": 0.3, "distillation": 1, "full_share": 1}),
    "act": (Act, {"full_share": 0}),
    "ponder": (Ponder, {}),
    "reinforce": (Reinforce, {"full_share": 0}),
}


@pytest.mark.parametrize("objective", OBJECTIVES)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("size", [1, 4, None])
def test_every_objective_trains_every_head_on_every_kind_of_segment(objective, head, size):
    base, (its_head, targets), (cls, options) = make_network(), HEADS[head](), OBJECTIVES[objective]
    rule = Summed(None) if cls is Act else Cumulative(None)
    network = haltwise.Network(base.encoder, base.core, its_head, stop_rule=rule)
    torch.nn.init.constant_(network.gate.segment_out.bias, -1)
    values, lengths, results = torch.randn(4, 9, 16), torch.tensor([6, 3, 1, 4]), []
    for width in (6, 9):  # Padding counts for nothing.
        tokens = haltwise.Tokens.from_sequences(values[:, :width], lengths, segment_size=size)
        if head == "boxes":
            tokens = replace(tokens, positions=torch.cat([tokens.positions // 3, tokens.positions % 3], dim=2))
        torch.manual_seed(3)
        losses = run(cls, network, tokens, targets, **options)
        results.append(torch.stack([losses.task, losses.termination]))
    torch.testing.assert_close(*results)
    for loss, part in ((losses.termination, network.gate), (losses.task, network.core), (losses.task, its_head)):
        slopes = torch.autograd.grad(loss, list(part.parameters()), retain_graph=True, allow_unused=True)
        slopes = torch.cat([each.flatten() for each in slopes if each is not None])
        assert slopes.isfinite().all()
        assert slopes.any()


@pytest.mark.parametrize("target", [1.5, 3.0])
def test_steering_finds_the_weight_of_a_slow_plant(target):
    controller, depth, gate = DepthController(target), 4.0, haltwise.Gate(4)
    for look in range(200):
        controller.observe(depth, look / 200, gate)
        depth += 0.1 * (1 + 3 / (1 + controller.factor) - depth)
    assert (depth, controller.factor) == pytest.approx((target, 3 / (target - 1) - 1), rel=0.05)
    assert (gate.segment_out.bias.item() > -3) == (target < 2.5)


@pytest.mark.slow
@pytest.mark.parametrize("objective", ["supervised", "act", "ponder", "reinforce"])
def test_a_target_depth_is_met_on_unseen_data(tmp_path, objective):
    settings = {"halting.objective": objective, "halting.target_steps": 2.0, "halting.sampled_depth": 0.2}
    settings |= {"data.validation_share": 0.4, "data.test_share": 0.45, "trainer.check_val_every_n_epoch": 8}
    toys.train(toys.texts(200), tmp_path, {**settings, "core.checkpointing": True})
    assert haltwise.evaluate(tmp_path, toys.texts(200))["mean_steps"] == pytest.approx(2, rel=0.1)


@pytest.mark.slow
def test_a_gate_is_trained_alone_on_a_frozen_model(tmp_path):
    toys.train(toys.texts(), tmp_path / "fixed", {"halting.objective": "fixed"})
    gated = toys.train(
        toys.texts(), tmp_path / "gated", {"freeze": ["encoder", "core", "head"]}, init=tmp_path / "fixed"
    )
    before, after = (load_file(tmp_path / each / "model.safetensors") for each in ("fixed", "gated"))
    assert {name.partition(".")[0] for name in before if not torch.equal(before[name], after[name])} == {"gate"}
    assert haltwise.evaluate(gated, toys.texts())["mean_steps"] < 3


def test_a_presets_options_give_way_with_its_objective():
    halting = read_layers("an4", ["halting.options.prior=0", "halting.objective=ponder"]).resolve().halting
    assert (halting.options, halting.gates) == ({"prior": 0}, "segment")
