"""Converted models against their own libraries."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import haltwise
import originals
from haltwise import HaltwiseError
from haltwise.cli import main

TEXTS = ["spy", "The kitten ate salt, 42 times!", "  Ünknown ねこ agent"]
CLASSIFIERS = ["bert", "roberta", "albert", "vit", "dinov2", *originals.IN_TIMM]


def sources(kind):
    generator = np.random.default_rng(0)
    if kind in ("wav2vec2", "xls-r"):
        swells = (generator.normal(0.1, 0.2, length) * np.hanning(length) for length in (3000, 9000, 5555))
        return [(each.astype(np.float32), 16_000) for each in swells]
    if kind in ("vit", "dinov2", *originals.IN_TIMM):
        sizes = [(16, 16), (41, 30), (23, 57)]
        return [Image.fromarray(generator.integers(0, 256, (*size, 3), dtype=np.uint8)) for size in sizes]
    return TEXTS


@pytest.mark.parametrize("kind", [*originals.IN_TRANSFORMERS, *originals.IN_TIMM])
def test_a_padded_batch_matches_the_library_on_each_input_alone(converted, kind):
    original, folder = converted(kind)
    assert max(originals.errors(haltwise.load(folder), original, sources(kind))) < 1e-4


@pytest.mark.parametrize("kind", CLASSIFIERS)
def test_a_head_and_its_labels_come_along(converted, kind):
    original, folder = converted(kind)
    run, names = originals.runner(original), originals.LABELS["id2label"]
    if kind in originals.IN_TIMM:
        names = originals.timm.data.ImageNetInfo().label_descriptions(detailed=False)
    for source, ours in zip(sources(kind), haltwise.load(folder).predict(sources(kind)), strict=True):
        score, best = run(source)[1][0].softmax(dim=0).max(dim=0)
        assert (ours.label, ours.score, ours.steps) == (names[best.item()], pytest.approx(score.item(), 1e-4), [3])


def test_a_tagger_reads_each_words_first_token(converted):
    original, folder = converted("tagger")
    text = "spy saltsalt kitten abc"  # After the class token: one piece, two, one and three.
    best = originals.runner(original)(text)[1][0, [1, 2, 4, 5]].argmax(dim=1).tolist()
    assert haltwise.load(folder).predict([text])[0].labels == [["O", "B-X", "I-X"][each] for each in best]


def test_a_model_without_a_head_gives_embeddings(converted):
    original, folder = converted("minilm")
    mean = originals.runner(original)(TEXTS[1])[0].mean(dim=0)
    ours = haltwise.load(folder).predict(TEXTS)[1].embedding
    assert ours == pytest.approx((mean / mean.norm()).tolist(), abs=1e-5)


@pytest.mark.parametrize("kind", ["wav2vec2", "xls-r"])
def test_transcripts_are_the_sources(converted, kind):
    original, folder = converted(kind)
    run, tokenizer = originals.runner(original), transformers.AutoTokenizer.from_pretrained(original)
    theirs = [" ".join(tokenizer.decode(run(each)[1][0].argmax(dim=1).tolist()).split()) for each in sources(kind)]
    assert all(theirs)
    assert [each.text for each in haltwise.load(folder).predict(sources(kind))] == theirs


def test_albert_keeps_its_one_block(converted):
    assert haltwise.load(converted("albert")[1])._loaded.config.core.schedule == "AAA"


def test_a_converted_folder_needs_no_original_and_halts_by_confidence(converted, trained, tmp_path, capsys, hasty):
    original, out, data = shutil.copytree(converted("bert")[0], tmp_path / "a"), tmp_path / "b", trained("text").data
    assert main(["convert", str(original), "--out", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["task"] == "classification"
    rows = {row["name"]: row for row in haltwise.bench(out, data)["rows"]}
    assert rows["source"]["metrics"]["accuracy"] == rows["full"]["metrics"]["accuracy"]
    shutil.rmtree(original)
    assert haltwise.calibrate(out, data, mean_steps=2, stop_rule="confidence")["mean_steps"] < 3
    assert haltwise.trace(out, data).steps.min() < 3
    with pytest.warns(haltwise.Notice, match="the row of the source is left out"):
        assert "source" not in [row["name"] for row in haltwise.bench(out, data)["rows"]]


def edit_config(**changes):
    def edit(folder):
        (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))

    return edit


def lose_a_weight(folder):
    weights = load_file(folder / "model.safetensors")
    del weights["bert.encoder.layer.1.output.dense.weight"]
    save_file(weights, folder / "model.safetensors")


def pickle_code(folder):
    (folder / "model.safetensors").unlink()
    torch.save({"weight": print}, folder / "pytorch_model.bin")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (
            edit_config(model_type="gpt2"),
            r"(?s)'gpt2', which cannot be converted.*(?=.*wav2vec2)(?=.*DeiT)(?=.*MiniLM)",
        ),
        (edit_config(is_decoder=True), "it is a decoder"),
        (edit_config(hidden_act="silu"), "its activation is 'silu'"),
        (edit_config(intermediate_size=64), "do not have the shapes"),
        (lambda folder: (folder / "config.json").write_text("{"), "not valid JSON"),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "model.safetensors").unlink(), "has no weights"),
        (lambda folder: (folder / "model.safetensors").write_text("version https://git-lfs"), "is damaged"),
        (lambda folder: [each.unlink() for each in folder.glob("tokenizer*")], "tokenizer|Tokenizer"),
        (lose_a_weight, "lacks 'encoder.layer.1.output.dense.weight'"),
        (pickle_code, "holds more than weights"),
    ],
)
def test_what_cannot_be_converted_is_refused_with_the_cause(converted, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(converted("bert")[0], tmp_path / "original"))
    with pytest.raises(HaltwiseError, match=message):
        haltwise.convert(folder, tmp_path / "out")
    assert not (tmp_path / "out/model.json").exists()


def test_a_wrong_mapping_is_caught(converted, tmp_path, monkeypatch):
    from haltwise_text.families import Bert

    monkeypatch.setitem(Bert._layer, "attention_norm", "output.LayerNorm")
    with pytest.raises(HaltwiseError, match="our result differs"):
        haltwise.convert(converted("bert")[0], tmp_path)


def test_the_original_is_never_overwritten(converted):
    with pytest.raises(HaltwiseError, match="holds the original"):
        haltwise.convert(converted("bert")[0], converted("bert")[0], overwrite=True)
