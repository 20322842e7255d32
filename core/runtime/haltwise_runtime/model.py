"""An export, as users hold it."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain
from pathlib import Path
from typing import Any, final

from haltwise_runtime.errors import HaltwiseError
from haltwise_runtime.export import Export
from haltwise_runtime.pickling import Origin
from haltwise_runtime.predicting import (
    BATCH_SIZE,
    OnSegment,
    Prediction,
    Ranked,
    answers_by_chunk,
    input_examples,
    is_table,
    predictions,
    ranked,
)
from haltwise_runtime.preprocessing.base import Preprocessor


@final
class Model:
    """What `load` returns. Threads may share it, and it pickles as its folder's path."""

    def __init__(self, export: Export, origin: Origin) -> None:
        self._export, self._origin = export, origin

    @property
    def threshold(self) -> float | None:
        """The threshold that it halts at by default; `None` if it was trained or saved at a fixed depth."""
        return self._export.policy.threshold

    @property
    def max_steps(self) -> int:
        return self._export.core.max_steps

    def __repr__(self) -> str:
        return f"<haltwise_runtime.Model {' '.join(map(str, self._export.names.values()))} at {self._origin.folder}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return self._origin.reduced(load)

    def predict(
        self,
        inputs: Iterable[Any],
        *,
        batch_size: int = BATCH_SIZE,
        threshold: float | None = None,
        steps: int | None = None,
        skip_errors: bool = False,
        language: str | None = None,
        translate: bool | None = None,
        prompt: str | None = None,
        word_times: bool | None = None,
        on_segment: OnSegment | None = None,
    ) -> list[Prediction]:
        """One prediction for each input, in order.

        `steps` runs a fixed depth, with no gate. With `skip_errors`, an input that fails has an `error` for its answer.
        The next four set Whisper's options for this call. `on_segment` is given each stretch of speech as it comes.
        """
        if is_table(inputs):
            raise HaltwiseError('the runtime reads no tables. Give the column of inputs, as in predict(table["text"]).')
        model = self._export.asking(language=language, translate=translate, prompt=prompt, word_times=word_times)
        given = model, input_examples(model, inputs), model.policy_for(threshold, steps), batch_size, skip_errors
        return predictions(model, lambda watch: chain.from_iterable(answers_by_chunk(*given, watch=watch)), on_segment)

    def rank(
        self,
        query: str,
        passages: Iterable[str],
        top_k: int | None = None,
        *,
        threshold: float | None = None,
        steps: int | None = None,
    ) -> list[Ranked]:
        """The best `top_k` passages, best first. The others may halt early; without `top_k` all are returned."""
        return ranked(self._export, query, passages, top_k, threshold, steps)


def load(
    folder: str | os.PathLike[str],
    *,
    threads: int | None = None,
    overrides: Mapping[str, Any] | None = None,
    preprocessor: type[Preprocessor] | None = None,
) -> Model:
    """Open what `haltwise export` wrote. By default it uses OMP_NUM_THREADS threads, or else one for each core.

    `overrides` changes settings that need no training, as in `{"task.beam": 32}`. `preprocessor` is that of a
    plugin's modality, if its package is not installed.
    """
    if threads is not None and not (isinstance(threads, int) and threads >= 1):
        raise HaltwiseError(f"threads is {threads!r}; it must be a whole number of at least 1.")
    if not isinstance(overrides, Mapping | None):
        raise HaltwiseError('overrides must be a dict, such as {"task.beam": 32}.')
    if preprocessor is not None and not (isinstance(preprocessor, type) and issubclass(preprocessor, Preprocessor)):
        raise HaltwiseError("preprocessor must be the class itself: a subclass of haltwise_runtime.Preprocessor.")
    sections: dict[str, Any] = {}
    for key, value in (overrides or {}).items():
        section, dot, option = key.partition(".")
        sections[section] = {**sections.get(section, {}), option: value} if dot else value
    export = Export(path := Path(folder).expanduser(), threads or _usual_threads(), sections, preprocessor)
    return Model(export, Origin(path, threads=threads, overrides=overrides, preprocessor=preprocessor))


def _usual_threads() -> int:
    """0 leaves it to ONNX Runtime, which takes all the machine's physical cores, even those that we may not use."""
    if (asked := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        return int(asked)
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else None
    return allowed if allowed and allowed != os.cpu_count() else 0
