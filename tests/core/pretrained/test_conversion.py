"""Converted models against their own libraries."""

import json
import shutil
from dataclasses import replace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import haltwise
import originals
import toys
from haltwise import HaltwiseError
from haltwise.benchmark.baselines import load_source
from haltwise.cli import main
from haltwise.config.layers import read_layers
from haltwise.pretrained.speech import Wav2Vec2
from haltwise.pretrained.text import Bert
from haltwise.pretrained.timm_vit import TimmVit
from haltwise.pretrained.vision import Vit
from haltwise.registry.registry import Registry
from haltwise.training.preparation import prepare_streams

TEXTS = ["spy", "The kitten ate salt, 42 times!", "  Ünknown ねこ agent"]
CLASSIFIERS = ["bert", "roberta", "albert", "distilbert", "mpnet", "vit", "dinov2", *originals.IN_TIMM]


def sources(kind):
    generator = np.random.default_rng(0)
    if kind in ("wav2vec2", "xls-r"):
        swells = (generator.normal(0.1, 0.2, length) * np.hanning(length) for length in (3000, 9000, 5555))
        return [(each.astype(np.float32), 16_000) for each in swells]
    if kind in ("vit", "multilabel-vit", "dinov2", *originals.IN_TIMM):
        sizes = [(16, 16), (41, 30), (23, 57)]
        return [Image.fromarray(generator.integers(0, 256, (*size, 3), dtype=np.uint8)) for size in sizes]
    return [(each, TEXTS[1]) for each in TEXTS] if kind.startswith(("reranker", "questions")) else TEXTS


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


@pytest.mark.slow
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
        (edit_config(position_embedding_type="relative_key"), "we lack its kind of positions, 'relative_key'"),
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
    monkeypatch.setitem(Bert._block, "attention_norm", "output.LayerNorm")
    with pytest.raises(HaltwiseError, match="our result differs"):
        haltwise.convert(converted("bert")[0], tmp_path)


def with_a_random_head(conversion):
    return replace(conversion, head={name: torch.randn_like(each) for name, each in conversion.head.items()})


def with_two_labels_swapped(conversion):
    return replace(conversion, labels=[*conversion.labels[:-2], *conversion.labels[:-3:-1]])


@pytest.mark.parametrize("spoil", [with_a_random_head, with_two_labels_swapped])
@pytest.mark.parametrize(
    ("kind", "family"),
    [
        ("bert", Bert),
        ("multilabel", Bert),
        ("tagger", Bert),
        ("vit", Vit),
        ("multilabel-vit", Vit),
        ("deit", TimmVit),
        ("wav2vec2", Wav2Vec2),
    ],
)
def test_a_wrong_head_is_caught(converted, tmp_path, monkeypatch, kind, family, spoil):
    original, convert = converted(kind)[0], family.convert
    monkeypatch.setattr(family, "convert", lambda self: spoil(convert(self)))
    with pytest.raises(HaltwiseError, match=r"our (head|label) differs"):
        haltwise.convert(original, tmp_path)


def test_a_wrong_pooling_is_caught(converted, tmp_path, monkeypatch):
    original, settings = converted("minilm")[0], Bert.core_settings
    monkeypatch.setattr(Bert, "core_settings", lambda self, **given: settings(self, **given | {"pooling": "first"}))
    with pytest.raises(HaltwiseError, match="our head differs"):
        haltwise.convert(original, tmp_path)


def test_a_family_that_gives_no_scores_is_checked_on_its_answers(converted, tmp_path, monkeypatch):
    folder, original, convert = converted("bert")[0], Bert.original, Bert.convert

    def plain(self, *given, **options):
        run = original(self, *given, **options)
        return lambda texts: haltwise.Outputs(run(texts).states, run(texts).answers)

    monkeypatch.setattr(Bert, "original", plain)
    assert haltwise.convert(folder, tmp_path / "a").max_steps == 3
    monkeypatch.setattr(Bert, "convert", lambda self: replace(convert(self), labels=list("abcdef")[: len(toys.WORDS)]))
    with pytest.raises(HaltwiseError, match="our label differs"):
        haltwise.convert(folder, tmp_path / "b")


@pytest.mark.parametrize("shard", ["1GB", "40KB"])
def test_stray_weights_are_left_alone(converted, tmp_path, shard):
    original, ours = converted("bert")
    folder = shutil.copytree(original, tmp_path / "original", ignore=shutil.ignore_patterns("*.safetensors"))
    model = transformers.AutoModelForSequenceClassification.from_pretrained(original)
    model.save_pretrained(folder, max_shard_size=shard)
    assert (folder / "model.safetensors").exists() == (shard == "1GB")
    stray = {name: torch.randn_like(each) for name, each in load_file(original / "model.safetensors").items()}
    for name in ("model_old.safetensors", "model.fp16.safetensors", "model-00009-of-00009.safetensors"):
        save_file(stray, folder / name)
    assert haltwise.convert(folder, tmp_path / "out").predict(TEXTS) == haltwise.load(ours).predict(TEXTS)


def sentence_encoder(original, folder, files, layers=()):
    names = {"Transformer": "", "Pooling": "1_Pooling", **dict.fromkeys(layers, "2_Other"), "Normalize": "3_Normalize"}
    modules = [{"type": f"sentence_transformers.models.{name}", "path": path} for name, path in names.items()]
    (shutil.copytree(original, folder) / "1_Pooling").mkdir()
    for name, content in {"modules.json": modules, **files}.items():
        earlier = json.loads((folder / name).read_text()) if (folder / name).exists() else None
        (folder / name).write_text(json.dumps(earlier | content if earlier else content))
    return folder


POOLER, MODEL, READER = "1_Pooling/config.json", "config_sentence_transformers.json", "sentence_bert_config.json"
PROMPTED = {MODEL: {"prompts": {"query": "agent salt ", "passage": "spy "}, "default_prompt_name": "query"}}
LONG = "spy kitten salt agent spy kitten"


@pytest.mark.parametrize(
    ("files", "read_as", "parts"),
    [
        ({POOLER: {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}, LONG, "first"),
        ({POOLER: {"pooling_mode_mean_sqrt_len_tokens": True}}, LONG, "mean"),
        ({POOLER: {"pooling_mode": ["cls", "mean"]}}, LONG, "first mean"),
        ({READER: {"max_seq_length": 5}}, "spy kitten salt", "mean"),
        ({"tokenizer_config.json": {"model_max_length": 5}}, "spy kitten salt", "mean"),
        (PROMPTED | {READER: {"max_seq_length": 6}}, "agent salt spy kitten", "mean"),
        ({READER: {"do_lower_case": True}, "tokenizer_config.json": {"do_lower_case": False}}, LONG, "mean"),
    ],
)
def test_a_sentence_encoder_keeps_its_pooling_limit_and_prompt(converted, tmp_path, files, read_as, parts):
    original = converted("minilm")[0]
    model = haltwise.convert(sentence_encoder(original, tmp_path / "original", files), tmp_path / "out")
    states = originals.runner(original)(read_as)[0]
    pooled = torch.cat([{"first": states[0], "mean": states.mean(dim=0)}[each] for each in parts.split()])
    assert model.predict([LONG.upper()])[0].embedding == pytest.approx((pooled / pooled.norm()).tolist(), abs=1e-5)


@pytest.mark.parametrize(
    ("files", "layers", "named"),
    [
        ({POOLER: {"pooling_mode_max_tokens": True}}, (), "pooling by max"),
        ({POOLER: {"pooling_mode": "lasttoken"}}, (), "pooling by lasttoken"),
        (PROMPTED | {POOLER: {"include_prompt": False}}, (), "pooling that skips the prompt"),
        ({MODEL: {"truncate_dim": 8}}, (), "truncate_dim"),
        ({}, ["Dense"], "Dense layer"),
    ],
)
def test_what_a_sentence_encoder_would_lose_is_named(converted, tmp_path, files, layers, named):
    folder = sentence_encoder(converted("minilm")[0], tmp_path / "original", files, layers)
    with pytest.raises(HaltwiseError, match=f"need its {named}"):
        haltwise.convert(folder, tmp_path / "out")
    data = toys.write_csv(tmp_path / "texts.csv", [("text", "label"), *toys.texts(10)])
    with pytest.warns(haltwise.Notice, match=f"without its {named}"):
        assert "core" in prepared("classify", data, folder).inherited


def prepared(preset, data, init):
    (stream,) = prepare_streams(read_layers(preset, {"init": str(init)}), data, Registry(())).values()
    return stream


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts a folder into the Hub's cache, as a branch of `acme/tiny`. The Hub itself is out of reach."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(folder, branch, commit):
        shutil.copytree(folder, (repository := tmp_path / "hub/models--acme--tiny") / "snapshots" / commit)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs" / branch).write_text(commit)

    return put


def test_a_revision_is_taken_recorded_and_kept(converted, cached, tmp_path, monkeypatch, capsys):
    first, second = "a" * 40, "b" * 40
    cached(converted("bert")[0], "main", first)
    cached(converted("tagger")[0], "tags", second)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "acme").mkdir()  # It must not hide the name.
    for name, task, commit in (("acme/tiny@tags", "tagging", second), ("acme/tiny", "classification", first)):
        assert main(["convert", name, "--out", "out", "--overwrite", "--json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert (report["model"], report["revision"], report["task"]) == ("acme/tiny", commit, task)
    cached(converted("roberta")[0], "main", "c" * 40)
    model = haltwise.load("out")
    (theirs,) = load_source(model._loaded)(TEXTS[:1]).answers
    assert theirs["score"] == pytest.approx(model.predict(TEXTS[:1])[0].score, 1e-4)
    data = toys.write_csv(tmp_path / "texts.csv", [("text", "label"), *toys.texts(10)])
    assert prepared("classify", data, f"acme/tiny@{first}").loaded.source["model"] == f"acme/tiny@{first}"
    with pytest.raises(HaltwiseError, match="acme/tiny@absent is no folder"):
        haltwise.convert("acme/tiny@absent", "other")


def test_offline_a_sentence_encoder_has_its_limit_or_says_that_it_may_not(converted, cached, tmp_path):
    original = converted("minilm")[0]
    cached(sentence_encoder(original, tmp_path / "whole", {READER: {"max_seq_length": 5}}), "main", "a" * 40)
    assert haltwise.convert("acme/tiny", tmp_path / "a")._loaded.modality.options.max_tokens == 5
    cached(original, "main", "b" * 40)  # All that transformers fetches.
    with pytest.warns(haltwise.Notice, match="length limit are left out"):
        haltwise.convert("acme/tiny", tmp_path / "b")


@pytest.mark.parametrize(
    ("kind", "source"),
    [
        ("bert", ("how are you", "i am fine", "so am i")),
        ("minilm", ["one text", "another text", "a third"]),
        ("tagger", ("how are you", "i am fine")),
    ],
)
def test_more_texts_than_a_model_reads_are_refused(converted, kind, source):
    with pytest.raises(HaltwiseError, match=r"input 0: .* a list of texts"):
        haltwise.load(converted(kind)[1]).predict([source])


def test_a_list_of_words_is_one_text(converted):
    listed, joined = haltwise.load(converted("bert")[1]).predict([["spy", "salt"], "spy salt"])
    assert listed.score == pytest.approx(joined.score)
    tagged = haltwise.load(converted("tagger")[1]).predict([["New York", "Los Angeles"], ("spy", "salt")])
    assert [len(each.labels) for each in tagged] == [2, 2]


INVISIBLE = "\u200b"


def test_a_word_that_the_tokenizer_drops_has_a_tag_and_changes_no_other(converted):
    model = haltwise.load(converted("tagger")[1])
    spy, salt = model.predict(["spy salt"])[0].labels
    expected = {"spy salt _": [spy, salt, "O"], "_ spy _ _ salt": ["O", spy, "O", "O", salt]}
    texts = [each.replace("_", INVISIBLE) for each in expected]
    for size in (1, 2):
        assert [each.labels for each in model.predict(texts, batch_size=size)] == list(expected.values())
    assert len(model.predict([f"{INVISIBLE} {INVISIBLE}"])[0].labels) == 2


@pytest.mark.slow
def test_words_that_the_tokenizer_drops_are_trained_past(converted, tmp_path):
    texts = [f"{n} spy _ _".replace("_", INVISIBLE) for n in range(10)]
    texts += [f"_ spy _ {n}".replace("_", INVISIBLE) for n in range(10)]
    data = (texts, ["O B-X I-X O"] * 20)
    assert len(prepared("tag", data, converted("tagger")[1]).train) == 16
    model = haltwise.train("tag", data, tmp_path, init=converted("tagger")[1], overrides={"trainer.max_steps": 3})
    assert haltwise.evaluate(model, data, split="train")["examples"] == 16
    assert haltwise.trace(model, data, split="train")["example"].nunique() == 16


def test_the_original_is_never_overwritten(converted):
    with pytest.raises(HaltwiseError, match="holds the original"):
        haltwise.convert(converted("bert")[0], converted("bert")[0], overwrite=True)
