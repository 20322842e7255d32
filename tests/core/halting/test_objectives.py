import math
from dataclasses import replace

import pytest
import torch

import haltwise
import toys
from haltwise.halting.rollouts import Fixed, split_cross_entropy
from haltwise.halting.supervised import Supervised
from haltwise_classification.head import ClassHead
from networks import TARGETS, loss_at, make_network, make_tokens


def supervised(network, tokens, progress=0.0, **options):
    return Supervised(Supervised.Options(**options)).losses(network, tokens, TARGETS, progress)


def test_the_two_halves_by_hand():
    halves = split_cross_entropy(torch.tensor([0.8, 0.3]).logit(), torch.tensor([1.0, 0.25]), torch.tensor([0.5, 2.0]))
    too_early, too_late = -2 * 0.75 * math.log(0.7), -0.5 * math.log(0.8) - 2 * 0.25 * math.log(0.3)
    assert halves.tolist() == pytest.approx([too_early, too_late])


def test_supervised_by_hand_with_a_constant_gate(monkeypatch):
    network, tokens = make_network(), make_tokens()
    for weight in network.gate.parameters():
        torch.nn.init.zeros_(weight)
    labels = haltwise.Adequacy(segments=torch.full((4, 3), 0.25), inputs=torch.ones(4))
    monkeypatch.setattr(network.head, "adequacy", lambda early, final: labels)
    losses, exits = supervised(network, tokens), sum(loss_at(network, tokens, steps) for steps in (1, 2, 3)) / 3
    assert losses.termination.item() == pytest.approx(1.25 * math.log(2))
    assert losses.task.item() == pytest.approx(exits.item() + 0.75 * math.log(2))


def test_the_termination_loss_alone_moves_the_gate_and_nothing_else():
    network = make_network()
    supervised(network, make_tokens()).termination.backward()
    moved = {name for name, weight in network.named_parameters() if weight.grad is not None and weight.grad.any()}
    assert moved == {f"gate.{name}" for name, _ in network.gate.named_parameters()}


def test_padding_counts_for_nothing():
    network, tokens = make_network(), make_tokens()
    wider = haltwise.Tokens.from_sequences(
        torch.cat([tokens.values, torch.randn(4, 6, 16)], dim=1), (~tokens.is_padding).sum(1), segment_size=2
    )
    first, second = supervised(network, tokens), supervised(network, wider)
    torch.testing.assert_close((first.task, first.termination), (second.task, second.termination))


def test_training_ends_under_hard_halting():
    network, tokens = make_network(), make_tokens()
    torch.nn.init.constant_(network.gate.input_out.bias, 20)
    assert supervised(network, tokens, progress=0.0).readout.token_depths().min() == 3
    late = supervised(network, tokens, progress=0.9, full_share=1e-9)
    assert late.readout.token_depths().max() == 1
    torch.testing.assert_close(late.task, loss_at(network, tokens, 1))


def test_a_cap_of_one_has_no_termination_loss():
    losses = supervised(make_network(max_steps=1), make_tokens(), progress=0.9)
    assert losses.termination == 0
    assert losses.task.isfinite()


def test_fixed_trains_the_last_step_only():
    network, tokens = make_network(), make_tokens()
    losses = Fixed(Fixed.Options()).losses(network, tokens, TARGETS, 0.9)
    torch.testing.assert_close(losses.task, loss_at(network, tokens, 3))
    assert losses.termination == 0


def test_adequacy_by_hand():
    head = ClassHead(2, 2, smoothing=0, dropout=0)
    head.project.weight.data, head.project.bias.data = torch.eye(2), torch.zeros(2)
    shape = {"is_padding": torch.zeros(1, 2, dtype=torch.bool), "segment": torch.tensor([[0, 1]])}
    ones = torch.ones(1, 2, dtype=torch.long)
    settled = torch.tensor([0.8, 0.2]).log()
    final = haltwise.Readout(settled.expand(1, 2, 2), positions=torch.zeros(1, 2, 1), sizes=ones, depths=ones, **shape)
    early = replace(final, values=torch.stack([settled, torch.tensor([0.36, 0.64]).log()])[None])
    adequacy = head.adequacy(early, final)
    assert adequacy.segments[0].tolist() == pytest.approx([1, 0])  # The second alone would flip the label.
    assert adequacy.inputs.item() == pytest.approx(
        0.6 + 0.2
    )  # Pooled odds are 1.5 to 1: (0.6, 0.4) against (0.8, 0.2).


@pytest.mark.slow
def test_a_larger_weight_lowers_the_executed_depth(tmp_path):
    depths = []
    for weight in (0.001, 30):
        overrides = {"halting.weight": weight, "halting.threshold": 0.9, "trainer.max_epochs": 4}
        model = toys.train(toys.texts(), tmp_path / str(weight), overrides)
        depths.append(haltwise.evaluate(model, toys.texts())["mean_steps"])
    assert depths[0] > depths[1] + 1
