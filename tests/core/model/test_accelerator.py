"""What a GPU would have to do, counted on a CPU that poses as one."""

import json
from collections import Counter
from dataclasses import replace
from unittest import mock

import jaxtyping
import numpy as np
import pytest
import torch

import haltwise
import toys
from accelerator import GPU, simulated_gpu
from approximate import approximately
from haltwise.config.schema import Optimizer, Trainer
from haltwise.model.attention import KV, Queries, attention
from haltwise.model.core import Core
from haltwise.model.indexing import PaddedIndex
from haltwise.training.launching import own_device
from haltwise.training.optimizer import make_optimizer
from haltwise.training.process_group import ProcessGroup
from haltwise_detection.losses import Proposals, Truth, detection_loss

STORED = toys.ROOT / "tests/released/format-2"
MODELS = sorted(each.parent.name for each in STORED.glob("*/expected.json") if "export" not in each.parent.name)


@pytest.fixture(autouse=True)
def unchecked_shapes(shapes_enforced):
    jaxtyping.config.update("jaxtyping_disable", True)


def waits_by_step(gpu, work):
    """What `work` gives, and the waits within each of the core's steps."""
    steps, real = [], Core.step

    def step(*arguments):
        before, state = len(gpu.waits), real(*arguments)
        steps.append(gpu.waits[before:])
        return state

    with mock.patch.object(Core, "step", step):
        return work(), steps


def test_the_simulation_sees_each_kind_of_wait():
    with simulated_gpu() as gpu:
        rows = torch.ones(3).pin_memory().to(GPU, non_blocking=True)
        assert (len(gpu.waits), len(gpu.uploads)) == (0, 1)
        for count, wait in enumerate((rows.tolist, lambda: rows[rows > 0], lambda: torch.ones(3).to(GPU)), start=1):
            wait()
            assert len(gpu.waits) == count
        with pytest.raises(AssertionError, match="mixes"):
            rows + torch.ones(3)


@pytest.mark.parametrize("name", MODELS)
def test_every_task_answers_alike_and_waits_at_most_once_a_step(name, monkeypatch):
    expected = json.loads((STORED / name / "expected.json").read_text())
    monkeypatch.chdir(STORED / "inputs")
    model = haltwise.load(STORED / name, stream=expected["stream"], device="cpu")
    inputs = [tuple(given) if isinstance(given := each["input"], list) else given for each in expected["predictions"]]
    wanted = [vars(each) for each in model.predict(inputs[:2])]
    with simulated_gpu(model._loaded.network) as gpu:
        found, steps = waits_by_step(gpu, lambda: model.predict(inputs[:2]))
    assert [vars(each) for each in found] == approximately(wanted)
    merges = model._loaded.policy.store == "merge"
    assert gpu.uploads and len(max(steps, key=len)) <= 1 + merges, max(steps, key=len)


@pytest.mark.parametrize(("store", "most"), [("keep", 1), ("hide", 1), ("merge", 2)])
def test_only_merging_waits_again_to_learn_its_hosts(store, most):
    torch.manual_seed(0)
    core = haltwise.Core(haltwise.CoreOptions(dim=16, heads=2, max_steps=4, store=store)).eval()
    values, lengths = torch.randn(3, 9, 16), torch.tensor([9, 4, 7])
    with torch.no_grad(), simulated_gpu(core) as gpu:
        tokens = haltwise.Tokens.from_sequences(values.to(GPU), lengths.to(GPU))
        _, steps = waits_by_step(gpu, lambda: core(tokens, lambda running: (running.segments < 2 * running.step) / 1))
        assert [len(each) for each in steps] == [most, most, most, 0]
        assert waits_by_step(gpu, lambda: core(tokens))[1] == [[]] * 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_in_half_precision_attention_is_unpadded_and_matches_the_padded_kind(dtype, is_weighted):
    torch.manual_seed(0)
    asking, seen = PaddedIndex(np.array([1, 5, 3])), PaddedIndex(np.array([4, 9, 3]))
    log_weight = np.log(np.arange(1, 1601, 100, dtype=np.float32)) if is_weighted else None
    rows, kv = torch.randn(9, 32).to(dtype), torch.randn(16, 64).to(dtype)
    wanted = attention(Queries(rows.float(), asking), KV(kv.float(), seen, log_weight), 2)
    with simulated_gpu() as gpu:
        rows, kv = rows.to(GPU), kv.to(GPU)
        gpu.waits.clear()
        found = attention(Queries(rows, asking), KV(kv, seen, log_weight), 2)
    assert (gpu.flash.call_count, gpu.waits, len(gpu.uploads)) == (1, [], 1 + is_weighted)
    torch.testing.assert_close(found.float(), wanted, atol=2 * torch.finfo(dtype).eps, rtol=0)


def test_the_detection_loss_makes_one_upload_whatever_the_batch():
    torch.manual_seed(0)
    centres = torch.cartesian_prod(*[torch.arange(4.0, 32, 8)] * 2).expand(5, -1, -1)
    parts = torch.randn(5, 16, 2), torch.cat([centres - 5, centres + 5], 2), centres, torch.zeros(5, 16).bool()
    truth = Truth(torch.tensor([[0.0, 0, 9, 9], [8, 8, 30, 30]]), torch.tensor([0, 1]), torch.tensor([False, True]))
    wanted = detection_loss(Proposals(*parts, 8), [truth] * 5)
    with simulated_gpu() as gpu:
        proposals = Proposals(*(each.to(GPU) for each in parts), 8)
        gpu.waits.clear()
        found = detection_loss(proposals, [truth] * 5)
    assert Counter(gpu.waits) == {"losses.py:_padded": 1}
    torch.testing.assert_close(found, wanted)


def test_an_optimizer_that_is_not_fused_leaves_torch_its_foreach_path():
    network = haltwise.load(STORED / "classification", device="cpu").network
    (fused,) = {each["fused"] for each in make_optimizer([network], Optimizer(), is_fused=False).param_groups}
    assert fused is None


@pytest.mark.parametrize(
    ("machine", "named", "devices", "rank", "wanted"),
    [
        ("cuda", None, 2, 1, "cuda:1"),
        ("cuda", None, [2, 5], 1, "cuda:5"),
        ("cuda", "cuda:3", 1, 0, "cuda:3"),
        ("cuda", "cpu", 2, 1, "cpu"),
        ("mps", None, 1, 0, "mps"),
        ("mps", None, 2, 1, "cpu"),
    ],
)
def test_each_process_has_its_own_device(machine, named, devices, rank, wanted):
    count = len(devices) if isinstance(devices, list) else devices
    group = replace(ProcessGroup(), rank=rank, size=count, node_size=count)
    with mock.patch("torch.accelerator.current_accelerator", return_value=torch.device(machine)):
        assert str(own_device(Trainer(devices=devices), named and torch.device(named), group)) == wanted
