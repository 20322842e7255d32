"""Writes a new plugin's package."""

import importlib.util
import re
import tempfile
from importlib import resources
from pathlib import Path
from string import Template

import numpy as np

from haltwise.registry.registry import Registry
from haltwise_runtime.errors import HaltwiseError

_FILES = {
    "module": "haltwise_$name.py",
    "pyproject": "pyproject.toml",
    "config": "config.yaml",
    "test": "tests/test_$name.py",
    "readme": "README.md",
    "workflow": ".github/workflows/test.yml",
}
_CLASSES = {"slow": 0.25, "medium": 0.6, "fast": 1.2}  # Radians a sample.
_EXAMPLES_A_CLASS = 40


def new_plugin(folder: Path, registry: Registry) -> dict[str, str]:
    """The package is written aside and moved into place, so that a failure leaves nothing. Returns its names."""
    name = re.sub(r"^haltwise[-_]", "", folder.name.lower()).replace("-", "_")
    if not re.fullmatch(r"[a-z][a-z0-9]*(_[a-z0-9]+)*", name) or len(name) > 60:
        raise HaltwiseError(
            f"{folder.name!r} cannot name a plugin. Use letters, digits, - and _, starting with a letter."
        )
    if folder.exists() and (folder.is_file() or any(folder.iterdir())):
        raise HaltwiseError(f"{folder} already exists. Choose another name, or move it away.")
    owner = next((each.plugin for each in registry.entries if name in (each.plugin.name, each.name)), None)
    if owner or importlib.util.find_spec(f"haltwise_{name}"):
        raise HaltwiseError(f"the name {name!r} is taken by {owner or f'the module haltwise_{name}'}. Choose another.")
    names = {"name": name, "Name": name.title().replace("_", ""), "package": f"haltwise-{name.replace('_', '-')}"}
    names["Name"] += "Input" * (names["Name"] in ("None", "True", "False", "Field"))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".writing-") as aside:
        root = Path(aside, "package")
        for template, file in _FILES.items():
            text = (resources.files("haltwise.testing") / "template" / f"{template}.txt").read_text(encoding="utf-8")
            path = root / Template(file).substitute(names)
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(Template(text).substitute(names), encoding="utf-8")
        _write_waves(root / "data")
        if folder.exists():
            folder.rmdir()
        root.rename(folder)
    return names


def _write_waves(folder: Path) -> None:
    generator = np.random.default_rng(0)
    for label, pace in _CLASSES.items():
        (folder / label).mkdir(parents=True)
        for index in range(_EXAMPLES_A_CLASS):
            angles = pace * np.arange(generator.integers(32, 96))[:, None] + generator.uniform(0, 2 * np.pi, 3)
            np.save(folder / label / f"{index}.npy", generator.normal(np.sin(angles), 0.3).astype(np.float32))
