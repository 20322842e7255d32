"""What a policy adds round the core: logits, a trimmed last step, a lower resolution and a second pass."""

import math
from dataclasses import replace

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import haltwise
from haltwise.data.store import SampleStore
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.assembly import assemble, build_policy
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.options import Component
from haltwise_runtime.running import infer
from haltwise_runtime.serving.batching import DepthWise, QueuedRequest

MERGING = {"stop_rule": {"name": "redundancy"}, "store": "merge", "threshold": 0.75}
POLICIES = [
    {"steps": 2},
    {"scale": 0.75},
    {"stop_rule": {"name": "margin"}, "window": "input", "threshold": 0.6},
    MERGING,
    MERGING | {"stop_rule": {"name": "redundancy", "ranked": True}},
    MERGING | {"retry": 0.4},
    {"scale": 0.5, "retry": 0.4},
]


@pytest.fixture(scope="module")
def vit(converted):
    """With a segment for each patch, and its toy inputs."""
    loaded = haltwise.load(converted("vit")[1])._loaded
    modality = Component(**loaded.config.modality.model_dump() | {"segment_px": 4})
    fine = assemble(loaded.config.model_copy(update={"modality": modality}), loaded.registry, loaded.states)
    fine.network.eval().load_state_dict(loaded.network.state_dict())
    examples = [haltwise.Example(each, None, "a toy") for each in fine.modality.toy_sources()]
    return fine, SampleStore(examples, fine.modality, fine.task, is_labelled=False)


def policy_of(loaded, store, settings):
    """A second pass is taken by about half of the inputs."""
    policy = build_policy(loaded, PolicyConfig(**settings))
    if policy.retry:
        leads = sorted(each.lead for each in infer(loaded, samples_of(store), replace(policy, retry=0.0), 8))
        policy = replace(policy, retry=(leads[3] + leads[4]) / 2)
    return policy


def samples_of(store):
    return [store[index] for index in range(len(store))]


def assert_same(ours, theirs):
    assert [each.depths for each in ours] == [each.depths for each in theirs]
    assert [each.answer["score"] for each in ours] == pytest.approx([each.answer["score"] for each in theirs], abs=1e-5)


@pytest.mark.parametrize("settings", POLICIES)
def test_a_batch_inputs_alone_the_sweep_and_the_server_agree(vit, settings):
    loaded, store = vit
    policy, samples = policy_of(loaded, store, settings), samples_of(store)
    together = infer(loaded, samples, policy, 8)
    assert_same(infer(loaded, samples, policy, 1), together)
    assert_same(Sweep(loaded, store, rules=[policy.rule]).under(policy), together)
    served = replace(loaded, network=type(loaded.network).__new__(type(loaded.network)))
    served.network.__dict__.update(loaded.network.__dict__, stop_rule=policy.rule)
    batcher, requests, found = (
        DepthWise(served, served.stepper, 3),
        [QueuedRequest(each, policy) for each in samples],
        {},
    )
    batcher.waiting.extend(requests)
    with torch.inference_mode():
        while batcher.has_work:
            found.update(batcher.turn())
    assert_same([found[each] for each in requests], together)


@pytest.mark.parametrize("settings", POLICIES)
def test_flops_are_those_that_torch_counts(vit, settings):
    loaded, store = vit
    policy = policy_of(loaded, store, settings)
    with sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        outcomes = infer(loaded, samples_of(store), policy, 1)
    assert Flops(loaded, store).under(policy, outcomes) == pytest.approx(counter.get_total_flops(), rel=0.02)


def test_an_unsure_input_gets_full_depths_answer_and_the_steps_of_both_passes(vit):
    loaded, store = vit
    policy, samples = policy_of(loaded, store, MERGING | {"retry": 1}), samples_of(store)
    first, both, full = (
        infer(loaded, samples, each, 8) for each in (replace(policy, retry=None), policy, policy.at(1))
    )
    assert sum(bool(each.passes) for each in both) == 4
    for one, ours, whole in zip(first, both, full, strict=True):
        assert min(one.depths) < 3
        assert ours.depths == [depth + 3 * bool(ours.passes) for depth in one.depths]
        assert ours.answer["score"] == pytest.approx((whole if ours.passes else one).answer["score"], abs=1e-5)


def test_a_rank_halts_the_same_share_at_each_step(vit):
    loaded, store = vit
    for outcome in infer(loaded, samples_of(store), policy_of(loaded, store, POLICIES[4]), 8):
        assert sorted(outcome.depths) == [1] * 4 + [2] * 4 + [3] * 8


def test_the_last_step_updates_the_class_token_alone_and_changes_no_answer(vit):
    loaded, store = vit
    network, rows = loaded.network, []
    with network.core.blocks[-1].feed_forward[1].register_forward_hook(lambda _, given, __: rows.append(len(given[0]))):
        outcomes = infer(loaded, samples_of(store), loaded.halting.fixed(3), 8)
        scores = network.head(network.core(network.encoder(haltwise.Batch.of(samples_of(store))))).softmax(dim=1)
    assert rows == [8, 8 * 17]
    assert [each.answer["score"] for each in outcomes] == pytest.approx(scores.amax(dim=1).tolist(), abs=1e-5)


@pytest.mark.parametrize("rule", ["gate", "margin", "confidence"])
def test_thresholds_near_one_stay_distinct(converted, rule):
    """Each rule's logit is about 20, whose sigmoid is exactly 1 in float32."""
    loaded = haltwise.load(converted("vit")[1])._loaded
    network, samples = loaded.network.requires_grad_(False), [loaded.modality.read(loaded.modality.toy_sources()[0])]
    network.gate.input_out.weight.zero_(), network.gate.input_out.bias.fill_(20)
    network.head.project.weight.zero_(), network.head.project.bias.zero_()[0].fill_(20.5)
    for logit, depth in ((18, 1), (22, 3)):
        config = PolicyConfig(stop_rule={"name": rule}, threshold=1 / (1 + math.exp(-logit)))
        assert infer(loaded, samples, build_policy(loaded, config), 1)[0].depths == [depth]
