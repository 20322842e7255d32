"""The manual's code runs, and its table of settings is the schema's."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
import yaml

import haltwise
import toys
from haltwise.cli import _parse, main
from haltwise.config.layers import read_layers
from haltwise.config.schema import Config
from haltwise.demo import files
from haltwise.lab.plan import plan
from haltwise.registry.registry import Registry


@pytest.fixture(autouse=True)
def reviews(tmp_path, monkeypatch, hasty):
    monkeypatch.chdir(tmp_path)
    toys.write_csv(tmp_path / "reviews.csv", [("text", "label"), *toys.texts(10)])


def with_overrides(real, more):
    return lambda *each, overrides, **named: real(*each, overrides=[*overrides, *more], **named)


def test_the_readmes_commands_run():
    lines = [line for block in toys.blocks("README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("haltwise ")]
    assert [main(command) for command in commands] == [0] * 6


def test_the_readmes_python_runs():
    names = {}
    exec(toys.blocks("README.md", "python")[0], names)
    assert names["result"].label in toys.WORDS


def test_the_speech_and_detection_pages_commands_run(monkeypatch):
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, ["trainer.max_epochs=1", "core.dim=32"]))
    files.write_speech(Path(), 20)
    Path("manifest.jsonl").rename("clips.jsonl")
    shutil.copy("clips/0.wav", "interview.mp3")
    files.write_scenes(Path("cells"), 20)
    shutil.copy("cells/images/0.png", "slide.jpg")
    blocks = [toys.blocks(f"docs/{page}.md", "sh")[0] for page in ("speech", "detection")]
    commands = [shlex.split(line.partition(">")[0])[1:] for block in blocks for line in block.splitlines()]
    assert [main(command) for command in commands] == [0] * 8
    assert Path("pictures/slide.png").exists()


def test_the_classification_pages_commands_run(monkeypatch):
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, ["trainer.max_epochs=1"]))
    toys.write_csv(
        Path("topics.csv"), [("text", "labels"), *((text, f"{label};all") for text, label in toys.texts(10))]
    )
    Path("names.conll").write_text("".join(f"Ada B-PER\nsaw{number} O\n\n" for number in range(20)))
    commands = [shlex.split(line)[1:] for line in toys.blocks("docs/classification.md", "sh")[0].splitlines()]
    assert [main(command) for command in commands] == [0] * 4


def test_the_generation_and_lab_pages_commands_run(monkeypatch):
    quick = ["trainer.max_epochs=1", "core.dim=16", "core.max_steps=2", "trace.curves=false"]
    few = [f"probe.{split}_examples=20" for split in ("train", "validation", "test")]
    monkeypatch.setattr(haltwise, "train", with_overrides(haltwise.train, quick))
    monkeypatch.setattr(haltwise, "probe", with_overrides(haltwise.probe, quick + few))
    toys.write_csv(Path("pairs.csv"), [("source", "target"), *toys.texts(10)])
    Path("book.txt").write_text("".join(f"It was {text}. " for text, _ in toys.texts(30)))
    blocks = [toys.blocks(f"docs/{page}.md", "sh")[0] for page in ("generation", "lab")]
    assert [main(shlex.split(line)[1:]) for block in blocks for line in block.splitlines()] == [0] * 6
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


def test_the_comparison_pages_commands_run(trained):
    for name, modality in (("reviews", "text"), ("cells", "objects")):
        shutil.copytree(trained(modality).folder, f"runs/{name}")
    commands = [shlex.split(line, comments=True)[1:] for line in toys.blocks("docs/comparing.md", "sh")[0].splitlines()]
    assert [main(command) for command in commands] == [0] * 3
    assert "spy" in Path("why.html").read_text()


def test_the_budget_pages_commands_run(trained):
    shutil.copytree(trained("text").folder, "runs/reviews")
    shutil.copy(trained("text").data, "reviews.csv")
    toys.write_csv(Path("unseen.csv"), [("text", "label"), *toys.texts(20, seed=4)])
    commands = [shlex.split(line)[1:] for line in toys.blocks("docs/budgets.md", "sh")[0].splitlines()]
    commands[1][-1] = "1e6"  # No test may depend on the machine's speed.
    assert [main(command) for command in commands] == [0] * 5


def test_the_deployment_pages_commands_run(monkeypatch):
    """The export itself is slow, and has tests of its own."""
    stored = toys.ROOT / "tests/released/format-1"
    shutil.copytree(stored / "classification", "runs/reviews")
    shutil.copytree(stored / "export", "runs/reviews-onnx")
    export, *others = [shlex.split(line)[1:] for line in toys.blocks("docs/deploying.md", "sh")[0].splitlines()]
    assert (_parse(export).out, [main(command) for command in others]) == ("runs/reviews-onnx", [0, 0])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "")  # The page's code sets it.
    monkeypatch.setattr("mlflow.tracking._tracking_service.utils._tracking_uri", None)
    exec(toys.blocks("docs/deploying.md", "python")[0], names := {})
    assert set(names["answers"][0]["steps"]) == {1}


def test_the_long_runs_pages_commands_run():
    commands = [shlex.split(line)[1:] for line in toys.blocks("docs/long-runs.md", "sh")[0].splitlines()]
    assert [main(command) for command in commands] == [0] * 3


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
