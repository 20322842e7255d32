import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

from haltwise.model import linear
from haltwise.model.decoder import Decoder
from haltwise_runtime.writing.stack import DecoderShape

pytestmark = pytest.mark.skipif(not linear._CAN_PACK, reason="oneDNN packs weights only on x86")


@pytest.fixture
def layer():
    torch.manual_seed(0)
    return linear.Linear(256, 768).eval()


@torch.no_grad()
def is_packed(layer, rows, first=0):
    """Also checks the result."""
    with profile() as seen:
        found = layer(rows, first)
    expected = F.linear(rows.double(), layer.weight.double(), layer.bias.double())[..., first:]
    torch.testing.assert_close(found, expected.float())
    return any(each.name == "mkldnn::_linear_pointwise" for each in seen.events())


@pytest.mark.parametrize("first", [0, 256])
@pytest.mark.parametrize(("shape", "packs"), [((0,), False), ((1,), True), ((3, 5), True), ((500,), False)])
def test_few_rows_are_multiplied_by_a_packed_copy(layer, shape, packs, first):
    assert is_packed(layer, torch.randn(*shape, 512)[..., ::2], first) == packs


def take_an_update(layer):
    layer(torch.randn(4, 256)).sum().backward()
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()


@pytest.mark.parametrize(
    "change",
    [
        take_an_update,
        lambda layer: layer.load_state_dict(linear.Linear(256, 768).state_dict()),
        lambda layer: layer.load_state_dict(linear.Linear(256, 768).state_dict(), assign=True),
        lambda layer: layer.half().float(),
        lambda layer: layer.weight.data[300, 7].add_(1),
        lambda layer: setattr(layer.weight, "data", torch.randn(768, 256) / 16),
    ],
)
def test_the_copy_follows_its_weight(layer, change):
    rows = torch.randn(4, 256)
    assert is_packed(layer, rows)
    change(layer)
    assert is_packed(layer, rows)
    assert is_packed(copy.deepcopy(layer), rows)


def test_weights_that_share_one_storage_have_a_copy_each():
    layers = torch.nn.ModuleList(linear.Linear(256, 768) for _ in range(2)).eval()
    vector = torch.randn(2 * 257 * 768) / 16
    torch.nn.utils.vector_to_parameters(vector, layers.parameters())
    for _ in range(2):
        assert all(is_packed(each, torch.randn(4, 256)) for each in layers)
        vector.neg_()


@pytest.mark.parametrize("lend", [torch.Tensor.share_memory_, lambda weight: weight.detach().numpy()])
def test_memory_that_others_may_write_is_not_copied(layer, lend):
    assert is_packed(layer, torch.randn(4, 256))
    lend(layer.weight)
    assert not is_packed(layer, torch.randn(4, 256))


def test_the_copy_goes_with_its_weight():
    layer = linear.Linear(256, 768).eval()
    assert is_packed(layer, torch.randn(4, 256))
    (held,) = map(weakref.ref, linear._packed[layer.weight.untyped_storage()].values())
    del layer
    assert held() is None


@torch.no_grad()
def test_a_decoder_packs_its_weights_once():
    decoder = Decoder(
        DecoderShape(dim=256, heads=4, hidden=512, layers=1, vocabulary=600, positions=8, aligned=((0, 0),))
    )
    decoder.eval()
    packings = []
    for rows in (2, 200, 2):
        ids, stores = torch.ones(rows, 1, 1, dtype=torch.long), torch.randn(4, rows, 4, 3, 64)
        with profile() as seen:
            decoder(ids, torch.tensor([3]), torch.zeros(1, 4), torch.zeros(rows, 3), *stores)
        packings.append(sum(each.name == "mkldnn::_reorder_linear_weight" for each in seen.events()))
    assert packings == [4, 0, 0]


def test_training_makes_no_copy(layer):
    assert not is_packed(layer.train(), torch.randn(4, 256))


def test_the_copy_can_be_done_without(layer, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert not is_packed(layer, torch.randn(4, 256))


def test_flops_are_still_counted(layer):
    with torch.no_grad(), FlopCounterMode(display=False) as counter:
        layer(torch.randn(4, 256))
    assert counter.get_total_flops() == 2 * 4 * 256 * 768
