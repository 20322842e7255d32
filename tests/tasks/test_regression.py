"""Numbers as targets."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import mean_absolute_error, r2_score

import haltwise
import haltwise_runtime
import toys
from haltwise_runtime.cells import read_number


def table(path, cells, header=("text", "price"), **dialect):
    return toys.write_csv(path, [header, *((f"text {n}", *cells(n)) for n in range(20))], **dialect)


@settings(max_examples=100)
@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_number_reads_back_or_its_comma_is_refused(number):
    assert read_number(repr(number), "") == number
    try:
        assert read_number(repr(number).replace(".", ","), "") == number
    except haltwise.HaltwiseError:
        assert len(repr(number).partition(".")[2]) == 3


def test_targets_are_standardised_by_the_training_split(tmp_path):
    data = table(tmp_path / "a.csv", lambda n: (f"{n},5", -1000 * n), ("text", "Width", "Height"), delimiter=";")
    stream = toys.prepare(data, {"data.target_column": ["Height", "Width"]}, "regress")
    assert stream.loaded.states["task"]["names"] == ["Height", "Width"]
    assert all(width == height / -1000 + 0.5 for height, width in stream.train.targets)
    encoded = np.stack([stream.loaded.task.encode(each, None) for each in stream.train.targets])
    assert np.r_[encoded.mean(axis=0), encoded.std(axis=0)] == pytest.approx([0, 0, 1, 1], abs=1e-6)


@pytest.mark.parametrize(
    ("cell", "cause"),
    [
        ("1,200", "thousands or decimals"),
        ("$3", "not a plain number"),
        ("nan", "not a plain number"),
        ("[1, 2]", "2 number"),
    ],
)
def test_a_bad_target_is_named_with_its_row(tmp_path, cell, cause):
    with pytest.raises(haltwise.HaltwiseError, match=rf"a\.csv:9: .*{cause}"):
        toys.prepare(table(tmp_path / "a.csv", lambda n: [cell if n == 7 else n]), preset="regress")


def test_a_total_is_pointed_out(tmp_path):
    with pytest.warns(haltwise.Notice, match="a total"):
        toys.prepare(table(tmp_path / "a.csv", lambda n: [n if n < 19 else sum(range(19))]), preset="regress")


@pytest.mark.slow
def test_two_targets_of_unlike_scale_are_learned_scored_and_exported(tmp_path):
    generator = np.random.default_rng(0)
    levels = generator.uniform(-1, 1, (300, 2))
    x, y = levels[:, None] + generator.normal(0, 0.1, (300, 8, 2)), levels * (1e-3, 1e4) + (0, 1e6)
    splits = {"train": (x[:200], y[:200]), "validation": (x[200:250], y[200:250]), "test": (x[250:], y[250:])}
    model = haltwise.train("regress", splits, tmp_path / "model", overrides=toys.QUICK, device="cpu")
    values, metrics = [each.value for each in model.predict(x[250:])], haltwise.evaluate(model, splits)["metrics"]
    assert [metrics["r2"], metrics["mae"]] == pytest.approx(
        [r2_score(y[250:], values), mean_absolute_error(y[250:], values)], rel=1e-4
    )
    assert min(metrics["r2/0"], metrics["r2/1"]) > 0.9
    haltwise.export(model, tmp_path / "export")
    exported = [each.value for each in haltwise_runtime.load(tmp_path / "export").predict(x[250:])]
    assert (abs(np.subtract(exported, values)) / y.std(axis=0)).max() < 1e-3
