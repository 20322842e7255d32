"""The stop rule that lets CTC's blank frames halt."""

import pytest
import torch

import haltwise
from haltwise_asr.blank import Blank
from haltwise_asr.head import CtcHead


@torch.no_grad()
def test_a_segment_scores_the_chance_that_all_its_frames_are_blank():
    core, head, seen = haltwise.Core(haltwise.CoreOptions(dim=8, heads=2, max_steps=2)), CtcHead(8, 3, dropout=0), []
    network = haltwise.Network(torch.nn.Identity(), core, head, stop_rule=Blank(Blank.Options()))
    tokens = haltwise.Tokens.from_sequences(torch.randn(1, 5, 8), segment_size=3)
    core(tokens, lambda running: seen.append(network.rule(running)) or seen[0])
    blanks = head(core(tokens, max_steps=1)).log_probabilities[0, :, 0].exp()
    assert seen[0].tolist() == pytest.approx([blanks[:3].prod().item(), blanks[3:].prod().item()], rel=1e-4)
