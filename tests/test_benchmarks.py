"""The benchmarks take hours, so only their harness and their pages are tested."""

import importlib
import sys

import pytest

import haltwise
import toys

BENCHMARKS = toys.ROOT / "tests/benchmarks"


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    yield importlib.import_module
    for each in BENCHMARKS.glob("*.py"):
        sys.modules.pop(each.stem, None)


def test_the_pages_quote_the_stored_results(imported):
    pages = imported("pages")
    for page, text in pages.pages(pages.stored()).items():
        assert (toys.ROOT / page).read_text() == text, "run `python tests/benchmarks/pages.py`"


def test_every_benchmark_is_there_to_run(imported):
    for name, module in imported("run").BENCHMARKS.items():
        assert callable(getattr(imported(module), name))


def test_a_ratio_is_of_totals_and_its_interval_is_paired(imported):
    ratio = imported("harness").ratio
    assert ratio([2, 20, 200], [1, 10, 100]) == {"value": 2, "low": 2, "high": 2}
    assert ratio([1, 9], [1, 3]) == {"value": 2.5, "low": 1, "high": 3}


def test_a_race_gives_the_figures_of_eval(imported, trained, hasty):
    text = trained("text")
    model = haltwise.load(text.folder)
    model._loaded.calibration.report["rows"] = [{"name": "static", "policy": {"steps": 1}}]
    found = imported("racing").race(model, text.data, batches=1)
    for name, steps in (("halting", None), ("full", model.max_steps), ("static", 1)):
        scores = haltwise.evaluate(text.model, text.data, split="test", steps=steps)
        assert found["rows"][name]["steps"] == pytest.approx(scores["mean_steps"])
        assert found["rows"][name]["metrics"] == pytest.approx(scores["metrics"])
    assert 0 < found["speeds"][32]["flops_share"] < 1
