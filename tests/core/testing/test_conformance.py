"""Every built-in passes the check, and each planted fault fails the one check that is about it."""

import json
import re

import numpy as np
import pytest

import haltwise
import toys
from haltwise.cli import main
from haltwise.demo import files
from haltwise.registry.registry import Registry
from haltwise.testing import conformance

MODALITY, TASK, BLOCK = toys.blocks("docs/plugins.md", "python")
IMPORTS = "import torch\nimport haltwise\n"
BLOCK = IMPORTS + BLOCK.partition("haltwise.register(")[0]
READ, FORWARD = 'haltwise.windows(len(values), size=8, unit="sample")', "self.project(batch.values)"
BUILD = "self.project = torch.nn.Linear(options.channels, dim)"
HOOKS = MODALITY[MODALITY.index("@haltwise") :].replace('"series", Series', '"dna", Dna')
IDS = "torch.arange(len(values)) // 50"


def method(signature, body, before="    def read("):
    return before, f"    def {signature}:\n        {body}\n\n{before}"


FAULTS = [
    # The check, words of its advice, and the change that plants it.
    ("loads", "write its read", "def read(", "def raed("),
    ("builds", "haltwise.Sample", "return haltwise.Sample(values,", "return dict(values=values,"),
    ("builds", "tolist", *method("fit(self, sources)", "return {'mean': torch.zeros(3)}")),
    ("builds", "Use the source", "torch.as_tensor(haltwise.read_array(source))", "torch.ones(9, 12)"),
    (
        "segments",
        "Number the segments",
        READ,
        "haltwise.Segments(torch.arange(len(values)), torch.tensor([[0., 1]]), 's')",
    ),
    ("segments", "not .start, length", READ, f"haltwise.Segments({IDS}, torch.tensor([[0., 50], [50, 6]]), 's')"),
    ("segments", "same place", READ, f"haltwise.Segments({IDS}, torch.tensor([[0., 9], [0, 9]]), 's')"),
    ("segments", "order of id", READ, f"haltwise.Segments({IDS}, torch.tensor([[50., 56], [0, 50]]), 's')"),
    ("segments", "long", READ, f"haltwise.Segments(({IDS}).float(), torch.tensor([[0., 50], [50, 56]]), 's')"),
    ("repeatable", "to augment", "Sample(values,", "Sample(values + torch.rand(()),"),
    ("repeatable", "to the encoder", *method("restore(self, state)", "self.filter = torch.nn.Linear(1, 1)")),
    ("another process", "crc32", "Sample(values,", "Sample(values + hash('a') % 9973,"),
    ("augmentation", "Change a copy", *method("augment(self, sample)", "sample.values.mul_(2); return sample")),
    ("drawing", "draw", *method("draw(self, source, axes)", "axes.plott()")),
    ("shapes", "project to the `dim`", "options.channels, dim", "options.channels, 7"),
    ("shapes", "project to the `dim`", "options.channels, dim", "options.channels, 32"),
    ("shapes", "Return batch.tokens", f"batch.tokens({FORWARD})", FORWARD),
    ("shapes", "stride", FORWARD, f"{FORWARD}[:, ::2]"),
    ("shapes", "sample does not have", f"batch.tokens({FORWARD})", f"haltwise.Tokens.from_sequences({FORWARD})"),
    ("neighbours", "batch axis", FORWARD, f"{FORWARD} * (1 + batch.values[:, :1, :1].mean(dim=0))"),
    ("neighbours", "self.training", FORWARD, f"torch.nn.functional.dropout({FORWARD}, 0.1)"),
    ("padding", "is_padding", FORWARD, f"{FORWARD} + {FORWARD}.mean(dim=1, keepdim=True)"),
    ("one token", "standard deviation", FORWARD, f"{FORWARD} + batch.values[:, :2, :1].std(dim=1, keepdim=True)"),
    ("one token", "pad for kernels", FORWARD, f"{FORWARD} + batch.values[:, 1, None, :1]"),
    ("gradients", "project.weight gets no", FORWARD, f"{FORWARD}.detach()"),
    ("gradients", "spare.weight gets no", BUILD, f"{BUILD}; self.spare = torch.nn.Linear(1, 1)"),
    ("gradients", "at padding too", FORWARD, f"({FORWARD} * ~batch.is_padding()[..., None]).abs().sqrt()"),
    ("overfit", "drops or drowns", FORWARD, "self.project(batch.values * 0)"),
]
PLANTED = [(MODALITY, None, *fault) for fault in FAULTS] + [
    (
        MODALITY.replace(FORWARD, f"{FORWARD} + self.shift"),
        None,
        "save and load",
        "register_buffer",
        BUILD,
        f"{BUILD}; self.shift = torch.randn(dim)",
    ),
    (TASK, "Regression", "shapes", "reduction", "new_tensor(targets)) ** 2", "new_tensor(targets)).square().mean()"),
    (TASK, "Regression", "shapes", "tolist", "output.tolist()", "output"),
    (TASK, "Regression", "shapes", "Set metric", '"error", False', '"mae", False'),
    (TASK, "Regression", "shapes", "Squash", ".neg().exp()", ".exp()"),
    (TASK, "Regression", "padding", "pooled", "readout.pooled()", "readout.values.mean(dim=1)"),
    (TASK, "Regression", "overfit", "higher_is_better = False", '"error", False', '"error", True'),
    (TASK, "RandomDepth", "shapes", "mean over the batch", "targets).mean()", "targets)"),
    (TASK, "RandomDepth", "gradients", "trains_gate = False", "trains_gate = False", "pass"),
    (BLOCK, "Convolution", "shapes", "two tensors", "return rows, self.norm(rows)", "return self.norm(rows)"),
    (
        BLOCK,
        "Convolution",
        "masked against packed",
        "each row alone",
        "self.norm(rows)",
        "self.norm(rows) + rows.mean(dim=0)",
    ),
    (BLOCK, "Stillness", "shapes", "running.inputs", "Scores(likeness,", "Scores(likeness[:1],"),
    (BLOCK, "Stillness", "neighbours", "its own rows", "Scores(likeness,", "Scores(likeness / (1 + likeness.sum()),"),
]


@pytest.fixture
def in_one_process(monkeypatch):
    """Leaves out the check that reads each input in another process, which takes seconds to start."""
    monkeypatch.delitem(conformance._OF_MODALITIES, "another process")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("source", "name", "check", "advice", "old", "new"), PLANTED, ids=[f"{each[2]}: {each[3]}" for each in PLANTED]
)
def test_a_planted_fault_is_caught_with_advice(request, tmp_path, monkeypatch, source, name, check, advice, old, new):
    assert source.count(old) == 1
    monkeypatch.setattr("haltwise.testing.learning._MOST_UPDATES", 90 if check == "overfit" else 15)
    if check != "another process":
        request.getfixturevalue("in_one_process")
    if name:
        exec(source.replace(old, new), names := {})
    else:
        (tmp_path / "faulty.py").write_text(source.replace(old, new))
    with pytest.raises(haltwise.HaltwiseError, match=rf", {check}: .*{advice}"):
        haltwise.check_plugin(names[name] if name else tmp_path / "faulty.py")


@pytest.mark.slow
def test_the_same_file_passes_without_a_fault_and_without_data(tmp_path):
    (tmp_path / "sound.py").write_text(MODALITY)
    results = haltwise.check_plugin(tmp_path / "sound.py")
    assert {each["status"] for each in results} == {"passed"}
    assert {each["check"] for each in results} >= {fault[0] for fault in FAULTS}


def test_a_failure_raises_and_exits_non_zero(tmp_path, capsys, in_one_process):
    (tmp_path / "faulty.py").write_text(MODALITY.replace("options.channels, dim", "options.channels, 7"))
    with pytest.raises(haltwise.HaltwiseError, match=r"fails 1 check:\n  encoder series_linear, shapes: "):
        haltwise.check_plugin(tmp_path / "faulty.py")
    assert main(["plugins", "check", str(tmp_path / "faulty.py"), "--json"]) == 1
    assert json.loads(capsys.readouterr().out)["passed"] is False
    with pytest.raises(haltwise.HaltwiseError, match="Did you mean 'audio'"):
        haltwise.check_plugin("audo")


@pytest.mark.slow
def test_a_modality_of_an_unknown_format_asks_for_inputs_and_takes_them(tmp_path, in_one_process):
    (plugin := tmp_path / "odd.py").write_text(MODALITY.replace('(".npy",)', '(".odd",)'))
    with pytest.raises(haltwise.HaltwiseError, match="--data PATH"):
        haltwise.check_plugin(plugin)
    inputs = [np.random.default_rng(length).normal(size=(length, 5)) for length in range(5, 13)]
    assert {
        each["status"] for each in haltwise.check_plugin(plugin, inputs=inputs, overrides=["encoder.channels=5"])
    } == {"passed"}


@pytest.mark.slow
def test_a_modality_of_strings_is_checked_on_a_table_and_told_to_say_what_it_reads(tmp_path, in_one_process):
    encoder = MODALITY[MODALITY.index("class SeriesLinear") : MODALITY.index("@haltwise")]
    encoder = encoder.replace("Linear(options.channels,", "Embedding(5,")
    source = f"{IMPORTS}{toys.blocks('docs/plugins.md', 'py')[0]}\n{encoder}"
    rows = [("".join(np.random.default_rng(n).choice(list("ACGT"), 20 + n)), n % 2) for n in range(40)]
    data = toys.write_csv(tmp_path / "dna.csv", [("sequence", "label"), *rows])
    (plugin := tmp_path / "dna.py").write_text(source + HOOKS)
    assert {each["status"] for each in haltwise.check_plugin(plugin, data=data)} == {"passed"}
    plugin.write_text(source.replace("is_inline = True", "") + HOOKS)
    with pytest.warns(haltwise.Notice) as notices:
        toys.prepare(data, plugins=[plugin])
    assert re.search("is_inline = True.*read as 'text'", " ".join(str(each.message) for each in notices))


@pytest.mark.parametrize("given", [".ecg", "ecg", ["*.ECG"]])
def test_endings_may_be_written_loosely(given):
    assert type("Loose", (haltwise.Modality,), {"suffixes": given}).suffixes == (".ecg",)


def test_a_greedy_reader_is_caught():
    class Greedy(haltwise.Reader):
        def recognises(self, path, request):
            return path.is_dir()

        def read(self, path, request):
            return []

    with pytest.raises(haltwise.HaltwiseError, match="restraint: it recognises an empty folder"):
        haltwise.check_plugin(Greedy)


@pytest.mark.slow
@pytest.mark.parametrize(
    "plugin", sorted({entry.plugin.name for entry in Registry().entries if entry.plugin.is_built_in})
)
def test_every_built_in_passes(plugin, monkeypatch):
    monkeypatch.setattr("haltwise_audio.whisper_encoder.WINDOW_FRAMES", 120)  # All 30 s would take two minutes.
    results = haltwise.check_plugin(plugin)
    assert results
    tried = [each for each in results if each["name"] not in ("prompt", "language_model")]  # These need each other.
    tried = [each for each in tried if (each["kind"], each["name"]) != ("task", "whisper")]  # It needs a conversion.
    tried = [each for each in tried if each["name"] != "ranking"]  # It scores lists, which no stub gives.
    tried = [each for each in tried if (each["name"], each["check"]) != ("segmentation", "padding")]  # Of one size.
    assert {(each["kind"], each["check"]) for each in tried if each["status"] != "passed"} <= {("reader", "examples")}


def _write(path, text):
    path.write_text(text)
    return path


READERS = {
    "table": lambda folder: toys.write_csv(folder / "a.csv", [("text", "label"), *toys.texts(2)]),
    "class_folders": lambda folder: toys.write_pictures(folder, 2),
    "arrays": lambda folder: np.savez(folder / "a.npz", x=np.eye(3), y=np.arange(3)) or folder / "a.npz",
    "conll": lambda folder: _write(folder / "a.conll", "Ada B-PER\n"),
    "coco": lambda folder: files.write_scenes(folder, 3) or folder,
}


@pytest.mark.parametrize("reader", READERS)
def test_built_in_readers_pass_on_their_data(tmp_path, reader):
    assert {each["status"] for each in haltwise.check_plugin(reader, data=READERS[reader](tmp_path))} == {"passed"}


@pytest.mark.parametrize(("reader", "data"), [("voc", "bccd"), ("librispeech", "librispeech")])
def test_built_in_readers_pass_on_real_data(real_data, reader, data):
    assert {each["status"] for each in haltwise.check_plugin(reader, data=real_data / data)} == {"passed"}
