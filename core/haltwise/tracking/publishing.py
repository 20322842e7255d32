"""Logs a model folder as an MLflow pyfunc model."""

import os
import shutil
import uuid
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from haltwise.config.schema import Tracking
from haltwise.inference.folder import FILES, plugins_needed
from haltwise.inference.predictor import Model, open_model
from haltwise.registry.registry import Plugins
from haltwise.tracking.spool import Run
from haltwise.tracking.store import Store, cause_of, store_uri, without_password
from haltwise_runtime.errors import HaltwiseError, encodable


def log_model(
    model: Model | str | os.PathLike[str],
    *,
    name: str | None = None,
    tracking_uri: str | None = None,
    plugins: Plugins = (),
) -> dict[str, Any]:
    """Log a model or an export, as it is saved, in a run of its own. With a `name` it is also registered.

    Returns what `log-model --json` prints. Its `model_uri` is for `mlflow.pyfunc.load_model`.
    """
    model, uri = open_model(model, None, None, plugins), store_uri(tracking_uri)
    needed = [each for loaded in model._streams.values() for each in plugins_needed(loaded)]
    for loose in (each for each in needed if each["version"] is None):
        raise HaltwiseError(f"a logged model finds only installed plugins. Install {loose['package']} as a package.")
    packages = {f"{each['package']}=={each['version']}" for each in needed}
    is_export = any(each.graphs for each in model._streams.values())
    packages |= {f"onnxruntime=={version('onnxruntime')}"} if is_export else set()
    run = Run(uuid.uuid4().hex, encodable(model._folder.name), Tracking().experiment, without_password(uri))
    with TemporaryDirectory() as scratch:
        (folder := Path(scratch, "model")).mkdir()
        for file in model._folder.iterdir():
            if file.name in FILES or (is_export and file.suffix == ".onnx"):
                shutil.copy(file, folder)
        try:
            return {**Store(uri).log_pyfunc(run, folder, sorted(packages), name), "tracking_uri": run.uri}
        except Exception as error:
            raise HaltwiseError(f"MLflow at {run.uri} failed: {cause_of(error)}") from error
