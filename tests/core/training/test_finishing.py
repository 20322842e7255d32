"""Whatever fails round the last update, there is a model."""

import math
import os
import warnings
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from mlflow import MlflowClient

import haltwise
import originals
import toys
from haltwise import HaltwiseError, Notice, outputs
from haltwise.config.layers import read_layers
from haltwise.data.loading import _RankBatches
from haltwise.registry.registry import Registry
from haltwise.training import finishing, fitting, preparation, reporting
from haltwise.training.module import HaltingModule
from haltwise_embedding.task import Embedding
from haltwise_generation.head import TokenHead
from processes import saved_updates
from servers import only_run

pytestmark = pytest.mark.slow
STORED = toys.ROOT / "tests/released/format-1"
BRIEF = {"trainer.max_epochs": 1}


def fail(*given, **options):
    raise ZeroDivisionError("planted")


def test_everything_optional_may_fail_and_resuming_makes_the_trace(tmp_path, monkeypatch):
    (tmp_path / "validation-trace.csv").write_text("of an earlier model")
    write = fitting.write_checkpoint
    with monkeypatch.context() as patch, pytest.warns(Notice) as notices:
        patch.setattr(reporting, "depths_in_training", fail)
        patch.setattr(finishing, "depth_histogram", fail)
        patch.setattr(finishing, "validation_trace", lambda *_: haltwise.load(tmp_path) and fail())
        patch.setattr("haltwise.tracking.tracker.Tracker.log_model", fail)
        patch.setattr("haltwise.training.run.closing", fail)
        patch.setattr(fitting, "write_checkpoint", lambda *its: fail() if its[1].position.updates else write(*its))
        model = toys.train(toys.texts(), tmp_path, BRIEF)
    assert len({str(each.message) for each in notices if "planted" in str(each.message)}) == 6
    assert haltwise.load(tmp_path).predict(["spy"]) == model.predict(["spy"])
    assert not list(tmp_path.glob("validation-trace*"))
    toys.train(toys.texts(), tmp_path, BRIEF, resume=True)
    assert len(list(tmp_path.glob("validation-trace*"))) == 2


def test_a_model_is_saved_though_nothing_can_be_validated(tmp_path, monkeypatch, hasty):
    with monkeypatch.context() as patch, pytest.raises(HaltwiseError, match=r"full depth.*--resume.*planted"):
        patch.setattr(HaltingModule, "validation_step", lambda *_: fail())
        patch.setattr(finishing, "choose_depths", fail)
        toys.train(toys.texts(), tmp_path, BRIEF)
    (before,) = haltwise.load(tmp_path).predict(["spy"])
    assert (before.steps, saved_updates(tmp_path)) == ([3], 8)
    assert {"full", "fixed"} <= {row["name"] for row in haltwise.bench(tmp_path, toys.texts())["rows"]}
    model = toys.train(toys.texts(), tmp_path, BRIEF, resume=True)
    assert (model.predict(["spy"], threshold=1), model._loaded.calibration.validation["examples"]) == ([before], 15)


def test_names_that_are_not_utf_8_are_trained_on_traced_drawn_and_tracked(tmp_path, home):
    data, name = toys.write_pictures(tmp_path / os.fsdecode(b"d\xe9"), 10), os.fsdecode(b"caf\xe9")
    for file in list(data.glob("*/*")):
        file.rename(file.with_stem(name + file.stem))
    (data / "red").rename(data / name)
    with warnings.catch_warnings(record=True, action="always") as notices:
        assert haltwise.check_data("classify", data, picture=tmp_path / "a.png")["picture"]
        toys.train(data, out := tmp_path / "latin", BRIEF | {"trace.examples": 2})
        assert "caf\\udce9" in set(haltwise.trace(out, data, tmp_path / "a.csv", details=False)["label"])
        haltwise.compare(out, tmp_path / "a.html", track=False)
    assert [str(each.message) for each in notices if "failed" in str(each.message)] == []
    assert r"caf\\udce9" in (out / "validation-trace.details.json").read_text()
    assert only_run(MlflowClient(f"sqlite:///{home}/mlflow.db"), "latin").data.params["source"].endswith("d\\udce9")


def test_no_other_command_writes_into_a_live_runs_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(outputs, "_LOCK_SECONDS", 0)
    monkeypatch.setattr("haltwise.exporting.run._traced", lambda *_: (None, mock.Mock(), []))
    monkeypatch.setattr("haltwise.exporting.run.check_parity", lambda *_: {})
    original, out = originals.write("bert", tmp_path / "original"), tmp_path / "live"
    for command, source in ((haltwise.export, STORED / "classification"), (haltwise.convert, original)):
        with outputs.claiming(out), pytest.raises(HaltwiseError, match="another run is training into"):
            command(source, out, overwrite=True)
    assert list(out.iterdir()) == []


def test_a_teacher_that_rounds_otherwise_labels_the_same_data(tmp_path, monkeypatch):
    data = toys.write_csv(tmp_path / "a.csv", [("text",), *[(text,) for text, _ in toys.texts(10)]])
    layers, as_target = read_layers("distil", {"init": str(STORED / "embedding")}), Embedding.as_target

    def prepare(like=None):
        stored = like and {"": replace(like.fingerprint, is_stored=True)}
        return preparation.prepare_streams(layers, data, Registry(), stored)[""]

    with monkeypatch.context() as patch:
        digest_of = preparation.digest_of
        patch.setattr(preparation, "digest_of", lambda *given, has_targets: digest_of(*given))
        of_format_1 = prepare()
    assert prepare(of_format_1).record == of_format_1.record
    first = prepare()
    monkeypatch.setattr(Embedding, "as_target", lambda *given: np.nextafter(as_target(*given), np.float32(9)))
    assert prepare(first).record == first.record
    data.write_text(data.read_text().replace("spy", "spies"))
    with pytest.raises(HaltwiseError, match="not the data"):
        prepare(first)


def test_a_diverging_generation_run_names_its_examples(tmp_path, monkeypatch):
    loss = TokenHead.loss
    monkeypatch.setattr(TokenHead, "loss", lambda *given: loss(*given) * math.nan)
    data = toys.write_csv(tmp_path / "a.csv", [("source", "target"), *toys.texts(10)])
    with pytest.raises(HaltwiseError, match=r"loss is nan at update 1.*batch held \S*a\.csv:"):
        haltwise.train("generate", data, tmp_path / "model", overrides=toys.QUICK)


def test_workers_start_once_and_say_why_they_cannot(tmp_path, monkeypatch):
    get = _RankBatches.__getitem__
    monkeypatch.setattr(_RankBatches, "__getitem__", lambda *its: (tmp_path / f"by-{os.getpid()}").touch() or get(*its))
    toys.train(toys.texts(), tmp_path / "model", {"trainer.max_epochs": 3, "data.workers": 1})
    assert len(list(tmp_path.glob("by-*"))) == 1
    monkeypatch.setattr("torch.utils.data.DataLoader._get_iterator", fail)
    with pytest.raises(HaltwiseError, match=r"workers could not start.*planted"):
        toys.train(toys.texts(), tmp_path / "other", {"data.workers": 1})
