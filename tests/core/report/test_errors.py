import json

import lxml.html
import numpy as np
import pytest
from sklearn.metrics import precision_recall_fscore_support

import haltwise
import toys
from haltwise.cli import main
from haltwise.report.errors import _matrix, _rates

HOSTILE = "<script>$\\frac{$"


def rows(table):
    return [[cell.text_content() for cell in row] for row in table.findall("tr")[1:]]


def test_rates_are_scikit_learns():
    true, given = np.random.default_rng(0).choice(list("abc"), (2, 50)).tolist()
    found = _rates(toys.prepare(toys.texts()).loaded.task.confusion_counts([{"label": each} for each in given], true))
    wanted = np.transpose(precision_recall_fscore_support(true, given)[:3])
    assert np.array([list(found[each].values()) for each in "abc"]) == pytest.approx(wanted)


def test_of_many_classes_the_matrix_has_the_worst_and_loses_no_answer():
    labels = [HOSTILE, *map(str, range(30))]
    figure = _matrix({(each, other): 1 for each in labels for other in (each, "29")}, labels)
    shares = figure.axes[0].images[0].get_array()
    assert (shares.shape, set(shares.sum(axis=1))) == ((20, 21), {1})
    figure.draw_without_rendering()


def test_a_classifiers_page_shows_its_mistakes_as_text(trained, tmp_path, capsys):
    wrong = [(f"spy agent {HOSTILE}", "NA"), ("sodium salt", "007")]
    data, out = (
        toys.write_csv(tmp_path / "new.csv", [("text", "label"), *toys.texts(4, 5), *wrong]),
        tmp_path / "a.html",
    )
    assert main(["eval", str(trained("text").folder), "--data", str(data), "--report", str(out), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["metrics"]["accuracy"] == pytest.approx(12 / 14)
    page = lxml.html.parse(out).getroot()
    by_class, mistaken = map(rows, page.findall(".//table"))
    assert (by_class[-1], sorted(mistaken)) == (["猫", "4", *["1.000"] * 3], [["007", "NA", "1"], ["NA", "007", "1"]])
    assert (len(page.find_class("card")), page.find(".//script")) == (2, None)
    with pytest.raises(haltwise.HaltwiseError, match=r"ends in \.html"):
        haltwise.evaluate(trained("text").model, data, report=data)


@pytest.mark.slow
def test_a_detectors_page_has_a_curve_for_each_class(trained, tmp_path):
    objects = trained("objects")
    found = haltwise.evaluate(objects.model, objects.data, report=tmp_path / "a.html")["metrics"]
    page = lxml.html.parse(tmp_path / "a.html").getroot()
    wanted = sorted((value, name[6:]) for name, value in found.items() if name.startswith("map50/"))
    assert [(each[0], each[2]) for each in rows(page.find(".//table"))] == [(n, f"{v:.3f}") for v, n in wanted]
    assert len(page.findall(".//figure")) == len(wanted)
    assert {len(each.findall("img")) for each in page.find_class("card")} == {2}
