import functools
import gc
import json
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import jaxtyping
import pytest
from filelock import FileLock
from hypothesis import settings
from jaxtyping import install_import_hook

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.pop("MLFLOW_TRACKING_URI", None)
settings.register_profile("haltwise", derandomize=True, deadline=None, database=None)
settings.load_profile("haltwise")
install_import_hook("haltwise.model", "shapes.check")
jaxtyping.config.update("jaxtyping_disable", True)
gc.set_threshold(50_000, 20, 100)  # The libraries' millions of objects make each full collection slow.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A test that asks for a trained model, an export or real data is slow without saying so."""
    for item in items:
        if {"trained", "exported", "real_data"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(autouse=True)
def shapes_enforced(request):
    """The core's annotated shapes are enforced in its own tests. Elsewhere that would slow training too much."""
    jaxtyping.config.update("jaxtyping_disable", request.path.parent.name != "model")


@pytest.fixture(scope="session", autouse=True)
def home(tmp_path_factory):
    """Keeps the tests' runs out of the user's own MLflow store."""
    folder = tmp_path_factory.mktemp("home")
    os.environ["HALTWISE_HOME"] = str(folder)
    return folder


@pytest.fixture(autouse=True)
def nothing_registered(monkeypatch):
    """What one test passes to `haltwise.register` is gone in the next."""
    monkeypatch.setattr("haltwise.registry.registry._registered", {})


@pytest.fixture
def hasty(monkeypatch):
    """For tests that only need commands to run: rough intervals, and no repeated timings."""
    monkeypatch.setattr("haltwise.evaluation.scoring._RESAMPLES", 20)
    monkeypatch.setattr("haltwise.benchmark.bench._MOST_REPEATS", 1)


@pytest.fixture(scope="session")
def real_data():
    folder = os.environ.get("HALTWISE_DATA")
    if not (folder and Path(folder).is_dir()):
        pytest.skip("HALTWISE_DATA names no folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory, home):
    """`trained("text")` is a small classifier of that modality, with its folder and its data. Each is trained once.

    "speech" is a transcriber, and "objects" a detector.
    """
    import haltwise
    import toys
    from haltwise.demo import files

    def written(write, count):
        return lambda folder: write(folder, count) or folder

    common = tmp_path_factory.getbasetemp()
    common = common.parent if "PYTEST_XDIST_WORKER" in os.environ else common
    presets = {"speech": "demo-speech", "objects": "demo-objects"}
    writers = {
        "speech": written(files.write_speech, 400),
        "objects": written(files.write_scenes, 200),
        "text": lambda folder: toys.write_csv(folder / "texts.csv", [("text", "label"), *toys.texts()]),
        "image": toys.write_pictures,
        "audio": toys.write_tones,
    }

    @functools.cache
    def get(modality):
        folder = tmp_path_factory.mktemp(modality)
        if modality in presets:
            return shared(modality, folder / modality)
        data = writers[modality](folder / "data")
        model = toys.train(data, folder / modality, {"trace.examples": 3, "trace.curves": True})
        return SimpleNamespace(model=model, folder=folder / modality, data=data)

    def shared(modality, copy):
        """These take long, so one of the processes that run the tests trains them for all, with a store of its own."""
        own = common / f"shared-{modality}"
        data, store = own / "data", f"sqlite:///{own}/mlflow.db"
        with FileLock(f"{own}.lock"):
            if not own.exists():
                overrides = {"trainer.max_time": None, "tracking.uri": store}
                haltwise.train(presets[modality], writers[modality](data), own / modality, overrides=overrides)
        shutil.copytree(own / modality, copy)
        return SimpleNamespace(model=haltwise.load(copy), folder=copy, data=data, store=store)

    return get


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """`converted("bert")` is the folder of a tiny random original, and that of its conversion."""
    import haltwise
    import originals

    @functools.cache
    def get(kind):
        folder = tmp_path_factory.mktemp(kind)
        haltwise.convert(originals.write(kind, folder / "original"), folder / "ours")
        return folder / "original", folder / "ours"

    return get


@pytest.fixture(scope="session")
def one_table_of_operators():
    """Torch builds it anew for each graph, which takes a third of an export's time."""
    from torch.onnx._internal.exporter._registration import ONNXRegistry

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib)))
        yield


@pytest.fixture(scope="session")
def exported(tmp_path_factory, one_table_of_operators):
    """`exported("format-1/detection")` is the folder of that stored model's export, and the report."""
    import haltwise

    common = tmp_path_factory.getbasetemp()
    common = common.parent if "PYTEST_XDIST_WORKER" in os.environ else common

    def get(name):
        own = common / f"exported-{name.replace('/', '-')}"
        with FileLock(f"{own}.lock"):
            if not own.exists():
                report = haltwise.export(Path(__file__).parent / "released" / name, own)
                Path(f"{own}.json").write_text(json.dumps(report))
        return own, json.loads(Path(f"{own}.json").read_text())

    return get
