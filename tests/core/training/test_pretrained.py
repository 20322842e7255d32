"""Fine-tuning, distilling and folding a pretrained model, and timm's backbones as stems."""

import json
import math

import pytest
import timm
import torch
from safetensors.torch import load_file

import haltwise
import originals
import toys
from haltwise import HaltwiseError
from haltwise.config.layers import read_layers
from haltwise.demo import files
from haltwise.registry.registry import Registry
from haltwise.training.folding import phases
from haltwise.training.preparation import prepare_streams

FAST = {"optimizer.pretrained_lr": 3e-3, "trace.examples": 0, "trace.curves": False}


def train(preset, data, out, init, **overrides):
    settings = FAST | {"trainer.max_epochs": 6} | {key.replace("__", "."): each for key, each in overrides.items()}
    return haltwise.train(preset, data, out, init=init, overrides=settings)


def changed(before, after):
    """The parts of a network in which some weight differs."""
    old, new = (load_file(each / "model.safetensors") for each in (before, after))
    names = [name for name in old.keys() & new.keys() if not torch.equal(old[name], new[name])]
    return {"exits" if name.startswith("core.exits") else name.partition(".")[0] for name in names}


def test_fine_tuning_learns_halts_and_is_timed_beside_its_source(converted, trained, tmp_path, hasty):
    data = trained("text").data
    model = train("classify", data, tmp_path / "out", converted("minilm")[0], trainer__max_epochs=15)
    rows = {row["name"]: row for row in haltwise.bench(model, data, trained=tmp_path / "rivals")["rows"]}
    assert rows["adaptive"]["metrics"]["accuracy"] > 0.9 and rows["adaptive"]["mean_steps"] < 3
    assert rows["source"]["seconds"] > 0 and not rows["source"]["metrics"]
    assert rows["trained fixed"]["mean_steps"] == round(rows["adaptive"]["mean_steps"])
    assert changed(converted("minilm")[1], tmp_path / "out") >= {"encoder", "core"}


def test_a_frozen_backbone_stays_as_it_was(converted, trained, tmp_path):
    model = train("classify", trained("image").data, tmp_path, converted("dinov2")[1], freeze="backbone")
    assert changed(converted("dinov2")[1], tmp_path) == {"exits", "gate", "head"}
    assert haltwise.evaluate(model, trained("image").data)["metrics"]["accuracy"] == 1


def test_a_head_for_the_same_labels_is_kept_in_its_own_order(converted, trained, tmp_path):
    train("classify", trained("text").data, tmp_path, converted("bert")[1], trainer__max_steps=1, freeze="head")
    assert json.loads((tmp_path / "model.json").read_text())["task"]["labels"] == list(reversed(toys.WORDS))
    assert "head" not in changed(converted("bert")[1], tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "kind", "write", "settings"),
    [
        ("transcribe", "wav2vec2", files.write_speech, {}),
        ("detect", "deit", files.write_scenes, {"modality__size": 32}),
        ("classify", "xls-r", toys.write_tones, {}),
    ],
)
def test_any_task_trains_from_a_pretrained_model(converted, tmp_path, preset, kind, write, settings):
    write(data := tmp_path / "data", 20)
    losses = []
    for updates in (1, 120 if preset == "detect" else 25):
        limits = {"trainer__max_steps": updates, "trainer__max_epochs": None}
        train(preset, data, out := tmp_path / str(updates), converted(kind)[1], **settings, **limits)
        losses.append(haltwise.evaluate(out, data, split="train", steps=3)["metrics"]["loss"])
    assert losses[1] < 0.95 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["bert", "minilm"])
def test_exits_are_distilled_from_unlabelled_inputs(converted, tmp_path, kind):
    texts = [text for text, _ in toys.texts(60)]
    data = toys.write_csv(tmp_path / "texts.csv", [("text",), *zip(texts)])
    teacher = haltwise.load(converted(kind)[1])
    model = train("distil", data, tmp_path / "out", converted(kind)[1], trainer__max_epochs=10)
    assert changed(converted(kind)[1], tmp_path / "out") == {"exits", "gate"}

    def gap(student):
        pairs = zip(student.predict(texts, steps=1), teacher.predict(texts), strict=True)
        if kind == "bert":
            return sum(1 - early.score * (early.label == last.label) for early, last in pairs)
        return sum(math.dist(early.embedding, last.embedding) for early, last in pairs)

    assert gap(model) < 0.7 * gap(teacher)
    assert model.threshold is not None


def test_a_folded_stack_shares_its_matrices_and_still_learns(converted, trained, tmp_path):
    data = trained("text").data
    train("classify", data, tmp_path, converted("minilm")[1], fold__blocks=2, trainer__max_epochs=30)
    blocks = (model := haltwise.load(tmp_path))._loaded.network.core.blocks
    assert len({block.attention_in.weight for block in blocks}) == 2
    assert len({block.attention_norm.weight for block in blocks}) == 3
    assert sum(name.endswith("attention_in.weight") for name in load_file(tmp_path / "model.safetensors")) == 2
    assert haltwise.evaluate(model, data, split="train")["metrics"]["accuracy"] > 0.9


def test_layers_are_tied_where_their_outputs_are_alike():
    groups = torch.tensor([0, 0, 0, 0, 1, 2, 2])
    assert phases(0.5 + 0.5 * (groups[:, None] == groups), 3) == "AAAABCC"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"fold__blocks": 3}, "has only 3"),
        ({"fold__blocks": 2, "freeze": "backbone"}, "folding trains every step"),
        ({"core__max_steps": 4}, "has 3 layers"),
        ({"core__dim": 64}, "core.dim is 64"),
        ({"freeze": "head"}, "the head would be frozen with random weights"),
    ],
)
def test_settings_that_the_pretrained_model_cannot_meet(converted, trained, tmp_path, settings, message):
    with pytest.raises(HaltwiseError, match=message):
        train("classify", trained("text").data, tmp_path, converted("minilm")[1], **settings)


def test_a_frozen_head_cannot_lose_the_layers_that_it_reads(converted, trained, tmp_path):
    with pytest.raises(HaltwiseError, match="the frozen head reads step 3"):
        train("distil", trained("text").data, tmp_path, converted("bert")[1], core__max_steps=2)


def test_a_model_of_another_modality_gives_only_its_core(converted, trained):
    with pytest.warns(haltwise.Notice, match="model of text alone"):
        streams = prepare_streams(
            read_layers("classify", {"init": str(converted("bert")[1])}), trained("image").data, Registry(())
        )
    assert [each.inherited for each in streams.values()] == [("core", "exits")]


def test_a_timm_stem_gets_its_weights_once_and_its_cost_is_counted(trained, tmp_path, monkeypatch, hasty):
    create, fetched, data = timm.create_model, [], trained("image").data

    def offline(name, pretrained, **options):
        model = create(name, False, **options)
        fetched.extend([originals.shaken(model)] * pretrained)
        return model

    monkeypatch.setattr(timm, "create_model", offline)
    stem = {"name": "image_timm", "model": "resnet10t", "stride": 4, "frozen": True}
    toys.train(data, tmp_path, {"encoder": stem, "modality.size": 16, "trainer.max_epochs": 1})
    model = haltwise.load(tmp_path)
    (theirs,) = fetched
    torch.testing.assert_close(model._loaded.network.encoder.backbone.state_dict(), theirs.state_dict())
    with torch.utils.flop_counter.FlopCounterMode(display=False) as counter:
        theirs(torch.zeros(1, 3, 16, 16))
    report = haltwise.bench(model, data)
    one, two = (each["flops"] / report["examples"] for each in report["by_steps"][:2])
    assert one - (two - one) == pytest.approx(counter.get_total_flops(), rel=0.05)


@pytest.mark.parametrize("name", ["test_convnext", "test_efficientnet", "test_vit"])
def test_other_kinds_of_backbone_serve_as_stems(trained, name):
    stem = {"name": "image_timm", "model": name, "stride": 16, "pretrained": False}
    loaded = toys.prepare(trained("image").data, {"encoder": stem, "modality.size": 40}).loaded
    batch = haltwise.Batch.of([loaded.modality.read(next(trained("image").data.glob("*/*.png")))])
    assert loaded.network.encoder(batch).values.shape == (1, 9, 32)
