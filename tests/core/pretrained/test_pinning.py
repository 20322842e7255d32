"""A converted model's class token halts with its input, and calibration works on a model that was never trained."""

import shutil

import pytest
import torch

import haltwise
import toys
from haltwise_runtime.running import infer


@pytest.mark.parametrize(("folder", "is_pinned"), [(None, True), ("bert", False)], ids=["converted", "format-1"])
def test_the_answer_depends_on_every_words_depth_unless_it_was_stored_unpinned(converted, folder, is_pinned):
    loaded = haltwise.load(toys.ROOT / "tests/released/format-1/bert" if folder else converted("bert")[1])._loaded
    sample = loaded.modality.read("spy salt kitten")
    by_word = haltwise.Segments(torch.tensor([0, 0, 1, 2, 2]), torch.zeros(3, 2), "character")
    samples = [haltwise.Sample(sample.values, by_word)] * 2
    deep, shallow = infer(loaded, samples, loaded.halting.forcing([[1, 3, 3], [1, 1, 1]]), 2)
    assert (deep.answer["score"] != pytest.approx(shallow.answer["score"], abs=1e-5)) == is_pinned
    assert deep.depths == [1, 3, 3]
    assert deep.mean_steps == (13 if is_pinned else 11) / 5


@pytest.mark.parametrize(("folder", "steps"), [(None, 11), ("bert", 9)], ids=["converted", "format-1"])
def test_the_closing_token_runs_as_long_as_its_sentence(converted, folder, steps):
    loaded = haltwise.load(toys.ROOT / "tests/released/format-1/bert" if folder else converted("bert")[1])._loaded
    by_word = haltwise.Segments(torch.tensor([0, 0, 1, 2, 2]), torch.zeros(3, 2), "character")
    short, long = (loaded.modality.read(each) for each in ("spy salt kitten", "spy salt kitten spy salt"))
    samples = [haltwise.Sample(short.values, by_word), long]  # The first is padded.
    assert infer(loaded, samples, loaded.halting.forcing([[3, 1, 1], [1]]), 2)[0].mean_steps == steps / 5


def test_a_conversion_is_calibrated_without_labels_and_then_with_them(converted, tmp_path):
    folder, rows = shutil.copytree(converted("bert")[1], tmp_path / "model"), toys.texts(5)
    unlabelled = toys.write_csv(tmp_path / "texts.csv", [("text",), *((text,) for text, _ in rows)])
    assert "metrics" not in haltwise.calibrate(folder, unlabelled, mean_steps=2, stop_rule="confidence")
    report = haltwise.calibrate(folder, toys.write_csv(tmp_path / "both.csv", [("text", "label"), *rows]), mean_steps=2)
    assert report["metrics"].keys() >= {"accuracy"}
    assert haltwise.load(folder).threshold == report["threshold"]
