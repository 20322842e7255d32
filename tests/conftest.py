import functools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings
from jaxtyping import install_import_hook

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.pop("MLFLOW_TRACKING_URI", None)
settings.register_profile("haltwise", derandomize=True, deadline=None, database=None)
settings.load_profile("haltwise")
# Shapes are enforced here, and cost users nothing.
install_import_hook("haltwise.model", "shapes.check")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests' runs out of the user's own MLflow store."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["HALTWISE_HOME"] = str(folder)
    return folder


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("HALTWISE_DATA")
    if not (folder and Path(folder).is_dir()):
        pytest.skip("HALTWISE_DATA names no folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, home):
    """`trained("text")` is a small model of that modality, with its folder and its data. Each is trained once."""
    import toys

    writers = {
        "text": lambda folder: toys.write_csv(folder / "texts.csv", [("text", "label"), *toys.texts()]),
        "image": toys.write_pictures,
        "audio": toys.write_tones,
    }

    @functools.cache
    def get(modality):
        folder = tmp_path_factory.mktemp(modality)
        data = writers[modality](folder / "data")
        return SimpleNamespace(model=toys.train(data, folder / modality), folder=folder / modality, data=data)

    return get
