"""What the authors of plugins have stumbled on."""

import gzip
import inspect

import pytest
import torch

import haltwise
import toys
from haltwise.data.loading import BatchSampler, StreamData


class Packed(haltwise.Modality):
    suffixes = (".fa.gz",)
    default_encoder = "plain"

    def read(self, source):
        values = torch.tensor(list(gzip.decompress(source.read_bytes()))).float()[:, None]
        return haltwise.Sample(values, haltwise.windows(len(values), 4, "base"))


class Plain(haltwise.Encoder):
    def __init__(self, options, dim):
        super().__init__()
        self.project = torch.nn.Linear(1, dim)

    def forward(self, batch):
        return batch.tokens(self.project(batch.values))


class Brightness(haltwise.Task):
    """Its target is a mask, which it does not attach."""

    metric = "none"

    def head(self, dim):
        return toys.prepare(toys.texts(10)).loaded.network.head

    def encode(self, target, sample):
        return torch.ones(sample.segments.ids.shape)

    def decode(self, output, batch):
        return []

    def metrics(self, answers, targets):
        return {}


class Branching(haltwise.StopRule):
    def score(self, network, running):
        return running.means[:, 0].sigmoid() if running.means.sum() > 0 else running.means[:, 1].sigmoid()


@pytest.mark.parametrize("layout", ["", "table.csv"])
def test_an_ending_with_two_dots(tmp_path, layout):
    names = [f"{'ab'[n % 2]}/{n}.FA.gz" for n in range(20)]
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(gzip.compress(name.encode()))
    if layout:
        toys.write_csv(tmp_path / layout, [("where", "label"), *((name, name[0]) for name in names)])
    stream = toys.prepare(tmp_path / layout, plugins=[Packed, Plain])
    assert (stream.loaded.config.modality.name, len(stream.train)) == ("packed", 16)


def test_images_stay_under_masks_that_were_not_attached(tmp_path):
    with pytest.warns(haltwise.Notice, match="set labels_places"):
        stream = toys.prepare(
            toys.write_pictures(tmp_path), {"task": "brightness", "modality.shift": 0.4}, plugins=[Brightness]
        )
    (batch, *_) = BatchSampler([StreamData(stream.train, stream.loaded.config.data, 1)], seed=0).loader(0)
    assert torch.equal(batch.batch.values, torch.stack([stream.train[index].values for index in batch.indices]))


@pytest.mark.slow
def test_a_rule_that_cannot_be_exported_is_named_with_its_line(tmp_path):
    model = toys.train(
        toys.texts(10), tmp_path / "a", {"trainer.max_epochs": 1, "stop_rule": "branching"}, plugins=[Branching]
    )
    with pytest.raises(
        haltwise.HaltwiseError, match=rf"test_stumbles\.py:{inspect.getsourcelines(Branching)[1] + 2}\)"
    ):
        haltwise.export(model, tmp_path / "export")
