"""The report as a file, and in a real browser."""

import json

import numpy as np
import pytest
from matplotlib.colors import to_rgb
from mlflow import MlflowClient
from PIL import Image

import haltwise
import toys
from browsing import chromium, opened
from haltwise.cli import main
from haltwise.report.style import BLUE, ORANGE, depth_colour, ink_on
from traces import planted

MARKUP = "<img src=x onerror=alert(1)></script>$\\frac$&amp;"
# Machado, Oliveira and Fernandes (2009), at full severity: protanopia, deuteranopia and tritanopia.
SIGHTS = np.array(
    [
        [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
        [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
        [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
    ]
)
LUMINANCE = np.array([0.2126, 0.7152, 0.0722])


def test_the_report_in_chromium(trained, tmp_path):
    sources = {kind: trained(kind).folder for kind in ("text", "speech", "objects")}
    sources[MARKUP] = planted(by_class=1).replace({"class 4": MARKUP, "class 0": "長" * 300})
    haltwise.compare(sources, tmp_path / "report.html", track=False)
    assert main(["predict", str(trained("text").folder), MARKUP, "--explain", str(tmp_path / "why.html")]) == 0
    with chromium() as browser:
        for name, width in (("report", 1280), ("report", 360), ("why", 360)):
            page, noise = opened(browser, tmp_path / f"{name}.html", width)
            assert noise == []
            assert page.evaluate("document.documentElement.scrollWidth") <= width
            assert page.evaluate(
                "[...document.images].every(each => each.naturalWidth > 0 && each.width >= 200 && each.alt)"
            )
            assert (
                page.evaluate(
                    "Math.min(...[...document.querySelectorAll('body *')]"
                    ".map(each => parseFloat(getComputedStyle(each).fontSize)))"
                )
                >= 12
            )
            if name == "why":
                assert page.evaluate("document.querySelectorAll('sub').forEach(each => each.remove())") is None
                assert page.locator(".words").inner_text() == MARKUP
            else:
                assert (
                    page.locator("td > bdi:visible:not(#explorer-rows *)", has_text=MARKUP).count()
                    == page.locator(".card h3", has_text=MARKUP).count()
                    == 1
                )
                assert (page.locator(".words").count(), page.locator(".card > img").count()) == (6, 12)


def test_colours_stay_apart_and_in_order_for_colour_blind_readers():
    def seen(colour):
        return (SIGHTS @ np.array(to_rgb(colour)) ** 2.2).clip(0, 1)

    colours = [depth_colour(depth) for depth in range(1, 13)]
    assert (np.diff([seen(each) @ LUMINANCE for each in colours], axis=0) < 0).all()
    assert (np.linalg.norm(seen(BLUE) ** (1 / 2.2) - seen(ORANGE) ** (1 / 2.2), axis=1) > 0.5).all()
    for colour in colours:
        dark, light = sorted(np.array(to_rgb(each)) ** 2.2 @ LUMINANCE + 0.05 for each in (colour, ink_on(colour)))
        assert light / dark >= 4.5


def test_a_run_a_folder_and_a_trace_are_compared_and_the_report_is_logged(trained, home, tmp_path, capsys):
    trained("audio")
    planted(50).to_csv(tmp_path / "mine.csv")
    sources = ["audio", str(trained("text").folder), str(tmp_path / "mine.csv")]
    assert (
        main(["compare", *sources, "--out", str(tmp_path / "r.html"), "--figures", str(tmp_path / "figures"), "--json"])
        == 0
    )
    report = json.loads(capsys.readouterr().out)
    assert [each["name"] for each in report["sources"]] == ["audio", "text", "mine"]
    validated = haltwise.evaluate(trained("text").model, trained("text").data, split="validation")
    assert report["sources"][1]["mean_steps"] == pytest.approx(validated["mean_steps"])
    figures = {file.name for file in (tmp_path / "figures").glob("*.png") if Image.open(file).format == "PNG"}
    assert {
        "1-audio-quality.png",
        "1-audio-deepest-4.1.png",
        "2-text-deepest-4.1.png",
        "3-mine-position.png",
        "differences.png",
    } <= figures
    client = MlflowClient(f"sqlite:///{home}/mlflow.db")
    assert {each.path for each in client.list_artifacts(report["run_id"])} == {"r.html", "figures"}
    assert main(["compare", "no-such-run", "--out", str(tmp_path / "r.html")]) == 1
    assert "nor the id or name of an MLflow run" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("drawing", ["axes.plot(haltwise.read_array(source))", "1 / 0"])
def test_an_outside_plugin_gets_its_own_drawing_or_the_plain_strip(tmp_path, recwarn, drawing):
    source = toys.blocks("docs/plugins.md", "python")[0].replace(
        "    def read(", f"    def draw(self, source, axes):\n        {drawing}\n\n    def read("
    )
    (tmp_path / "series.py").write_text(source)
    data = np.random.default_rng(0).normal(size=(20, 20, 12)), np.arange(20) % 2
    toys.train(
        data, tmp_path / "model", {"trainer.max_epochs": 1, "trace.examples": 1}, plugins=[tmp_path / "series.py"]
    )
    haltwise.compare(tmp_path / "model", tmp_path / "r.html", track=False)  # Without the plugin.
    assert (tmp_path / "r.html").read_text().count("data:image/jpeg") == 2
    assert any("plain strip" in str(each.message) for each in recwarn) == (drawing == "1 / 0")
