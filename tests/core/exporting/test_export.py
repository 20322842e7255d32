import functools
import json
import shutil
import subprocess
import sys
from copy import deepcopy
from dataclasses import replace

import onnx
import pytest
import torch

import haltwise
import toys
from approximate import approximately
from haltwise import HaltwiseError
from haltwise.exporting import building, graphs
from haltwise.exporting.building import _share_beside_step
from haltwise.exporting.parity import toy_samples
from haltwise.exporting.stages import StepStage
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.engine.sessions import Graph, Sessions
from haltwise_runtime.running import infer

STORED = toys.ROOT / "tests/released/format-1"
INPUTS = {
    "classification": ["the spy", "very salt", "a kitten of some", "猫", "of the very " * 60 + "metal"],
    "transcription": [STORED / "inputs/0.wav", *((toys.tone(400, each), 8000) for each in (0.02, 0.7, 9))],
    "detection": [STORED / "inputs/0.png", STORED / "inputs/1.png"],
}
pytestmark = pytest.mark.usefixtures("one_table_of_operators")


def same_predictions(model, export, inputs, **depth):
    wanted = [vars(each) for each in model.predict(inputs, **depth)]
    assert [vars(each) for each in export.predict(inputs, **depth)] == approximately(wanted, 0.011)
    return {step for each in wanted for step in each["steps"]}


@pytest.mark.parametrize("task", INPUTS)
def test_an_export_answers_and_halts_as_its_model_does(task, exported, tmp_path):
    made, report = exported(f"format-1/{task}")
    folder = shutil.copytree(made, tmp_path / "moved")
    assert (report["depths"], report["error"] < 1e-4) == ([1, 2, 3], True)
    for name in report["graphs"]:
        onnx.checker.check_model(folder / name)
        assert str(toys.ROOT).encode() not in (folder / name).read_bytes()
    model, export = haltwise.load(STORED / task, device="cpu"), haltwise.load(folder)
    assert len(same_predictions(model, export, INPUTS[task])) > 1
    for depth in ({"threshold": 0}, {"threshold": 1}, {"steps": 2}, {"steps": 5}, {"batch_size": 1}):
        same_predictions(model, export, INPUTS[task], **depth)


@pytest.mark.parametrize("name", ["accelerated-tagger", "accelerated-vit"])
def test_what_accelerate_saved_is_exported_with_its_policy(name, exported, monkeypatch):
    stored = STORED.with_name("format-2") / name
    monkeypatch.chdir(stored.parent / "inputs")
    inputs = [each["input"] for each in json.loads((stored / "expected.json").read_text())["predictions"]]
    model, export = haltwise.load(stored, device="cpu"), haltwise.load(exported(f"format-2/{name}")[0])
    assert len(same_predictions(model, export, inputs)) > 1
    same_predictions(model, export, inputs, threshold=1)


@pytest.mark.slow
def test_a_lower_resolution_and_a_second_pass_are_exported(tmp_path):
    model, inputs = haltwise.load(STORED.with_name("format-2") / "accelerated-vit", device="cpu"), INPUTS["detection"]
    loaded = model._loaded
    smaller = replace(loaded.calibration, threshold=None, policy=PolicyConfig(scale=0.75, retry=0.0))
    samples, policy = map(loaded.read, inputs), replace(loaded, calibration=smaller).policy
    between = sum(each.lead for each in infer(loaded, list(samples), policy, 2)) / 2
    model._all[""] = replace(loaded, calibration=replace(smaller, policy=smaller.policy.changed(retry=between)))
    haltwise.export(model, tmp_path)
    same_predictions(model, export := haltwise.load(tmp_path), inputs)
    assert sorted(max(each.steps) > model.max_steps for each in export.predict(inputs)) == [False, True]


def test_the_graphs_still_run_on_their_released_inputs_alone(exported, monkeypatch):
    """As a program would drive them that was written for format 1."""
    folder, calls, run = exported("format-1/classification")[0], [], Sessions.run

    def noted(self, stage, variant, given):
        copies, found = deepcopy(given), run(self, stage, variant, given)
        calls.append((stage, copies, deepcopy(found)))
        return found

    monkeypatch.setattr(Sessions, "run", noted)
    haltwise.load(STORED / "export").predict(INPUTS["classification"])
    assert {stage for stage, _, _ in calls} == {"encoder", "step", "read", "gate", "head"}
    for stage, given, wanted in calls:
        found = Graph(folder / f"{stage}.onnx", 1)(given)
        torch.testing.assert_close({name: found[name] for name in wanted}, wanted, atol=1e-4, rtol=1e-4)


def test_a_step_with_its_gate_is_one_call(exported, monkeypatch):
    model, stages, run = haltwise.load(exported("format-1/classification")[0]), [], Sessions.run
    monkeypatch.setattr(Sessions, "run", lambda self, stage, *given: stages.append(stage) or run(self, stage, *given))
    assert max(model.predict(["the spy"], threshold=1 - 1e-9)[0].steps) == 3
    assert stages == ["encoder", "step", "step", "step", "head"]


@pytest.mark.slow
def test_a_pretrained_stack_with_exits_is_exported_a_block_a_step(converted, tmp_path):
    model = haltwise.load(converted("dinov2")[1], device="cpu")
    for weight in model._loaded.network.core.exits.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    for block in model._loaded.network.core.blocks:  # The graphs fold these scales into the weights and the biases.
        for weight in (block.attention_scale, block.feed_forward_scale, block.attention_out.bias):
            torch.nn.init.normal_(weight)
    model._all[""] = replace(model._loaded, calibration=replace(model._loaded.calibration, threshold=0.05))
    haltwise.export(model, tmp_path)
    for depth in ({}, {"steps": 1}, {"steps": 2}, {"steps": 3}):
        same_predictions(model, haltwise.load(tmp_path), INPUTS["detection"], **depth)
    with pytest.raises(HaltwiseError, match="no block for step 4"):
        haltwise.load(tmp_path).predict(INPUTS["detection"], steps=4)


def test_threads_spin_only_where_no_other_graph_has_any(tmp_path, monkeypatch):
    def threads(folder):
        opened = haltwise.load(folder)._loaded.graphs.driver.sessions._graphs
        options = {name: each._session.get_session_options() for name, each in opened.items()}
        return {
            name: (each.intra_op_num_threads, each.get_session_config_entry("session.force_spinning_stop") == "0")
            for name, each in options.items()
        }

    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    for task, is_heavy in (("classification", True), ("detection", False)):
        loaded = haltwise.load(STORED / task, device="cpu")._loaded
        assert (_share_beside_step(loaded.network, toy_samples(loaded)[3]) < 0.1) == is_heavy
    assert set(threads(STORED / "export").values()) == {(3, False)}
    description = json.loads((shutil.copytree(STORED / "export", tmp_path / "heavy") / "model.json").read_text())
    description["onnx"]["is_step_heavy"] = True
    (tmp_path / "heavy/model.json").write_text(json.dumps(description))
    found = threads(tmp_path / "heavy")
    assert (found.pop("step"), {count for count, _ in found.values()}) == ((3, True), {1})


@pytest.mark.parametrize("is_new", [False, True])
def test_eval_bench_calibrate_and_trace_take_an_export(is_new, exported, tmp_path, hasty):
    made = exported("format-1/classification")[0] if is_new else STORED / "export"
    folder, data = shutil.copytree(made, tmp_path / "export"), STORED / "inputs/texts.csv"
    model = shutil.copytree(STORED / "classification", tmp_path / "model")
    assert haltwise.evaluate(folder, data) == approximately(haltwise.evaluate(model, data))
    ours, theirs = ({row["name"]: row for row in haltwise.bench(each, data)["rows"]} for each in (folder, model))
    for name in ("adaptive", "full", "fixed", "shuffled"):
        for key in ("metrics", "mean_steps", "flops"):
            assert ours[name][key] == approximately(theirs[name][key])
    ours, theirs = (haltwise.calibrate(each, data, mean_steps=1.5) for each in (folder, model))
    assert haltwise.load(folder).threshold == ours["threshold"] == pytest.approx(theirs["threshold"], abs=1e-3)
    assert haltwise.trace(folder, data).steps.tolist() == haltwise.trace(model, data).steps.tolist()


def test_halted_segments_do_not_reach_the_graph(monkeypatch):
    rows, run = [], Sessions.run

    def counted(self, stage, variant, feed):
        rows.extend([len(feed["rows"])] if stage == "step" else [])
        return run(self, stage, variant, feed)

    monkeypatch.setattr(Sessions, "run", counted)
    report = haltwise.evaluate(STORED / "export", STORED / "inputs/texts.csv", split="train", batch_size=99)
    assert rows[0] > rows[2]
    assert sum(rows) / rows[0] == pytest.approx(report["mean_steps"])


@pytest.mark.slow
def test_graphs_that_differ_are_refused_and_nothing_is_written(tmp_path, monkeypatch):
    """Here the wrong graph is right for every input in which nothing halts beside something that runs."""

    def stored(name):
        return onnx.load(STORED / f"export/{name}.onnx")

    def forgetful(name, variants, fixed, trace=graphs.stage_graphs):
        return trace(name, variants, fixed) if name in ("step", "gate") else [stored(name)]

    right = StepStage.forward
    wrong = functools.wraps(right)(lambda self, a, b, c, *d: right(self, a, b, 0 * c, *d))
    monkeypatch.setattr(StepStage, "forward", wrong)
    monkeypatch.setattr(building, "encoder_graph", lambda *_, **__: stored("encoder"))
    monkeypatch.setattr(graphs, "stage_graphs", forgetful)
    with pytest.raises(HaltwiseError, match=r"cannot be exported: its graphs (differ|halt)"):
        haltwise.export(STORED / "classification", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("name", "cause"),
    [("generation", "token by token"), ("fused", "fused"), ("joint", "--stream"), ("export", "already an export")],
)
def test_what_cannot_be_exported_is_told_why(name, cause, tmp_path):
    with pytest.raises(HaltwiseError, match=cause):
        haltwise.export(STORED / name, tmp_path / "out")


def test_an_export_replaces_no_model_unasked(tmp_path):
    model = shutil.copytree(STORED / "classification", tmp_path / "model")
    with pytest.raises(HaltwiseError, match="already holds a model"):
        haltwise.export(STORED / "classification", model)
    with pytest.raises(HaltwiseError, match="would be overwritten"):
        haltwise.export(model, model, overwrite=True)


def test_an_export_refuses_what_needs_its_model(tmp_path):
    folder, data = shutil.copytree(STORED / "export", tmp_path / "export"), STORED / "inputs/texts.csv"
    with pytest.raises(HaltwiseError, match="own precision"):
        haltwise.load(folder, precision="bf16-mixed")
    with pytest.raises(HaltwiseError, match="only the stop rule"):
        haltwise.calibrate(folder, data, mean_steps=2, stop_rule="confidence")
    with pytest.raises(HaltwiseError, match="cannot be trained"):
        toys.train(data, tmp_path / "more", init=folder)
    (folder / "step.onnx").write_bytes((folder / "step.onnx").read_bytes()[:-9])
    with pytest.raises(HaltwiseError, match=r"step\.onnx is missing, damaged"):
        haltwise.load(folder)


@pytest.mark.slow
def test_running_an_export_needs_only_the_runtime():
    code = f"import sys, haltwise; haltwise.load({str(STORED / 'export')!r}).predict(['spy']); print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True, check=True).stdout
    assert {"onnxruntime", "onnx", "onnxscript", "mlflow", "lightning"} & set(modules.split()) == {"onnxruntime"}


@pytest.mark.parametrize(("name", "registered"), [("classification", "toy"), ("export", None)])
def test_a_logged_model_predicts_through_mlflow(name, registered, home, monkeypatch):
    import mlflow
    import pandas as pd

    monkeypatch.setattr("mlflow.tracking.fluent._active_experiment_id", "77")  # As after the user's set_experiment.
    earlier, texts = mlflow.get_tracking_uri(), INPUTS["classification"]
    report, model = haltwise.log_model(STORED / name, name=registered), haltwise.load(STORED / name)
    assert (mlflow.get_tracking_uri(), report["tracking_uri"]) == (earlier, f"sqlite:///{home}/mlflow.db")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", report["tracking_uri"])
    logged = mlflow.pyfunc.load_model(report["model_uri"])
    assert logged.predict(texts) == logged.predict({"a": texts}) == [vars(each) for each in model.predict(texts)]
    assert logged.predict(pd.DataFrame({"id": 1, "Text": texts}), {"steps": 1}) == [
        vars(each) for each in model.predict(texts, steps=1)
    ]
