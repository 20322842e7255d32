"""The wheel holds all that an editable install finds in the checkout."""

import tomllib
import zipfile

import pytest

import toys
from environments import RUNTIME, wheel_of


def sources(*packages):
    kinds = (".py", ".pyi", ".yaml", ".typed", ".txt", ".html", ".js")
    found = ((each.parent, file) for each in packages for file in each.rglob("*") if file.suffix in kinds)
    return {file.relative_to(root).as_posix() for root, file in found}


def packed(project, folder):
    with zipfile.ZipFile(wheel_of(project, folder)) as wheel:
        return {name for name in wheel.namelist() if ".dist-info/" not in name}


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_preset_and_no_source_root(tmp_path):
    others = (
        each
        for name in ("core/runtime", "plugins", "tasks", "configs")
        for each in (toys.ROOT / name).glob("haltwise_*")
    )
    found = packed(toys.ROOT, tmp_path)
    assert found == sources(toys.ROOT / "core/haltwise", *others)
    assert {"haltwise_configs/classify.yaml", "haltwise_runtime/cli.py"} < found


@pytest.mark.slow
def test_the_runtime_also_builds_alone(tmp_path):
    assert packed(RUNTIME, tmp_path) == sources(RUNTIME / "haltwise_runtime")


def test_the_two_projects_agree_on_their_version_and_on_what_they_need():
    whole, runtime = (tomllib.loads((each / "pyproject.toml").read_text())["project"] for each in (toys.ROOT, RUNTIME))
    assert whole["version"] == runtime["version"]
    assert {*runtime["dependencies"]} < {*whole["dependencies"], *whole["optional-dependencies"]["onnx"]}
    assert runtime["optional-dependencies"].items() <= whole["optional-dependencies"].items()
