"""A model as MLflow's pyfunc flavour loads it. Logged models name this module, so it must keep its name."""

from collections.abc import Mapping
from typing import Any, final

import pandas as pd

from haltwise.deploy.predictor import Model, load
from haltwise.errors import HaltwiseError


@final
class _Predictor:
    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, inputs: Any, params: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """A list of inputs, or a DataFrame of one column, or of a column for each part of a fused input."""
        options = {key: value for key, value in (params or {}).items() if value not in (-1, "")}
        model = self._model.stream(options.pop("stream", None))
        if isinstance(inputs, pd.DataFrame):
            if not model._bundle.config.parts and inputs.shape[1] != 1:
                raise HaltwiseError(f"this table has {inputs.shape[1]} columns. Pass only the one with the inputs.")
            inputs = inputs.to_dict("records") if model._bundle.config.parts else inputs.iloc[:, 0]
        return [
            vars(each) for each in model.predict([inputs] if isinstance(inputs, str | Mapping) else inputs, **options)
        ]


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(load(path))
