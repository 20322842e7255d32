import math

import pytest
import torch

import haltwise
from haltwise.halting.cascade import Cascade
from haltwise_detection.head import DenseHead
from haltwise_detection.losses import Truth
from networks import TARGETS, make_network, make_tokens


def truth(*boxes):
    return Truth(torch.tensor(boxes).view(-1, 4), torch.zeros(len(boxes)).long(), torch.zeros(len(boxes)).bool())


def scene():
    """Two images of 3 by 4 tokens, 10 pixels each. One has a box that touches two tokens, and one has none in view."""
    positions = torch.cartesian_prod(torch.arange(3.0), torch.arange(4.0)).expand(2, -1, -1)
    tokens = haltwise.Tokens(
        torch.randn(2, 12, 16), torch.zeros(2, 12).bool(), torch.arange(12).expand(2, -1), positions, 10
    )
    core = haltwise.Core(haltwise.CoreOptions(dim=16, heads=2, max_steps=3, store="hide"))
    network = haltwise.Network(make_network().encoder, core, DenseHead(16, 1, cells=2), gates="segment")
    return network, tokens, [truth([13.0, 13, 24, 17]), truth([40.0, 0, 40, 9], [0.0, 0, 0, 0])]


def test_the_foreground_is_what_boxes_touch():
    network, tokens, targets = scene()
    assert network.head.marked_tokens(network.core(tokens), targets).nonzero().tolist() == [[0, 5], [0, 6]]
    assert not network.head.marked_tokens(network.core(tokens), [truth(), truth()]).any()


def test_the_losses_by_hand_with_a_constant_gate():
    network, tokens, targets = scene()
    for weight in network.gate.parameters():
        torch.nn.init.zeros_(weight)
    losses = Cascade(Cascade.Options(exit_growth=1)).losses(network, tokens, targets, 0.0)
    exits = [network.head.loss(network.head(network.core(tokens, max_steps=n)), targets).mean() * n for n in (1, 2, 3)]
    assert losses.termination.item() == pytest.approx(22 / 2 * math.log(2))
    assert losses.task.item() == pytest.approx(sum(exits).item() / 6 + math.log(2))


def test_a_segment_that_has_halted_teaches_the_gate_no_more():
    network, tokens, targets = scene()
    for weight in network.gate.parameters():
        torch.nn.init.zeros_(weight)
    torch.nn.init.constant_(network.gate.segment_out.bias, math.log(99))
    losses = Cascade(Cascade.Options(full_share=0)).losses(network, tokens, targets, 1.0)
    assert (losses.readout.depths.max(), losses.termination.item()) == (1, pytest.approx(22 / 4 * math.log(100 / 99)))


def test_a_head_with_no_foreground_is_refused():
    with pytest.raises(haltwise.HaltwiseError, match="ClassHead has no `marked_tokens`"):
        Cascade(Cascade.Options()).losses(make_network(), make_tokens(), TARGETS, 0.0)
