"""One core for several streams, and starting from another model."""

import json
import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from safetensors.torch import load_file

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise.cli import main
from haltwise.config.layers import read_layers
from haltwise.data.loading import BatchSampler, StreamData
from haltwise.demo import files

CONFIG = """
streams:
  words: {extends: classify, data: {batch_size: 16, weight: 0.4}}
  speech: {extends: demo-speech, data: {weight: 1.5}}
  objects: demo-objects
core: {dim: 64, max_steps: 2, locality: 1}
optimizer: {matrix_lr: 8.0e-3}
trainer: {max_epochs: 8, check_val_every_n_epoch: 4}
trace: {examples: 1, curves: false}
"""
BRIEF = {"trainer.max_epochs": 1}


@pytest.mark.slow
def test_classification_speech_and_detection_learn_on_one_core(tmp_path, home, capsys):
    (tmp_path / "joint.yaml").write_text(CONFIG)
    files.write_speech(tmp_path / "speech", 400)
    files.write_scenes(tmp_path / "objects", 200)
    data = {name: tmp_path / name for name in ("speech", "objects")}
    data["words"] = toys.write_csv(tmp_path / "words.csv", [("text", "label"), *toys.texts()])
    flags, out = [f"--data={name}={path}" for name, path in data.items()], tmp_path / "three-streams"
    assert main(["train", str(tmp_path / "joint.yaml"), *flags, "--out", str(out), "--json", "--debug"]) == 0
    assert [each["threshold"] is not None for each in json.loads(capsys.readouterr().out)["streams"].values()] == [
        True
    ] * 3

    model = haltwise.load(out)
    reports = haltwise.evaluate(model, data)["streams"]
    assert reports["words"]["metrics"]["accuracy"] > 0.9
    assert reports["speech"]["metrics"]["wer"] < 0.4
    assert reports["objects"]["metrics"]["map50"] > 0.4
    networks = [loaded.network for loaded in model._streams.values()]
    assert len({id(each.core) for each in networks}) == len({id(each.gate.segment_out) for each in networks}) == 1
    assert sum(name.endswith("block.attention_in.weight") for name in load_file(out / "model.safetensors")) == 1

    assert model.predict(["the spy"], stream="words")[0].label == "007"
    alone = haltwise.load(out, stream="speech", plugins=["no:detection"])
    assert haltwise.evaluate(alone, data["speech"]) == reports["speech"]
    assert main(["predict", str(out), "the spy"]) == main(["eval", str(out), "--stream", "word", *flags]) == 1
    errors = capsys.readouterr().err
    assert "Choose one of words, speech, objects with --stream" in errors
    assert "Did you mean 'words'" in errors

    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    (run,) = client.search_runs([client.get_experiment_by_name("haltwise").experiment_id], "run_name = 'three-streams'")
    assert {"speech/train/task_loss", "objects/validation/map50", "words/final/threshold"} <= run.data.metrics.keys()
    compared = haltwise.compare(run.info.run_id, tmp_path / "report.html", track=False)
    assert [(each["name"], each["modality"]) for each in compared["sources"]] == [
        ("words", "text"),
        ("speech", "audio"),
        ("objects", "image"),
    ]


def test_streams_take_turns_by_weight_and_each_sees_all_of_its_data():
    prepared = toys.prepare(toys.texts())
    streams = [
        StreamData(prepared.train, prepared.loaded.config.data.model_copy(update={"weight": each}), 1)
        for each in (3, 1)
    ]
    keys = [key for epoch in (0, 1) for key in BatchSampler(streams, seed=0).keys(epoch)]
    assert [Counter(key[0] for key in keys[start : start + 4]) for start in range(0, 32, 4)] == [{0: 3, 1: 1}] * 8
    for stream, passes in ((0, 3), (1, 1)):
        assert Counter(index for key in keys if key[0] == stream for index in key[2]) == dict.fromkeys(
            range(120), passes
        )


def test_a_stream_takes_its_preset_but_not_its_core_and_overrides_come_last():
    overrides = ["data.batch_size=5", "streams.fsdd.data.batch_size=7", "streams.banking77=null"]
    configs = {name: each.resolve() for name, each in read_layers("joint", overrides).streams().items()}
    assert {name: each.data.batch_size for name, each in configs.items()} == {"fsdd": 7, "fashion-mnist": 5}
    assert configs["fsdd"].core == configs["fashion-mnist"].core
    assert configs["fashion-mnist"].modality.options["flip"] is True


@pytest.mark.parametrize(
    ("overrides", "data", "cause"),
    [
        ([], "data.csv", "no data for fsdd or banking77"),
        ([], {"fsd": "x"}, "Did you mean 'fsdd'"),
        (["streams.fsdd.core.dim=8"], {}, "all streams share core"),
        (["streams.a/b=classify"], {}, "cannot name a stream"),
        (
            ["streams.fashion-mnist.data.wait=2"],
            dict.fromkeys(("fsdd", "banking77", "fashion-mnist"), "x"),
            "streams.fashion-mnist.*'weight'",
        ),
    ],
)
def test_mistakes_in_a_joint_config_are_named(tmp_path, overrides, data, cause):
    with pytest.raises(HaltwiseError, match=cause):
        haltwise.train("joint", data, tmp_path, overrides=overrides)


def changed_parts(first, second):
    one, other = (load_file(folder / "model.safetensors") for folder in (first, second))
    return {name.partition(".")[0] for name in other if name not in one or not torch.equal(one[name], other[name])}


def test_a_frozen_core_learns_a_new_modality_without_the_old_ones_plugin(trained, tmp_path):
    y = np.arange(100) % 2
    data, origin = (np.random.default_rng(0).normal(y[:, None, None], size=(100, 8, 2)), y), trained("text").folder
    overrides = {"freeze": "core", "trainer.max_epochs": 6, "trace.examples": 0}
    model = haltwise.train("classify", data, tmp_path, init=origin, overrides=overrides, plugins=["no:text"])
    assert changed_parts(origin, tmp_path) == {"encoder", "gate", "head"}
    assert (model.max_steps, haltwise.evaluate(model, data)["metrics"]["accuracy"]) == (3, 1)


def test_only_the_gate_moves_when_all_else_is_frozen(trained, tmp_path):
    origin = trained("image")  # Its encoder has batch statistics, which must not move either.
    toys.train(origin.data, tmp_path, {"freeze": "encoder,core,head", **BRIEF}, init=origin.folder)
    assert changed_parts(origin.folder, tmp_path) == {"gate"}


def test_the_same_modality_and_labels_carry_on_from_where_they_were(trained, tmp_path):
    slow = dict.fromkeys(("optimizer.lr", "optimizer.matrix_lr", "optimizer.embedding_lr"), 1e-9)
    model = toys.train(toys.texts(20, seed=1), tmp_path, {**slow, **BRIEF}, init=trained("text").folder)
    ours, theirs = (each.predict(["a kitten"], steps=2)[0] for each in (model, trained("text").model))
    assert ours.score == pytest.approx(theirs.score, abs=1e-4)


@pytest.mark.parametrize(
    ("overrides", "has_init", "cause"),
    [
        ({"freeze": "core"}, False, "there is no --init"),
        ({"core.dim": 64}, True, "core.dim is 64, but the core of"),
        ({"freeze": "encoder", "modality.vocabulary": "bytes"}, True, "encoder would be frozen with random weights"),
        ({"freeze": "encoder,core,head,gate"}, True, "nothing to train"),
    ],
)
def test_a_start_that_makes_no_sense_is_refused(trained, tmp_path, overrides, has_init, cause):
    origin = shutil.copytree(trained("text").folder, tmp_path / "origin") if has_init else None
    with pytest.raises(HaltwiseError, match=cause):
        toys.train(toys.texts(), tmp_path / "model", overrides, init=origin)
