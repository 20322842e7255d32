from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

import haltwise
from haltwise.halting.rules import Change, Confidence, Cumulative, Patience


def scores_over(rule, steps, *, is_pooled=False, logits=None):
    """One input, whose first segment has two tokens and whose second has one. Read-outs are their own beliefs."""
    head = SimpleNamespace(is_pooled=is_pooled, beliefs=lambda values: values[:, None])
    network, memory, found = SimpleNamespace(head=head, gate_logits=lambda _: logits), None, []

    def average(rows):
        return torch.stack([rows[:2].mean(dim=0), rows[2]])

    for step, tokens in enumerate(map(torch.tensor, steps), start=1):
        ids, pooled = torch.arange(2), tokens.mean(dim=0, keepdim=True)
        running = haltwise.Running(ids * 0, ids, average(tokens), pooled, step, tokens, average, 2 - ids, memory)
        scores = rule(None).score(network, running)
        scores, memory = (scores.values, scores.memory) if isinstance(scores, haltwise.Scores) else (scores, None)
        found += scores.tolist()
    return found


A, B, C = [0.7, 0.2, 0.1], [0.3, 0.6, 0.1], [0.1, 0.1, 0.8]


def test_confidence_is_the_least_lead():
    assert scores_over(Confidence, [[A, B, C]]) == pytest.approx([0.3, 0.7])
    assert scores_over(Confidence, [[A, A, B]], is_pooled=True) == pytest.approx([0.7 / 3] * 2)
    assert scores_over(Confidence, [[[0.9, 0.1], [0.4, 0.6], [0.0, 1.0]]]) == pytest.approx([0.2, 1])


def test_patience_starts_again_when_any_choice_changes():
    assert scores_over(Patience, [[A, B, C], [A, B, C], [A, C, C], [A, C, C]]) == [0, 0, 0.5, 0.5, 0, 0.75, 0.5, 0.875]


def test_patience_sees_two_tokens_swap_their_labels():
    assert scores_over(Patience, [[A, B, C], [B, A, C], [B, A, C]]) == [0, 0, 0, 0.5, 0.5, 0.75]


@pytest.mark.parametrize("shape", [(3000, 1), (1, 3000), (40, 40)], ids=["tokens", "labels", "both"])
def test_patience_sees_any_one_or_two_choices_change_among_thousands(shape):
    torch.manual_seed(0)
    choices, ids, memory = torch.randint(2, shape), torch.zeros(1, dtype=torch.long), None
    network = SimpleNamespace(head=SimpleNamespace(is_pooled=False, beliefs=lambda each: F.one_hot(each, 2)))
    for step in range(1, 60):
        has_changed = step % 3 > 0
        choices.view(-1)[torch.randperm(choices.numel())[: step % 3]] ^= 1
        running = haltwise.Running(ids, ids, choices, choices, step, choices, None, ids + shape[0], memory)
        memory = (scores := Patience(None).score(network, running)).memory
        assert scores.values.item() == (0 if has_changed else 0.5)


def test_change_by_hand():
    first, second = [[3.0, 4.0]] * 3, [[3.0, 4.0], [3.0, 4.0], [0.0, 4.0]]
    assert scores_over(Change, [first, second]) == pytest.approx([0, 0, 1, 1 - 3 / 4])


def test_cumulative_by_hand():
    found = scores_over(Cumulative, [[A, B, C]] * 2, logits=torch.tensor([0.5, 0.1]).logit())
    assert found == pytest.approx([0.5, 0.1, 0.75, 0.19])
