"""Components of every kind, written as a stranger would, train with no help from the core."""

import json

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import haltwise
import toys

pytestmark = pytest.mark.slow


class Gru(haltwise.Block):
    def __init__(self, options, core):
        super().__init__()
        self.norm = nn.LayerNorm(core.dim)
        self.gru = nn.GRU(core.dim, core.dim // 2, batch_first=True, bidirectional=True)

    def project(self, rows, rotation):
        return rows, self.norm(rows)

    def update(self, rows, queries, context):
        packed = pack_padded_sequence(*context.sequences(), batch_first=True, enforce_sorted=False)
        return rows + context.rows(pad_packed_sequence(self.gru(packed)[0], batch_first=True)[0])


class Conformer(haltwise.Block):
    def __init__(self, options, core):
        super().__init__()
        self.attention = haltwise.TransformerBlock(None, core)
        self.kernel = nn.Parameter(torch.zeros(3, core.dim))

    def project(self, rows, rotation):
        queries, offered = self.attention.project(rows, rotation)
        return queries, torch.cat([offered, rows.tanh()], dim=1)

    def update(self, rows, queries, context):
        near = context.neighbours([-1, 0, 1])[..., -rows.shape[1] :]
        return self.attention.update(rows, queries, context) + (near * self.kernel).sum(dim=1)


class Bag(haltwise.Encoder):
    modality = "text"

    class Options(haltwise.Options):
        token_count: int

    def __init__(self, options, dim):
        super().__init__()
        self.embedding = nn.Embedding(options.token_count, dim)

    def forward(self, batch):
        return batch.tokens(self.embedding(batch.values))


class Lines(haltwise.Reader):
    class Options(haltwise.Options):
        mark: str = "\t"

    def recognises(self, path, request):
        return path.suffix == ".lines"

    def read(self, path, request):
        for number, line in enumerate(haltwise.read_text(path).splitlines(), start=1):
            yield haltwise.Example(*line.split(self.options.mark), f"{path}:{number}")


@pytest.fixture
def manual():
    names = {}
    exec("\n".join(toys.blocks("docs/plugins.md", "python")[1:]), names)
    return names


def test_the_manuals_task_objective_block_and_stop_rule_train_together(manual, tmp_path):
    generator = np.random.default_rng(0)
    y = generator.uniform(-1, 1, 150)
    x = [generator.normal(level, 0.1, (generator.integers(6, 20), 2)) for level in y]
    settings = {**dict(each.split("=") for each in manual["settings"]), "block.reach": 1, "halting.max_drop": 0.05}
    toys.train((x, y), tmp_path, settings)
    model = haltwise.load(tmp_path)
    report = haltwise.bench(model, (x, y))
    adaptive, full = report["rows"][:2]
    assert adaptive["metrics"]["error"] < 0.15  # Guessing the mean gives 0.5.
    assert 1 <= adaptive["mean_steps"] < 3
    tokens = haltwise.trace(model, (x, y), details=False)["tokens"].sum()
    assert full["flops"] == pytest.approx(tokens * (3 * 2 * 3 * 32 * 32 + 2 * 5 * 2 * 32), rel=0.01)
    saved = json.loads((tmp_path / "model.json").read_text())
    assert (saved["stop_rule"]["name"], saved["config"]["block"]) == ("stillness", {"name": "convolution", "reach": 1})
    haltwise.registry.registry._registered.clear()
    with pytest.raises(haltwise.HaltwiseError, match=r"Define Regression and pass it to haltwise\.register"):
        haltwise.load(tmp_path)


def test_a_recurrent_block_an_encoder_and_a_reader_train_together(tmp_path):
    (data := tmp_path / "texts.lines").write_text("".join(f"{text}=>{label}\n" for text, label in toys.texts()))
    settings = {"block": "gru", "encoder": "bag", "data.reader": "lines", "data.options.mark": "=>"}
    settings |= {"trainer.max_epochs": 12, "optimizer.lr": 0.02, "optimizer.embedding_lr": 0.1}
    model = toys.train(data, tmp_path / "model", settings, plugins=[Gru, Bag, Lines])
    assert haltwise.evaluate(model, data)["metrics"]["accuracy"] >= 0.9
    with pytest.raises(haltwise.HaltwiseError, match=r"data\.options\.mrk.*Did you mean 'mark'"):
        toys.train(data, tmp_path / "other", {**settings, "data.options.mrk": 1}, plugins=[Gru, Bag, Lines])


@pytest.mark.parametrize("name", ["Regression", "RandomDepth", "Convolution", "Stillness", "Gru", "Conformer", "Bag"])
def test_they_pass_the_check(manual, name):
    assert {each["status"] for each in haltwise.check_plugin({**globals(), **manual}[name])} == {"passed"}
