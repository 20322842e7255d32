"""The manual's code runs, and its table of settings is the schema's."""

import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from PIL import Image

import haltwise
import toys
from approximate import approximately
from haltwise.cli import main
from haltwise.config.layers import read_layers
from haltwise.config.schema import Config
from haltwise.demo import files
from haltwise.lab.plan import plan
from haltwise.registry.registry import Registry
from processes import saved_updates


@pytest.fixture(autouse=True)
def reviews(tmp_path, monkeypatch, hasty):
    monkeypatch.chdir(tmp_path)
    toys.write_csv(tmp_path / "reviews.csv", [("text", "label"), *toys.texts(10)])


@pytest.fixture
def run(capsys):
    """Runs a command that must succeed, and gives what it printed."""

    def run(command):
        capsys.readouterr()
        assert main(command) == 0, capsys.readouterr().err
        return capsys.readouterr().out

    return run


def commands(page):
    """The arguments of each `haltwise` command in a page's shell blocks, up to any redirection."""
    lines = [line for block in toys.blocks(page, "sh") for line in block.splitlines() if line.startswith("haltwise ")]
    return [shlex.split(line.partition(">")[0], comments=True)[1:] for line in lines]


def cells(printed):
    """Of each line that `predict` printed."""
    return [line.split("\t") for line in printed.splitlines()]


def figure(name, printed):
    return float(re.search(rf"^{name} +(\S+)", printed, re.M)[1])


def with_overrides(real, more):
    return lambda *each, overrides, **named: real(*each, overrides=[*overrides, *more], **named)


@pytest.mark.slow
def test_the_first_tutorials_commands_run(run):
    toys.write_csv(Path("reviews.csv"), [("text", "label"), *toys.texts(20)])
    train, predict, evaluate, calibrate, bench, compare = commands("docs/start.md")
    run(train)
    results = haltwise.load("runs/reviews").predict(["Arrived broken", "Works a treat"])
    assert [each[:2] for each in cells(run(predict))] == [[each.input, f"label={each.label}"] for each in results]
    assert (figure("examples", scores := run(evaluate)), figure("accuracy", scores) > 0.8) == (6, True)
    run(calibrate)
    saved = json.loads(Path("runs/reviews/model.json").read_text())["stop_rule"]["calibration"]
    assert (saved["goal"]["max_drop"], saved["drop"] <= 0.02) == (0.02, True)
    assert figure("adaptive", timings := run(bench)) > 0.8
    assert "At batch 32, ship" in timings
    assert run(compare).endswith("Wrote report.html\n")
    assert "reviews" in Path("report.html").read_text()


@pytest.mark.slow
def test_the_first_tutorials_python_runs():
    names = {}
    exec(toys.blocks("docs/start.md", "python")[0], names)
    assert names["result"].label in toys.WORDS


@pytest.mark.slow
def test_the_speech_and_detection_pages_commands_run(run, monkeypatch):
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, ["trainer.max_epochs=1", "core.dim=32"]))
    files.write_speech(Path(), 20)
    Path("manifest.jsonl").rename("clips.jsonl")
    shutil.copy("clips/0.wav", "interview.mp3")
    files.write_scenes(Path("cells"), 20)
    shutil.copy("cells/images/0.png", "slide.jpg")
    checked, _, heard, scores = map(run, commands("docs/speech.md"))
    assert (checked.splitlines()[-1], figure("examples", scores)) == ("Ready to train.", 2)
    assert json.loads(heard) == vars(haltwise.load("runs/speech").predict(["interview.mp3"])[0])
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, ["task.min_score=0", "task.max_boxes=3"]))
    checked, _, _, results = map(run, commands("docs/detection.md"))
    assert (checked.splitlines()[-1], Image.open("pictures/slide.png").format) == ("Ready to train.", "PNG")
    found = haltwise.load("runs/cells").predict(Path("cells/images").iterdir())
    assert len(json.loads(results)) == sum(len(each.boxes) for each in found) > 0


@pytest.mark.slow
def test_the_classification_pages_commands_run(run, monkeypatch):
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, ["trainer.max_epochs=8", "core.dim=32"]))
    toys.write_csv(
        Path("topics.csv"), [("text", "labels"), *((text, f"{label};all") for text, label in toys.texts(10))]
    )
    Path("names.conll").write_text("".join(f"Ada B-PER\nwent O\nto O\n{number} O\n\n" for number in range(20)))
    _, topics, _, names = map(run, commands("docs/classification.md"))
    assert all(label in cells(topics)[0][1] for label in ("all", *toys.WORDS))  # The page sets task.min_score=0.
    assert cells(names)[0][:2] == ["Ada went to Paris", "B-PER O O O"]


@pytest.mark.slow
def test_the_generation_and_lab_pages_commands_run(run, monkeypatch):
    quick = ["trainer.max_epochs=1", "core.dim=16", "core.max_steps=2", "trace.curves=false"]
    few = [f"probe.{split}_examples=20" for split in ("train", "validation", "test")]
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, quick))
    monkeypatch.setattr(haltwise, "probe", with_overrides(haltwise.probe, quick + few))
    toys.write_csv(Path("pairs.csv"), [("source", "target"), *toys.texts(10)])
    Path("book.txt").write_text("".join(f"It was {text}. " for text, _ in toys.texts(30)))
    _, reply, _, story, scores = map(run, commands("docs/generation.md"))
    assert (cells(reply)[0][0], cells(story)[0][0]) == ("Where is the station?", "It was")
    assert figure("loss", scores) == round(haltwise.evaluate("runs/book", "book.txt")["metrics"]["loss"], 4)
    (table,) = map(run, commands("docs/lab.md"))
    assert ("bits=3" in table, len(list(Path("runs/bits").glob("*/model.json")))) == (True, 2)
    Path("mine.yaml").write_text(toys.blocks("docs/lab.md", "yaml")[0])
    assert len(plan(read_layers("mine.yaml"), Registry())) == 12


def test_the_page_of_options_is_current(capsys, monkeypatch):
    monkeypatch.setenv("HALTWISE_PLUGINS", "")
    assert main(["plugins", "list", "--markdown"]) == 0
    assert capsys.readouterr().out == (toys.ROOT / "docs/options.md").read_text(), "run `make docs`"


def test_every_link_leads_to_a_page_and_a_heading():
    pages = [toys.ROOT / "README.md", *toys.ROOT.glob("docs/**/*.md")]
    links = [
        (page, *link) for page in pages for link in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    assert len(links) > 20
    for page, file, anchor in links:
        target = page.parent / file if file else page
        assert target.exists(), (page.name, file)
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings], (
            page.name,
            anchor,
        )


def test_the_comparison_pages_commands_run(run, trained):
    for name, modality in (("reviews", "text"), ("cells", "objects")):
        shutil.copytree(trained(modality).folder, f"runs/{name}")
    shutil.copytree(trained("objects").data, "cells")
    traced, compared, *_ = map(run, commands("docs/comparing.md"))
    assert "<html" in Path("errors.html").read_text()
    assert traced.startswith(f"Wrote {len(pd.read_csv('reviews-trace.csv'))} segments")
    assert re.findall(r"^(\S+):$", compared, re.M) == ["reviews-trace", "cells"]
    assert "spy" in Path("why.html").read_text()


@pytest.mark.slow
def test_the_dna_tutorial_runs(run, monkeypatch):
    quick = [f"{key}={value}" for key, value in (toys.QUICK | {"trainer.max_epochs": 1}).items()]
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, quick))
    Path("dna.py").write_text(toys.blocks("docs/tutorial-dna.md", "python")[0])
    genes = ["".join(np.random.default_rng(n).choice(list("ACGT"), 30)) for n in range(60)]
    Path("genes.fa").write_text("".join(f">gene{n} kind{n % 2}\n{e[:20]}\n{e[20:]}\n" for n, e in enumerate(genes)))
    Path("motifs.csv").write_text(
        "input,region,start,end\n" + "".join(f"genes.fa:gene{n},box,12,18\n" for n in range(60))
    )
    check, train, predict, compare = commands("docs/tutorial-dna.md")
    run(check)
    run([each for each in train if each != "3"])
    assert "label=kind" in run(predict)
    assert re.search(r"dna:\s+On 6 test examples, over 2 seeds.*On “box” it takes", run(compare), re.S)

    Path("dna.py").write_text(Path("dna.py").read_text().replace('"ACGTN"', '"TGCAN"'))
    with pytest.warns(haltwise.Notice, match="the file dna.py has changed since"):
        haltwise.load("runs/dna/seed-1", plugins=["dna.py"])


def test_the_gate_learns_in_ones_own_loop(trained):
    shutil.copytree(trained("text").folder, "runs/reviews")
    names = dict(zip(("texts", "labels"), zip(*toys.texts(2), strict=True), strict=True))
    for block in toys.blocks("docs/own-loop.md", "python"):
        exec(block, names)
    assert (names["accuracy"] > 0.95, names["steps"] < 2) == (True, True)
    before, tuned, saved = (
        each.predict(["a spy"])[0].score
        for each in (trained("text").model, names["tuned"], haltwise.load("runs/tuned"))
    )
    assert before != tuned == saved


def test_the_budget_pages_commands_run(run, trained):
    def validated(**depth):
        return haltwise.evaluate("runs/reviews", "reviews.csv", split="validation", **depth)

    shutil.copytree(trained("text").folder, "runs/reviews")
    shutil.copy(trained("text").data, "reviews.csv")
    toys.write_csv(Path("unseen.csv"), [("text", "label"), *toys.texts(20, seed=4)])
    depth, latency, drop, guarantee, bench = commands("docs/budgets.md")
    run(depth)
    assert validated()["mean_steps"] == pytest.approx(2, abs=0.1)
    run([*latency[:-1], "1e6"])  # No test may depend on the machine's speed.
    assert validated()["mean_steps"] == 3
    run(drop)
    assert validated()["mean_steps"] < 3
    assert validated()["metrics"]["accuracy"] >= validated(steps=3)["metrics"]["accuracy"] - 0.01
    assert "on 60 examples" in run(guarantee)
    model, texts = haltwise.load("runs/reviews"), [text for text, _ in toys.texts(20, seed=4)]
    assert [each.label for each in model.predict(texts)] == [each.label for each in model.predict(texts, steps=3)]
    assert re.findall(r"At batch (\d+), ship", run(bench)) == ["1", "32"]
    assert Image.open("bench.png").format == "PNG"


def test_the_deployment_pages_commands_run(run, monkeypatch, capsys):
    """The export itself is slow, and has tests of its own. Here a stored one is already in its place."""
    stored = toys.ROOT / "tests/released/format-1"
    shutil.copytree(stored / "classification", "runs/reviews")
    shutil.copytree(stored / "export", "runs/reviews-onnx")
    export, evaluate, log = commands("docs/deploying.md")
    assert (main(export), "runs/reviews-onnx already holds a model" in capsys.readouterr().err) == (1, True)
    loss = haltwise.evaluate("runs/reviews", "reviews.csv")["metrics"]["loss"]
    assert figure("loss", run(evaluate)) == pytest.approx(loss, abs=1e-3)
    assert "models:/reviews/1" in run(log)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # The page's code sets it.
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    alone, reading, modality, _, logging = toys.blocks("docs/deploying.md", "python")
    exec(logging, names := {})
    assert set(names["answers"][0]["steps"]) == {1}
    Path("series_reading.py").write_text(reading)
    monkeypatch.syspath_prepend(Path.cwd())
    exec(alone + modality, names := {})
    assert names["answers"] == haltwise.load("runs/reviews-onnx").predict(["Arrived broken"])
    np.save("series.npy", np.ones((20, 3)))
    assert names["Series"](None).read(Path("series.npy")).segments.places.tolist() == [[0, 8], [8, 16], [16, 20]]


@pytest.mark.slow
def test_the_recipe_for_a_cluster_runs_on_a_local_one():
    from dask.distributed import LocalCluster

    shutil.copytree(toys.ROOT / "tests/released/format-1/export", "runs/reviews-onnx")
    texts = [text for text, _ in toys.texts(20)]
    Path("shards").mkdir()
    for shard in range(6):
        Path(f"shards/{shard}.txt").write_text("\n".join(texts[10 * shard : 10 * shard + 10]), encoding="utf-8")
    (recipe,) = (each for each in toys.blocks("docs/deploying.md", "python") if "dask" in each)
    quiet = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0", "dashboard": False}}
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **quiet) as cluster:
        exec(recipe, names := {"SCHEDULER": cluster.scheduler_address})
    assert names["answers"] == approximately([vars(each) for each in haltwise.load("runs/reviews-onnx").predict(texts)])


@pytest.mark.slow
def test_the_long_runs_pages_commands_run(run):
    first, longer, sync = commands("docs/long-runs.md")
    run(first)
    updates = saved_updates(Path("runs/reviews"))
    run(longer)
    assert saved_updates(Path("runs/reviews")) == 2 * updates > 0  # 30 epochs, where the preset has 15.
    assert run(sync) == "Nothing is waiting to be sent.\n"


def test_the_joint_pages_configs_are_valid():
    for number, config in enumerate(toys.blocks("docs/joint.md", "yaml")):
        Path(f"{number}.yaml").write_text(config)
    assert [each.resolve().task.name for each in read_layers("0.yaml").streams().values()] == [
        "classification",
        "transcription",
        "detection",
    ]
    assert read_layers("1.yaml").resolve().parts["question"].modality.options == {"drop_rate": 0}


def test_the_core_works_alone():
    names = {}
    exec(toys.blocks("docs/halting.md", "python")[0], names)
    assert names["readout"].sizes.tolist() == [[4, 4, 2], [4, 3, 0]]


def test_the_example_config_is_valid():
    Path("mine.yaml").write_text(toys.blocks("docs/configuration.md", "yaml")[0])
    assert read_layers("mine.yaml").resolve("image").trainer.max_time == 1800


def test_every_setting_is_listed_with_its_default():
    listed = re.findall(
        r"^\| `(seed|requires|init|freeze|\w+\.\w+)` \| (\S+) \|",
        (toys.ROOT / "docs/configuration.md").read_text(),
        re.M,
    )
    of_plugins = {
        **dict.fromkeys(("task", "modality", "encoder", "parts", "block", "stop_rule"), True),
        "halting": {"options"},
        "data": {"options"},
    }
    defaults = Config().model_dump(mode="json", exclude=of_plugins)
    flat = {key: defaults.pop(key) for key in ("seed", "requires", "init", "freeze")}
    flat |= {f"{section}.{key}": value for section, settings in defaults.items() for key, value in settings.items()}
    assert {key: yaml.safe_load(value) for key, value in listed} == flat
