import json
import math
import shutil
from types import SimpleNamespace

import pytest
import torch
from PIL import Image
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

import haltwise
import toys
from components import built_in
from haltwise.benchmark.bench import verdict
from haltwise.evaluation.scoring import paired_interval, score
from haltwise.evaluation.selection import pick_by_trend, pick_steps, pick_threshold
from haltwise.evaluation.timing import LiveTensors, Times
from haltwise.inference.datasets import split_store
from haltwise_runtime.policy import Outcome, shuffle_depths

Classification = built_in("tasks", "classification")
TASK = Classification(Classification.Options())


def outcome(label="a", depths=(1,), sizes=(1,), loss=None):
    return Outcome({"label": label}, list(depths), list(sizes), loss)


def scores(accuracy, **others):
    return {"metrics": {"accuracy": accuracy}, **others}


def test_depth_by_token_and_by_segment():
    scored = score(TASK, [outcome(depths=(1, 0, 4), sizes=(3, 0, 1), loss=0.5)], ["a"])
    assert scored == {
        "metrics": {"accuracy": 1.0, "loss": 0.5},
        "mean_steps": 1.75,
        "mean_segment_steps": 2.5,
        "depth_shares": [0.75, 0, 0, 0.25],
    }


def test_a_trend_pools_a_failure_with_the_passes_below_it():
    curve = [(1, 0.9, 4), (0.9, 0.88, 3), (0.8, 0.91, 2), (0.7, 0.85, 1.5), (0.6, 0.9, 1.1)]  # .005 twice, .025 twice.
    curve = [scores(accuracy, threshold=threshold, mean_steps=steps) for threshold, accuracy, steps in curve]
    assert [pick_by_trend(TASK, curve, each)["threshold"] for each in (0.004, 0.006, 0.024, 0.026)] == [
        1,
        0.8,
        0.8,
        0.6,
    ]


def test_a_trend_never_excuses_the_failure_itself():
    curve = [(1, 0.9, 4), (0.9, 0.87, 1.55), (0.8, 0.92, 1.5)]
    curve = [scores(accuracy, threshold=threshold, mean_steps=steps) for threshold, accuracy, steps in curve]
    assert pick_by_trend(TASK, curve, 0.01)["threshold"] == 0.8


def test_a_risen_loss_shows_a_good_score_up_as_luck():
    curve = [(1, 0.5, 4), (0.9, 0.51, 3), (0.8, 0.54, 2)]
    curve = [{"metrics": {"accuracy": 0.9, "loss": loss}, "threshold": at, "mean_steps": n} for at, loss, n in curve]
    assert [pick_by_trend(TASK, curve, each)["threshold"] for each in (0.01, 0.03)] == [0.9, 0.8]


def test_the_threshold_stops_at_the_first_failure_and_spends_a_negligible_extra():
    curve = [(1, 0.9, 4), (0.9, 0.9, 2.05), (0.8, 0.895, 2), (0.7, 0.88, 1.5), (0.6, 0.9, 1.1)]
    curve = [scores(accuracy, threshold=threshold, mean_steps=steps) for threshold, accuracy, steps in curve]
    assert pick_threshold(TASK, curve, scores(0.9), 0.005, lambda _: 0)["threshold"] == 0.9
    assert pick_threshold(TASK, curve, scores(0.9), 0.02, lambda _: 0)["threshold"] == 0.6
    assert pick_threshold(TASK, curve, scores(0.9), 0.02, [0, 0, 0, 0.024, 0.03].__getitem__)["threshold"] == 0.7


def test_the_fixed_depth_is_the_shallowest_within_the_tolerance_in_either_direction():
    curve = [scores(accuracy, steps=steps) for steps, accuracy in enumerate([0.8, 0.895, 0.91, 0.9], start=1)]
    assert pick_steps(TASK, curve, 0.005) == 2
    assert pick_steps(SimpleNamespace(metric="accuracy", higher_is_better=False), curve, 0.005) == 1


def test_shuffling_deals_out_the_same_depths():
    depths = [[n % 4 + 1] * (n % 3 + 1) + [0, 2] for n in range(50)]
    dealt = shuffle_depths(depths)
    assert dealt != depths
    assert sorted(each for hand in dealt for each in hand) == sorted(each for hand in depths for each in hand)
    assert [[bool(each) for each in hand] for hand in dealt] == [[bool(each) for each in hand] for hand in depths]


def test_the_paired_interval_matches_the_normal_approximation():
    reference = [outcome("a")] * 1500 + [outcome("b")] * 500
    interval = paired_interval(TASK, [outcome("b")] * 100 + reference[100:], reference, ["a"] * 2000)
    half = 1.96 * math.sqrt(0.05 * 0.95 / 2000)
    assert interval == pytest.approx({"value": -0.05, "low": -0.05 - half, "high": -0.05 + half}, abs=0.002)


@pytest.mark.parametrize(
    ("adaptive", "fixed", "advice"),
    [
        ((0.9, 1.0), (0.9, 1.5), "ship the adaptive model: it runs at 1.50x the speed of the best fixed depth"),
        ((0.9, 1.0), (0.9, 1.02), "ship the fixed depth (--steps 2)"),
        ((0.8, 1.0), (0.9, 1.5), "ship the fixed depth (--steps 2)"),
        ((0.9, 2.0), (0.8, 1.5), "ship the adaptive model: it runs at 1.50x the speed of full depth"),
        ((0.8, 1.0), (0.8, 1.5), "ship full depth (--steps 4)"),
    ],
)
def test_verdicts(adaptive, fixed, advice):
    rows = {"adaptive": (*adaptive, 1.3), "fixed": (*fixed, 2), "full": (0.9, 3.0, 4)}
    rows = [
        scores(accuracy, name=name, seconds=seconds, mean_steps=steps, flops=steps, batch_size=8)
        for name, (accuracy, seconds, steps) in rows.items()
    ]
    assert verdict(TASK, rows).startswith(f"At batch 8, {advice}")


@pytest.mark.parametrize("modality", ["text", "image", "audio"])
def test_rows_agree_with_eval_and_with_torchs_own_flop_counter(trained, modality, tmp_path, hasty):
    model, data = haltwise.load(shutil.copytree(trained(modality).folder, tmp_path / "model")), trained(modality).data
    threshold = haltwise.calibrate(model, data, mean_steps=2)["threshold"]
    report = haltwise.bench(model, data, batch_size=[1, 4])
    assert [(row["name"], row["batch_size"]) for row in report["rows"]] == [
        (name, size) for size in (1, 4) for name in ("adaptive", "full", "fixed", "shuffled", "confidence")
    ]
    rows = {row["name"]: row for row in report["rows"]}
    assert rows["shuffled"]["mean_segment_steps"] == rows["adaptive"]["mean_segment_steps"]
    samples = [model._loaded.modality.read(example.source) for example in split_store(model, data, None).examples]
    network = model._loaded.network
    for name, steps in (("adaptive", None), ("full", 3), ("fixed", report["fixed_steps"])):
        evaluated = haltwise.evaluate(model, data, steps=steps)
        assert rows[name]["metrics"]["accuracy"] == evaluated["metrics"]["accuracy"]
        assert rows[name]["mean_steps"] == evaluated["mean_steps"]
        with torch.no_grad(), sdpa_kernel(SDPBackend.MATH), FlopCounterMode(display=False) as counter:
            for sample in samples:
                tokens = network.encoder(haltwise.Batch.of([sample]))
                rule = None if steps else network.rule
                network.head(network.core(tokens, rule, threshold=threshold, max_steps=steps))
        # The steps' embeddings are made once a batch, so they are no input's cost.
        per_batch = 2 * network.core.step_embedding.project.weight.numel() * (steps or 3)
        assert rows[name]["flops"] == pytest.approx(counter.get_total_flops() - len(samples) * per_batch, rel=0.02)


def test_the_verdict_names_a_baseline_that_beats_the_choice():
    rows = {
        "adaptive": (0.9, 1.0),
        "fixed": (0.9, 1.5),
        "full": (0.9, 3),
        "confidence": (0.9, 0.8),
        "unshared": (0.8, 0.1),
    }
    rows = [
        scores(accuracy, name=name, seconds=time, mean_steps=2, flops=time, batch_size=8)
        for name, (accuracy, time) in rows.items()
    ]
    assert "Better still, the confidence rule (calibrate --stop-rule confidence) runs at 1.25x" in verdict(TASK, rows)
    rows[3]["flops"] = rows[2]["flops"]  # At a threshold of 1 it saves nothing, however the clock ran.
    assert "confidence" not in verdict(TASK, rows)


def test_times_and_memory_by_hand():
    times = Times([[0.001, 0.002, 0.009], [0.004, 0.004, 0.004]])
    assert (times.seconds, times.latency_ms(50), times.latency_ms(100)) == pytest.approx((0.006, 4, 9))
    with torch.inference_mode(), LiveTensors() as live:
        first = torch.zeros(1000)
        first = first.view(10, 100) + 1
        first.add_(torch.ones(100))
    assert live.peak == 8000


def test_trained_baselines_and_the_plot(trained, tmp_path, hasty):
    model, data = haltwise.load(shutil.copytree(trained("text").folder, tmp_path / "model")), trained("text").data
    haltwise.calibrate(model, data, mean_steps=3)
    report = haltwise.bench(model, data, plot=tmp_path / "plot.png", trained=tmp_path)
    rows = {row["name"]: row for row in report["rows"]}
    assert rows["unshared"]["flops"] == rows["trained fixed"]["flops"] == rows["full"]["flops"]
    assert rows["unshared"]["peak_bytes"] > rows["trained fixed"]["peak_bytes"]
    for row in rows.values():
        assert row["interval"]["low"] <= row["metrics"]["accuracy"] <= row["interval"]["high"]
        assert row["p50_ms"] <= row["p95_ms"]
        assert row["throughput"] * row["seconds"] == pytest.approx(report["examples"])
    assert json.loads((tmp_path / "unshared-3/model.json").read_text())["config"]["core"]["schedule"] == "ABC"
    assert len(Image.open(tmp_path / "plot.png").getcolors(99_999)) > 50
    with pytest.raises(haltwise.HaltwiseError, match="the data that the model was trained on"):
        haltwise.bench(model, toys.texts(20, seed=5), trained=tmp_path / "other")


def test_too_few_repeats_are_refused_before_any_work():
    with pytest.raises(haltwise.HaltwiseError, match="repeats is 1"):
        haltwise.bench("absent", "absent.csv", repeats=1)
