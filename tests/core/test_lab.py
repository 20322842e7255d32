import json
import random

import mlflow
import pandas as pd
import pytest

import haltwise
from haltwise.cli import main
from haltwise.config.layers import presets, read_layers
from haltwise.lab import cells
from haltwise.lab.plan import plan
from haltwise.lab.running import summarise, table
from haltwise.registry.registry import Registry

SMALL = {"problem": "recall", "problem.names": 8, "core.dim": 32, "core.max_steps": 1, "core.rotary": False}
SMALL |= {"probe.train_length": 6, "probe.test_lengths": [6, 8], "probe.seeds": 0, "probe.train_examples": 4000}
SMALL |= {
    "data.batch_size": 16,
    "optimizer.matrix_lr": 0.01,
    "probe.test_examples": 40,
    "probe.validation_examples": 20,
}
TINY = SMALL | {"probe.train_examples": 40}


def planned(overrides):
    return plan(read_layers("probe", SMALL | overrides), Registry())


@pytest.mark.parametrize("name", [each for each in presets() if each.startswith("probe-")])
def test_every_ready_probe_is_valid(name):
    found = plan(read_layers(name), Registry())
    assert len({cell.folder_name for cell in found}) == len(found) >= 6
    assert all(cell.problem.case(cell.probe.lengths[-1], random.Random(0)).input for cell in found)


def test_a_grid_is_the_product_of_its_axes_and_seeds():
    models = {"Wide/": {"core.dim": 64}, "wide?": {"core": {"dim": 96}, "problem": "parity"}, "gone": None}
    found = planned({"probe.grid.core.fillers": [0, 4], "probe.grid.model": models, "probe.seeds": [3, 5]})
    configs = [(cell.problem_name, cell.layers.resolve()) for cell in found]
    assert [(each.seed, each.core.fillers, each.core.dim, problem) for problem, each in configs] == [
        (seed, fillers, *model) for seed in (3, 5) for fillers in (0, 4) for model in ((64, "recall"), (96, "parity"))
    ]
    assert len({cell.folder_name.lower() for cell in found if "/" not in cell.folder_name}) == 8


def test_an_override_replaces_or_removes_a_dotted_axis():
    def points(*overrides):
        return [cell.point for cell in plan(read_layers("probe-padding", ["probe.seeds=0", *overrides]), Registry())]

    assert points("probe.grid.kind=null", "problem=s5", "probe.grid.core.fillers=[3]") == [{"core.fillers": 3}]
    assert points("probe.grid.core.fillers=null") == [{"kind": "parity"}, {"kind": "connectivity"}]


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"problem": "pointer"}, "unknown problem 'pointer'. Did you mean 'pointers'"),
        ({"probe.seed": 1}, "unknown config key 'probe.seed'. Did you mean 'seeds'"),
        ({"probe.grid": {"core.bits": [4, 40]}}, "bits=40.*core.bits is 40"),
        ({"probe.grid": {"core.bits": 4}}, "probe.grid.core.bits is 4; it must list values"),
        ({"probe.grid": {"model": {"deep": 4}}}, "probe.grid.model.deep must hold settings"),
        ({"probe.grid": {"seed": [1, 2]}}, "List the seeds in probe.seeds"),
        ({"probe.grid": {"core.fillers": list(range(1001))}}, "1,001 cells"),
        ({"probe.test_lengths": 1}, "the shortest recall case has length 2"),
        ({"probe.test_lengths": 100}, "needs 50 names"),
    ],
)
def test_mistakes_are_named_before_any_training(overrides, message, tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match=message):
        haltwise.probe("probe", tmp_path, overrides=SMALL | overrides)
    assert not list(tmp_path.iterdir())


def test_a_probe_is_no_config_for_train(tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match="Run it with `haltwise probe`"):
        haltwise.train("probe-lengths", [("a", "b")], tmp_path)


def test_training_is_short_and_never_meets_a_test_input():
    (cell,) = planned({"problem.names": 4, "probe.test_lengths": [2, 4, 8]})
    data, tests = cells.draw_cases(cell)
    seen = {text for split in data.values() for text, _ in split}
    assert max(len(each.split()) for each in seen) == 6
    assert not seen & {case.input for each in tests.values() for case in each}
    assert len(data["train"]) < 4000


def test_results_by_hand():
    found = planned({"probe.seeds": [0, 1], "probe.grid.model": {"=SUM(1)": {}}})
    tested = {"length": [6, 8, 8, 8], "difficulty": [9, 1, 2, 3], "written": [0] * 4}
    records = [
        {"weights": 1, "block_weights": 1, "seconds": 1, "tested": tested | {"solved": solved, "steps": steps}}
        for solved, steps in (([1, 1, 1, 0], [1, 2, 4, 3]), ([1, 1, 0, 0], [9, 3, 3, 3]))
    ]
    (point,) = summarise(found, records)["points"]
    assert point["spearman"] == [pytest.approx(0.5), None]
    longest = {
        "length": 8,
        "examples": 6,
        "accuracy": 0.5,
        "accuracy_by_seed": [2 / 3, 1 / 3],
        "steps": 3,
        "written": 0,
    }
    assert point["by_length"][1] == longest
    assert [each["accuracy"] for each in point["by_difficulty"]] == [1, 0.5, 0, 1]
    assert table(found, records).decode().splitlines()[1].startswith("'=SUM(1),recall,0,")


@pytest.mark.slow
def test_a_probe_learns_is_tracked_and_resumes_where_it_stopped(tmp_path, monkeypatch, capsys, home):
    settings, out = SMALL | {"probe.grid.size": {"much": {}, "little": {"probe.train_examples": 40}}}, tmp_path / "lab"
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        real = cells._test

        def stopping(model, cell, tests):
            if cell.name == "little":
                raise KeyboardInterrupt
            return real(model, cell, tests)

        patch.setattr(cells, "_test", stopping)
        haltwise.probe("probe", out, overrides=settings)
    written = {file: file.stat().st_mtime_ns for file in out.glob("*/model.safetensors")}
    much, little = haltwise.probe("probe", out, overrides=settings)["points"]
    assert len(written) == 2
    assert written == {file: file.stat().st_mtime_ns for file in written}
    assert much["by_length"][0]["accuracy"] > 0.8 > 0.4 > little["by_length"][0]["accuracy"]
    assert pd.read_csv(out / "results.csv")["examples"].sum() == 2 * 2 * 40

    client = mlflow.MlflowClient(f"sqlite:///{home}/mlflow.db")
    experiment = client.get_experiment_by_name("haltwise-probes").experiment_id
    (run,) = client.search_runs([experiment], "attributes.run_name = 'much_seed0'")
    logged = client.get_metric_history(run.info.run_id, "by_length/accuracy")
    assert {each.step: each.value for each in logged} == {
        each["length"]: each["accuracy"] for each in much["by_length"]
    }

    with pytest.raises(haltwise.HaltwiseError, match=r"was run with another core\.dim"):
        haltwise.probe("probe", out, overrides=settings | {"core.dim": 48})
    flags = [f"{key}={json.dumps(value)}" for key, value in settings.items()]
    assert main(["probe", "probe", "--out", str(out), *flags]) == 0
    assert f"{much['by_length'][1]['accuracy']:.3f}" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("form", ["label", "steps"])
def test_the_labs_options_serve_the_other_forms(form, tmp_path):
    options = {"core.fillers": 2, "core.bits": 6, "core.attention": "average_hard", "core.cap": "log"}
    (point,) = haltwise.probe("probe", tmp_path, overrides=TINY | options | {"problem.form": form})["points"]
    assert [(each["length"], each["written"] > 0) for each in point["by_length"]] == [
        (6, form == "steps"),
        (8, form == "steps"),
    ]


def test_too_few_cases_for_the_labels_is_named(tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match=r"Raise probe\.train_examples"):
        haltwise.probe("probe", tmp_path, overrides=TINY | {"problem.names": 200})


def test_a_users_files_are_not_overwritten(tmp_path):
    (tmp_path / "results.csv").write_text("mine")
    with pytest.raises(haltwise.HaltwiseError, match="would be overwritten"):
        haltwise.probe("probe", tmp_path, overrides=TINY)


def test_the_check_finds_a_problem_that_does_not_repeat():
    class Careless(haltwise.Problem):
        def case(self, length, generator):
            return haltwise.Case(str(random.random()), "a", length)

    with pytest.raises(haltwise.HaltwiseError, match="Draw from that generator alone"):
        haltwise.check_plugin(Careless)
