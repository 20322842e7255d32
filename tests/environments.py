"""A virtual environment with the runtime's wheel and what that declares, made without the network."""

import importlib.metadata
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from pathlib import Path

from packaging.requirements import Requirement

RUNTIME = Path(__file__).parents[1] / "core/runtime"


def wheel_of(project, folder):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder], cwd=project, check=True)
    return next(folder.glob("*.whl"))


def needed(requirements):
    """The installed distributions that these lead to."""
    found, waiting = {}, list(map(Requirement, requirements))
    while waiting:
        if (each := waiting.pop()).name not in found and (each.marker is None or each.marker.evaluate({"extra": ""})):
            found[each.name] = importlib.metadata.distribution(each.name)
            waiting += map(Requirement, found[each.name].requires or ())
    return found.values()


def bare_python(folder):
    """Its interpreter. The dependencies are links to those of this environment."""
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": str(folder)}))
    zipfile.ZipFile(wheel_of(RUNTIME, folder / "wheels")).extractall(site)
    for each in needed(tomllib.loads((RUNTIME / "pyproject.toml").read_text())["project"]["dependencies"]):
        for name in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (site / name).exists():
                (site / name).symlink_to(each.locate_file(name))
    return folder / "bin/python"
