"""The wheel holds all that an editable install finds in the checkout."""

import subprocess
import sys
import zipfile

import pytest

import toys


@pytest.mark.slow
def test_the_wheel_holds_every_source_file_and_preset_and_no_source_root(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path], cwd=toys.ROOT, check=True
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = {name for name in wheel.namelist() if ".dist-info/" not in name}
    roots = [toys.ROOT / name for name in ("core", "plugins", "tasks", "configs")]
    files = [
        (root, file)
        for root in roots
        for file in root.rglob("*")
        if file.suffix in (".py", ".pyi", ".yaml", ".typed", ".txt", ".html")
    ]
    assert packed == {file.relative_to(root).as_posix() for root, file in files}
    assert "haltwise_configs/classify.yaml" in packed
