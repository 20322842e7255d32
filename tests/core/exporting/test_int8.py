import json
from dataclasses import replace
from unittest import mock

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

import haltwise
import haltwise_runtime
import toys
from haltwise.cli import main
from haltwise.data.store import SampleStore
from haltwise.evaluation.promise import Promise
from haltwise.evaluation.sweep import Sweep
from haltwise.exporting.building import Traced
from haltwise.exporting.int8 import Quantiser
from haltwise.exporting.tolerance import within_tolerance
from haltwise_runtime.engine.driver import Driver
from haltwise_runtime.engine.sessions import Graph
from haltwise_runtime.running import infer

STORED = toys.ROOT / "tests/released/format-2"
pytestmark = pytest.mark.usefixtures("one_table_of_operators")


def one_layer(weights, bias, activation):
    nodes = [helper.make_node(activation, ["x"], ["h"]), helper.make_node("Gemm", ["h", "w", "b"], ["y"], transB=1)]
    x, y = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, [None, None]) for name in "xy")
    constants = [numpy_helper.from_array(weights, "w"), numpy_helper.from_array(bias, "b")]
    graph = helper.make_graph(nodes, "layer", [x], [y], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10)


@settings(max_examples=15)
@given(st.integers(0, 99), st.sampled_from(["Identity", "Gelu", "Relu"]))
def test_each_row_is_near_float32_whatever_the_size_of_the_others(seed, activation):
    generator = np.random.default_rng(seed)
    weights, bias = generator.normal(size=(24, 40)).astype("f4"), generator.normal(size=24).astype("f4")
    rows = generator.normal(size=(6, 40)).astype("f4") * np.array([0, 1, 1, 3, 1e3, 1e6], "f4")[:, None]
    weights[0], rows[1] = 1, 5  # The greatest sums that there can be.
    quantiser = Quantiser(model := one_layer(weights, bias, activation))
    exact, small = (Graph(each.SerializeToString(), 1) for each in (model, quantiser.rewritten(quantiser.products)))
    found, wanted = small({"x": rows})["y"], exact({"x": rows})["y"]
    errors = np.linalg.norm(found - wanted, axis=1)
    assert (errors <= 0.03 * np.linalg.norm(wanted - bias, axis=1)).all()
    assert errors[2:].all()
    np.testing.assert_array_equal(found, np.concatenate([small({"x": each[None]})["y"] for each in rows]))


@pytest.mark.slow
def test_the_command_keeps_the_saved_promise(tmp_path, capsys):
    texts, out = toys.sentences(150, seed=5), tmp_path / "int8"
    (data := tmp_path / "lines.txt").write_text("\n".join(texts))
    assert main(["export", str(STORED / "accelerated-tagger"), "--out", str(out), "--int8", "--data", str(data)]) == 0
    saved = json.loads((out / "model.json").read_text())["stop_rule"]["calibration"]
    assert f"the agreement is {saved['agreement']:.3f}" in capsys.readouterr().out
    assert (saved["goal"], saved["agreement"] >= 0.95, saved["layers"] > saved["float_layers"]) == (
        {"agreement": 0.95},
        True,
        True,
    )
    model, source = haltwise_runtime.load(out), haltwise.load(STORED / "accelerated-tagger", device="cpu")
    ours, exact = (list(map(vars, each)) for each in (model.predict(texts), source.predict(texts, threshold=1)))
    assert source._loaded.task.agreement(ours, exact) == pytest.approx(saved["agreement"], abs=0.01)


@pytest.fixture(scope="module")
def lopsided():
    """A classifier with one channel that is huge on its way into one layer, which takes nothing from it."""
    loaded = haltwise.load(STORED / "classification", device="cpu")._loaded
    _, widen, _, narrow = loaded.network.core.block.feed_forward
    with torch.no_grad():
        widen.bias[0], narrow.weight[:, 0] = 1e5, 0
        narrow.weight *= 30
    examples = [haltwise.Example(text, None, "a toy") for text in toys.sentences(60) + [t for t, _ in toys.texts(20)]]
    sweep = Sweep(loaded, SampleStore(examples, loaded.modality, loaded.task, is_labelled=False))
    traced = Traced(loaded, loaded.read("a kitten of some salt"), is_fixed=False)
    return traced, traced.in_float32(), sweep


@pytest.mark.slow
def test_the_layer_that_int8_would_ruin_stays_in_float32(lopsided):
    traced, exact, sweep = lopsided
    sweep = Sweep(replace(sweep.loaded, calibration=replace(sweep.loaded.calibration, threshold=1.0)), sweep.store)
    built, report = within_tolerance(traced, exact, sweep, Promise("agreement", 0.05))
    (graph := onnx.ModelProto()).ParseFromString(built.files["step.onnx"])
    floats = [sorted(e.dims) for e in graph.graph.initializer if e.data_type == e.FLOAT and np.prod(e.dims) >= 256]
    assert (report["float_layers"], floats, report["agreement"] >= 0.95) == (1, [[16, 32]], True)


@pytest.mark.slow
@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX2", reason="other kernels may sum in other orders")
def test_no_bit_of_an_answer_depends_on_how_far_its_batch_is_padded(lopsided):
    """A difference in the last bit would round some activation the other way, and grow from there."""
    traced, _, sweep = lopsided
    loaded, samples = traced.in_int8().loaded, [sweep.store[index] for index in range(len(sweep.store))]
    depths = [np.random.default_rng(n).integers(1, 4, len(e.segments.places)).tolist() for n, e in enumerate(samples)]

    def states(size):
        found, finish = {}, Driver._finish

        def noted(self, batch, *given):
            parts = np.split(batch.tokens["states"], batch.inputs["lengths"].cumsum()[:-1])
            found.update({request.place: each.tobytes() for request, each in zip(batch.requests, parts, strict=True)})
            return finish(self, batch, *given)

        with mock.patch.object(Driver, "_finish", noted):
            infer(loaded, samples, loaded.halting.forcing(depths), size)
        return found

    assert states(1) == states(7) == states(200)


@pytest.mark.slow
def test_a_threshold_that_loses_too_much_is_raised(lopsided):
    traced, exact, sweep = lopsided
    sweep = Sweep(replace(sweep.loaded, calibration=replace(sweep.loaded.calibration, threshold=0.01)), sweep.store)
    assert sweep.agreement(sweep.at(0.01)) < 0.95
    built, report = within_tolerance(traced, exact, sweep, Promise("agreement", 0.05))
    assert (report["is_policy_kept"], report["agreement"] >= 0.95) == (False, True)
    assert built.loaded.policy.threshold == report["threshold"] > 0.01


@pytest.mark.slow
def test_a_promise_that_int8_cannot_keep_is_refused(lopsided, monkeypatch):
    monkeypatch.setattr("haltwise.exporting.tolerance._FLOAT_SHARES", ())
    with pytest.raises(
        haltwise.HaltwiseError,
        match=r"cannot keep to --agreement 0\.95, even at full depth.* reaches --agreement 0\.\d",
    ):
        within_tolerance(*lopsided, Promise("agreement", 0.05))


def test_a_tolerance_needs_int8_and_data(tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match=r"needs at least \d+ inputs.* Or leave out --data"):
        few = toys.write_csv(tmp_path / "few.csv", [("text", "label"), *toys.texts(2)])
        haltwise.export(STORED / "classification", tmp_path / "few", int8=True, data=few)
    with pytest.raises(haltwise.HaltwiseError, match="go with --int8 and --data"):
        haltwise.export(STORED / "classification", tmp_path, int8=True, max_drop=0.02)
