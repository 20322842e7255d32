"""A model as MLflow's pyfunc flavour loads it. Logged models name this module, so it must keep its name."""

from collections.abc import Mapping
from typing import Any, final

import pandas as pd

from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model, load
from haltwise_runtime.errors import HaltwiseError


@final
class _Predictor:
    def __init__(self, model: Model) -> None:
        self._model = model

    def predict(self, inputs: Any, params: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """A list of inputs, or a table of them: a DataFrame, or a dict of columns."""
        options = {key: value for key, value in (params or {}).items() if value not in (-1, "")}
        if len((model := self._model.stream(options.pop("stream", None))).streams) > 1:
            raise HaltwiseError(f"this is a joint model. Set the param `stream` to one of {', '.join(model.streams)}.")
        if isinstance(inputs, Mapping) and not model._loaded.config.parts:
            inputs = pd.DataFrame(
                {key: [each] if isinstance(each, str) else list(each) for key, each in inputs.items()}
            )
        if isinstance(inputs, pd.DataFrame):
            inputs = inputs.to_dict("records") if model._loaded.config.parts else _input_column(inputs, model._loaded)
        return [
            vars(each) for each in model.predict([inputs] if isinstance(inputs, str | Mapping) else inputs, **options)
        ]


def _input_column(table: pd.DataFrame, loaded: LoadedModel) -> Any:
    spelt, request = {str(name).casefold(): name for name in table}, loaded.read_request
    for pair in request.pair_columns:
        if all(name.casefold() in spelt for name in pair):
            firsts, seconds = (table[spelt[name.casefold()]] for name in pair)
            return list(zip(firsts, seconds, strict=True))
    usual = [request.input_column] if request.input_column else [*loaded.modality.columns, "path"]
    found = [name for name in table if str(name).casefold() in map(str.casefold, usual)] or list(table)
    if len(found) != 1:
        raise HaltwiseError(f"the inputs could be in any of the columns {found}. Pass only theirs.")
    return table[found[0]]


def _load_pyfunc(path: str) -> _Predictor:
    return _Predictor(load(path))
