"""Seeds: which traces make a group, and how often groups are called different."""

import json

import numpy as np
import pandas as pd
import pytest
from mlflow import MlflowClient
from scipy import stats

import haltwise
import toys
from haltwise.cli import main
from haltwise.report import findings
from haltwise.report.groups import grouped
from haltwise.report.statistics import Measure
from traces import planted, profile

ALL = np.arange(200), np.arange(200)


def runs(generator, levels, seeds, *, of_seeds, of_pairs=0.3):
    """Each seed and each example has a level of its own, and so has each pair of them."""
    depths = levels + generator.normal(0, of_seeds, (seeds, 1)) + generator.normal(0, of_pairs, (seeds, len(levels)))
    return Measure.over_seeds([Measure.ratio(each, np.ones(len(each))) for each in depths])


@pytest.mark.parametrize(
    ("seeds", "of_seeds", "is_paired"), [(3, 0.2, True), (3, 0, True), (5, 0.2, True), (3, 0.05, False)]
)
def test_groups_with_no_true_difference_differ_about_one_time_in_twenty(seeds, of_seeds, is_paired):
    generator, claims = np.random.default_rng(0), 0
    for _ in range(1000):
        levels = generator.normal(3, 1, (2, 200))[[0, 1 - is_paired]]
        one, other = (runs(generator, each, seeds, of_seeds=of_seeds) for each in levels)
        claims += one.against(other, ALL if is_paired else (ALL[0][:0],) * 2, 0.95).is_beyond(0)
    assert 20 <= claims <= 70


def test_seeds_alone_give_welchs_interval_and_examples_alone_the_paired_one():
    first, second, generator = np.array([2.0, 2.4, 2.9]), np.array([1.0, 1.1, 1.3, 1.9]), np.random.default_rng(0)
    ours, theirs = (
        Measure.over_seeds([Measure.ratio(np.full(200, n), np.ones(200)) for n in e]) for e in (first, second)
    )
    found = ours.against(theirs, ALL, 0.95)
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    )
    first, second = generator.normal(0, 1, 200) + generator.normal(0, 0.2, (2, 200))
    found = Measure.ratio(first, np.ones(200)).against(Measure.ratio(second, np.ones(200)), ALL, 0.95)
    assert (found.low, found.high) == pytest.approx(stats.ttest_rel(first, second).confidence_interval())


def test_examples_are_paired_by_content_in_any_order():
    frame = planted(100).assign(fingerprint=lambda rows: "x" + rows.example.astype(str), max_steps=9)
    deeper = frame.assign(steps=frame.steps + (frame.segment == 0), example=99 - frame.example)
    (paired,) = findings.contrasts([profile("a", frame), profile("b", deeper)])
    (apart,) = findings.contrasts(
        [profile("a", frame), profile("b", deeper.assign(fingerprint=deeper.fingerprint + "y"))]
    )
    assert (paired.paired, paired.is_clear, apart.paired, apart.is_clear) == (100, True, 0, False)
    assert findings.across([], [paired])[0].endswith("effect, but seeds were not compared.")


def test_only_seeds_of_one_setup_make_a_group():
    def run(name, seed, **columns):
        return profile(name, planted(20, seed=len(name)).assign(**{"seed": seed, "setup": "s", **columns}))

    found = [run("a-s1", 1), run("a-s2", 2, threshold=0.8), run("again", 2), run("b", 3, setup="t"), run("none", "")]
    assert [(each.name, each.seeds) for each, _ in grouped(found)] == [
        ("a", ("1", "2")), ("again", ("2",)), ("b", ("3",)), ("none", ("",)),
    ]  # fmt: skip


def test_a_group_does_not_hide_what_its_seeds_did():
    def run(seed, steps, lead, threshold):
        frame = planted(40, 4, seed=0).assign(seed=seed, setup="s", threshold=threshold)
        is_on = frame.segment == 1
        return profile(f"a-s{seed}", frame.assign(steps=steps + lead * is_on, region=np.where(is_on, "name", "")))

    ((group, _),) = grouped([run(1, 8, 0, 1.0), run(2, 1, 6, 0.9)])
    told = " ".join(findings.warnings([group, profile("b")]))
    assert all(each in told for each in ("0.9 and 1 for a", "In a-s1, nothing halts", "The seeds of a take 8.00, 2."))
    assert "(-8.00 to +8.00), though it is deeper there in 1 of 2 seeds" in " ".join(findings.within(group))


def test_a_headline_names_the_settings_that_differ():
    deep, plain = planted(shift=1).assign(max_steps=9, gates="input"), planted().assign(gates="both")
    groups = [profile("deep", deep), profile("plain", plain)]
    assert (
        "but they differ in cap on steps and choice of gates," in findings.across(groups, findings.contrasts(groups))[0]
    )


@pytest.mark.slow
def test_from_seeds_to_a_matched_comparison(tmp_path, home, capsys):
    data, out = toys.write_csv(tmp_path / "texts.csv", [("text", "label"), *toys.texts(40)]), tmp_path / "seeded"
    settings = [f"{key}={value}" for key, value in (toys.QUICK | {"trainer.max_epochs": 4}).items()]
    assert (
        main(["train", "classify", "--data", str(data), "--out", str(out), "--json", "--seeds", "1", "2", *settings])
        == 0
    )
    assert [each["out"] for each in json.loads(capsys.readouterr().out)["runs"]] == [f"{out}/seed-1", f"{out}/seed-2"]
    with pytest.raises(haltwise.HaltwiseError, match="seed-2 already holds a model"):
        haltwise.train("classify", data, out, seeds=[3, 2])
    assert not (out / "seed-3").exists()

    report = haltwise.compare("seeded", tmp_path / "stored.html")
    (group,), client = report["groups"], MlflowClient(f"sqlite:///{home}/mlflow.db")
    steps = [haltwise.evaluate(each, data, split="validation")["mean_steps"] for each in sorted(out.iterdir())]
    assert (group["name"], group["seeds"], group["mean_steps"]) == ("seeded", [1, 2], pytest.approx(np.mean(steps)))
    seeds = [client.get_run(client.get_run(report["run_id"]).data.tags[f"source.{n}"]).data for n in (1, 2)]
    assert {client.get_run(each.tags["mlflow.parentRunId"]).info.run_name for each in seeds} == {"seeded"}
    assert seeds[0].params["digests.data"] == seeds[1].params["digests.data"] != seeds[0].params["digests.plugins.task"]

    options = {"data": {"seeded": data}, "budget": 0.6, "track": False, "figures": tmp_path / "figures"}
    report = haltwise.compare(out, tmp_path / "matched.html", **options)
    assert [each["share_of_cap"] for each in report["sources"]] == pytest.approx([0.6, 0.6], abs=0.06)
    assert report["findings"] == ["Every model was set to take 0.6 of its cap."]
    assert 'href="./seeded/seed-2"' in (tmp_path / "matched.html").read_text()
    curves = pd.read_csv(tmp_path / "figures/1-seeded-quality.csv")
    assert ((curves.low <= curves.value) & (curves.value <= curves.high)).all()
    assert curves[curves.curve == "fixed"].share_of_cap.tolist() == pytest.approx([1 / 3, 2 / 3, 1], abs=1e-4)
    stems = {each.stem for each in (tmp_path / "figures").iterdir()}
    assert len([*(tmp_path / "figures").iterdir()]) == 4 * len(stems)


def test_equal_shares_of_unequal_caps_are_no_difference_and_a_missed_budget_is_told():
    rows = planted().assign(matched="budget 0.2")
    both = [profile("low", rows), profile("high", rows.assign(steps=3 * rows.steps, max_steps=24))]
    budget, verdict = findings.across(both, findings.contrasts(both))
    assert budget.endswith(f"but low took {both[0].mean_steps / 8:.0%}, high took {both[0].mean_steps / 8:.0%}.")
    assert verdict.startswith("No difference in depth is clear")
