"""The manual's code runs, and its table of settings is the schema's."""

import re
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest
import yaml

import haltwise
import toys
from haltwise.cli import main
from haltwise.config.layers import read_layers
from haltwise.config.schema import Config
from haltwise.demo import files


@pytest.fixture(autouse=True)
def reviews(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    toys.write_csv(tmp_path / "reviews.csv", [("text", "label"), *toys.texts(10)])


def test_the_readmes_commands_run():
    lines = [line for block in toys.blocks("README.md", "sh") for line in block.splitlines()]
    commands = [shlex.split(line)[1:] for line in lines if line.startswith("haltwise ")]
    assert [main(command) for command in commands] == [0] * 4


def test_the_readmes_python_runs():
    names = {}
    exec(toys.blocks("README.md", "python")[0], names)
    assert names["result"].label in toys.WORDS


def test_the_speech_and_detection_pages_commands_run(monkeypatch):
    monkeypatch.setattr(haltwise, "train", partial(haltwise.train, overrides={"trainer.max_epochs": 1}))
    files.write_speech(Path(), 20)
    Path("manifest.jsonl").rename("clips.jsonl")
    shutil.copy("clips/0.wav", "interview.mp3")
    files.write_scenes(Path("cells"), 20)
    shutil.copy("cells/images/0.png", "slide.jpg")
    blocks = [toys.blocks(f"docs/{page}.md", "sh")[0] for page in ("speech", "detection")]
    commands = [shlex.split(line.partition(">")[0])[1:] for block in blocks for line in block.splitlines()]
    assert [main(command) for command in commands] == [0] * 8
    assert Path("pictures/slide.png").exists()


def test_the_core_works_alone():
    names = {}
    exec(toys.blocks("docs/halting.md", "python")[0], names)
    assert names["readout"].sizes.tolist() == [[4, 4, 2], [4, 3, 0]]


def test_the_example_config_is_valid():
    Path("mine.yaml").write_text(toys.blocks("docs/configuration.md", "yaml")[0])
    assert read_layers("mine.yaml").resolve("image").trainer.max_time == 1800


def test_every_setting_is_listed_with_its_default():
    listed = re.findall(r"^\| `(seed|\w+\.\w+)` \| (\S+) \|", (toys.ROOT / "docs/configuration.md").read_text(), re.M)
    defaults = Config().model_dump(exclude={"task": True, "modality": True, "encoder": True, "halting": {"options"}})
    flat = {"seed": defaults.pop("seed")}
    flat |= {f"{section}.{key}": value for section, settings in defaults.items() for key, value in settings.items()}
    assert {key: yaml.safe_load(value) for key, value in listed} == flat
