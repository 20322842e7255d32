"""The tutorial and the packaged example, as their commands are written, with a real pip."""

import importlib
import json
import os
import re
import shlex
import shutil
import site
import subprocess
import sys
import sysconfig
import venv

import numpy as np
import pytest

import haltwise
import toys
from haltwise.cli import main

EXAMPLE = toys.ROOT / "docs/examples/timeseries"


@pytest.fixture
def shell(tmp_path, monkeypatch, capsys, hasty):
    """Runs commands in an environment that sees this one's packages, and whose own installs are thrown away.

    A `haltwise` command that imports torch runs in this process, with that environment's packages on its path.
    """
    root = tmp_path / "environment"
    venv.create(root)
    (packages,) = root.glob("lib/*/site-packages")
    (packages / "outer.pth").write_text(f"import site; site.addsitedir({sysconfig.get_path('purelib')!r})")
    for tool in ("haltwise", "pip", "pytest"):
        (root / "bin" / tool).write_text(f'#!/bin/sh\nexec "{root}/bin/python" -m {tool} "$@"\n')
        (root / "bin" / tool).chmod(0o755)
    # pip reads this variable backwards: 0 builds with what is installed, so nothing is fetched.
    offline = {
        "PIP_NO_BUILD_ISOLATION": "0",
        "PIP_NO_DEPS": "1",
        "PIP_NO_INDEX": "1",
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    environment = {**os.environ, **offline, "PATH": f"{root / 'bin'}{os.pathsep}{os.environ['PATH']}"}
    environment["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"

    def output(line):
        if line.startswith("haltwise ") and not line.startswith("haltwise plugins list"):
            site.addsitedir(packages)
            importlib.invalidate_caches()
            assert main(shlex.split(line)[1:]) == 0, capsys.readouterr()
            return capsys.readouterr().out
        done = subprocess.run(line, shell=True, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    def run(script, folder):
        monkeypatch.chdir(folder)
        return "".join(map(output, script.splitlines()))

    monkeypatch.setattr(sys, "path", [*sys.path])
    yield run
    for name in ("haltwise_ecg", "haltwise_timeseries"):
        sys.modules.pop(name, None)


@pytest.mark.slow
def test_the_tutorial_goes_from_nothing_to_a_trained_model(shell, tmp_path):
    output = shell("".join(toys.blocks("docs/tutorial.md", "sh")), tmp_path)
    assert re.search(r"modality +ecg +ecg +haltwise-ecg +0\.1\.0", output)
    assert "0.npy\tlabel=fast" in output
    assert "1 passed" in output
    assert all(
        quote in (tmp_path / "ecg/haltwise_ecg.py").read_text() for quote in toys.blocks("docs/tutorial.md", "text")
    )
    exec(toys.blocks("docs/tutorial.md", "python")[0], names := {})
    assert [each.label for each in names["model"].predict(names["x"][:4])] == ["0", "1", "0", "1"]


@pytest.mark.slow
def test_the_example_installs_lists_and_trains(shell, tmp_path):
    folder, generator = shutil.copytree(EXAMPLE, tmp_path / "example"), np.random.default_rng(0)
    (folder / "vowels").mkdir()
    for split in ("TRAIN", "TEST"):
        series = ((generator.normal(n % 2, size=(3, generator.integers(7, 29))), n % 2) for n in range(20))
        lines = [":".join([*(",".join(map(str, each)) for each in channels), str(label)]) for channels, label in series]
        (folder / f"vowels/Made_{split}.ts").write_text("\n".join(["# Made up", "@data", *lines]))
    output = shell(toys.blocks("docs/examples/timeseries/README.md", "sh")[0], folder)
    assert re.search(r"reader +ts +ts_files +haltwise-timeseries", output)
    assert float(re.search(r"accuracy +(\S+)", output)[1]) >= 0.9


def test_the_examples_encoder_is_short_public_and_cuts_where_the_series_jumps():
    source = (EXAMPLE / "haltwise_timeseries.py").read_text()
    assert len(source.splitlines()) <= 60
    assert set(re.findall(r"haltwise\.(\w+)", source)) <= set(haltwise.__all__)
    exec(source, names := {})
    modality = names["TimeSeries"](names["TimeSeries"].Options())
    modality.restore({"mean": [0], "scale": [1]})
    sample = modality.read(np.array([0, 0, 5, 5, 5, 5, 5, 5, 5, 9])[:, None])
    assert sample.segments.places.tolist() == [[0, 2], [2, 9], [9, 10]]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Point-Cloud", "haltwise-dna", "none"])
def test_any_fair_name_gives_a_package_that_loads(tmp_path, capsys, name):
    assert main(["plugins", "new", str(tmp_path / name), "--json"]) == 0
    made = json.loads(capsys.readouterr().out)
    prepared = toys.prepare(tmp_path / name / "data", preset=tmp_path / name / "config.yaml", plugins=[made["module"]])
    assert (
        prepared.loaded.config.modality.name
        == made["modality"]
        == name.lower().replace("haltwise-", "").replace("-", "_")
    )
    assert subprocess.run([sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", tmp_path]).returncode == 0


@pytest.mark.parametrize(
    ("name", "cause"), [("3d", "starting with a letter"), ("a b", "letters"), ("text", "taken"), ("mine", "exists")]
)
def test_a_bad_name_is_refused_and_nothing_is_touched(tmp_path, capsys, name, cause):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/notes.txt").write_text("keep")
    assert main(["plugins", "new", str(tmp_path / name)]) == 1
    assert cause in capsys.readouterr().err
    assert [each.name for each in tmp_path.rglob("*")] == ["mine", "notes.txt"]


@pytest.mark.slow
def test_a_package_with_a_source_folder_is_checked_without_being_installed(tmp_path):
    (package := tmp_path / "src/my_series").mkdir(parents=True)
    classes, hooks = toys.blocks("docs/plugins.md", "python")[0].split("@haltwise.hookimpl", 1)
    (package / "parts.py").write_text(classes)
    hooks = re.sub(r", (Series\w*)\)", r', "my_series.parts:\1")', hooks)
    (package / "__init__.py").write_text(f"import haltwise\n@haltwise.hookimpl{hooks}")
    (tmp_path / "pyproject.toml").write_text('[project.entry-points.haltwise]\nseries = "my_series"')
    assert {each["name"] for each in haltwise.check_plugin(tmp_path)} == {"series", "series_linear"}
    assert str(package.parent) not in sys.path
