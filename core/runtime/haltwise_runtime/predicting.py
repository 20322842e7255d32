"""From users' inputs to their predictions, a chunk at a time."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from numbers import Integral
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple, final

from haltwise_runtime.decoding.speech.subtitles import timed_segments
from haltwise_runtime.errors import HaltwiseError, as_known, describe
from haltwise_runtime.examples import Example, located
from haltwise_runtime.masks import Mask
from haltwise_runtime.pairs import as_pair
from haltwise_runtime.pipeline import Answer, Pipeline, Windows
from haltwise_runtime.policy import HaltingPolicy, Outcome
from haltwise_runtime.running import Progress, Watch, chunk_size, infer
from haltwise_runtime.samples import Sample

BATCH_SIZE = 32
_CHUNK_BYTES = 64 << 20
_Read = Sample | Windows | Exception
OnSegment = Callable[[dict[str, Any]], object]


@final
class Prediction(SimpleNamespace):
    """`input`, `steps` (a count for each segment) and the task's answer, such as `label`, `text` or `boxes`.

    `input` is the text, a pair's texts or the path; for an input in memory, it is its index.
    `vars(prediction)` is ready for JSON. An input that was skipped has only `input` and `error`.
    """

    input: str | int | list[Any] | dict[str, str | int]
    steps: list[int]


@final
class Ranked(dict[str, Any]):
    """A passage's `index` in its list, its `score` and the `steps` that it took, as keys and as attributes."""

    index: int
    score: float
    steps: int

    def __init__(self, fields: Mapping[str, Any]) -> None:
        super().__init__(fields)
        vars(self).update(fields)


@final
class Answered(NamedTuple):
    example: Example
    prediction: Prediction
    outcome: Outcome | None  # None with an error.


def is_table(data: Any) -> bool:
    """Whether it is a pandas DataFrame or a Hugging Face Dataset."""
    return hasattr(data, "itertuples") or hasattr(data, "with_format")


def input_examples(model: Pipeline, inputs: Iterable[Any]) -> list[Example]:
    if isinstance(inputs, str | Mapping) or not isinstance(inputs, Iterable):
        raise HaltwiseError("predict takes a list of inputs. For a single one, write predict([input]).")
    inputs = [as_pair(each) or each for each in inputs] if model.modality.needs_pairs else inputs
    sources = [Path(each) if isinstance(each, str) and not model.modality.is_inline else each for each in inputs]
    return [
        Example(source, None, os.fspath(source) if isinstance(source, os.PathLike) else f"input {index}")
        for index, source in enumerate(sources)
    ]


def answers_by_chunk(
    model: Pipeline,
    examples: Iterable[Example],
    policy: HaltingPolicy,
    batch_size: int,
    skip_errors: bool,
    source_of: Callable[[Example], Any] = lambda example: example.source,
    watch: Watch | None = None,
) -> Iterator[Iterator[Answered]]:
    """In order, and as they come. An error is raised in its input's turn; that of an unusable row never is."""
    passed = 0
    for chunk in _read_in_chunks(model, examples, chunk_size(batch_size), source_of):
        named = partial(_watch_named, watch, _input_name(chunk[0][0].source, passed)) if watch and chunk else None
        run = partial(infer, model, policy=policy, batch_size=batch_size, watch=named)
        try:
            results = _infer_sound(run, [item for _, item in chunk])
        except _WatcherFailed as failure:
            raise failure.args[0] from None
        rows = zip(
            (example for example, _ in chunk), results, range(passed, passed := passed + len(chunk)), strict=True
        )
        yield (_answered(*each, skip_errors) for each in rows)


class _WatcherFailed(BaseException):
    """It must not be taken for a fault of the input."""


def _watch_named(watch: Watch, name: Any, progress: Progress) -> None:
    so_far = progress.answer
    try:
        watch(progress._replace(answer=(lambda: {"input": name, **so_far()}) if so_far else None))
    except Exception as error:
        raise _WatcherFailed(error) from None


@final
class Growth:
    """Hands on each part of a `view` of an input's answer once, and as soon as it is known."""

    def __init__(self, view: Callable[[Answer], Sequence[Any]], hand_on: Callable[[Any], None]) -> None:
        self._view, self._hand_on, self._known = view, hand_on, 0

    def watch(self, progress: Progress) -> None:
        if progress.answer is not None:
            self._hand_on((whole := self._view(progress.answer()))[self._known :])
            self._known = len(whole)

    def end(self, answer: Answer) -> bool:
        """With the whole answer, or its `error`. Returns whether the input had any."""
        self.watch(Progress(1.0, None if "error" in answer else lambda: answer))
        had_any, self._known = self._known > 0 or "error" not in answer, 0
        return had_any


def predictions(
    model: Pipeline, answering: Callable[[Watch | None], Iterable[Answered]], on_segment: OnSegment | None
) -> list[Prediction]:
    if on_segment is None:
        return [each.prediction for each in answering(None)]
    if not model.task._transcribes:
        raise HaltwiseError(f"on_segment is for speech, and this model's task is {model.names['task']}.")

    def hand_on(segments: Sequence[dict[str, Any]]) -> None:
        for each in segments:
            on_segment(each)

    found = list[Prediction]()
    growth = Growth(lambda answer: [{"input": answer["input"], **each} for each in timed_segments(answer)], hand_on)
    for each in answering(growth.watch):
        growth.end(vars(each.prediction))
        found.append(each.prediction)
    return found


def ranked(
    model: Pipeline, query: str, passages: Iterable[str], top_k: int | None, threshold: float | None, steps: int | None
) -> list[Ranked]:
    if not model.task._ranks:
        raise HaltwiseError(f"rank is for a cross-encoder, and this model's task is {model.names['task']}.")
    if isinstance(passages, str | Mapping) or is_table(passages) or not isinstance(passages, Iterable):
        raise HaltwiseError(f"rank takes a query and a list of passages, and not a {type(passages).__name__}.")
    passages = list(passages)
    if odd := [each for each in (query, *passages) if not isinstance(each, str)]:
        raise HaltwiseError(f"a query and its passages are strings, but one is {repr(odd[0])[:60]}.")
    if top_k is not None and not (isinstance(top_k, Integral) and top_k >= 1):
        raise HaltwiseError(f"top_k is {top_k!r}; it must be a whole number of at least 1, or None for all.")
    policy, model = model.policy_for(threshold, steps), model.asking(top_k=int(top_k or len(passages) or 1))
    outcomes = infer(model, [model.read((query, passages))] if passages else [], policy, 1)
    return [Ranked(each) for outcome in outcomes for each in outcome.answer["ranking"]]


def _answered(example: Example, result: Outcome | Exception, index: int, skip_errors: bool) -> Answered:
    name = _input_name(example.source, index)
    if isinstance(result, Outcome):
        return Answered(example, prediction_of(name, result), result)
    try:
        with located(example.where):
            raise result
    except Exception as error:
        if not (skip_errors or example.error):
            raise
        return Answered(example, Prediction(input=name, error=describe(error)), None)


def _read_in_chunks(
    model: Pipeline, examples: Iterable[Example], size: int, source_of: Callable[[Example], Any]
) -> Iterator[list[tuple[Example, _Read]]]:
    """Each example with what was read, or why not. A failure or a long recording is a chunk of its own."""
    chunk, held = list[tuple[Example, _Read]](), 0
    try:
        for example in examples:
            try:
                item = HaltwiseError(example.error) if example.error else model.read(source_of(example))
            except Exception as error:
                item = error
            if not (isinstance(item, Sample) or example.error):
                yield chunk
                yield [(example, item)]
                chunk, held = [], 0
                continue
            chunk.append((example, item))
            held += item._bytes if isinstance(item, Sample) else 0
            if len(chunk) == size or held > _CHUNK_BYTES:
                yield chunk
                chunk, held = [], 0
    except Exception:  # A table is damaged part way.
        yield chunk
        raise
    yield chunk


def _infer_sound(run: Callable[[Any], list[Outcome]], items: Sequence[_Read]) -> list[Outcome | Exception]:
    """An input may yet fail in the model, or in a later window. It is found by halving."""
    sound = [each for each in items if not isinstance(each, Exception)]
    try:
        found = iter(run(sound))
        return [each if isinstance(each, Exception) else next(found) for each in items]
    except Exception as error:
        if len(sound) == 1:
            return [each if isinstance(each, Exception) else error for each in items]
    halves = items[: len(items) // 2], items[len(items) // 2 :]
    return [each for half in halves for each in _infer_sound(run, half)]


def prediction_of(name: Any, outcome: Outcome) -> Prediction:
    answer = {key: value for key, value in outcome.answer.items() if not key.startswith("_")}
    answer = {key: value.tolist() if isinstance(value, Mask) else value for key, value in answer.items()}
    return Prediction(input=name, **answer, steps=[each for each in outcome.shown_depths if each])


def _input_name(source: Any, index: int) -> Any:
    if isinstance(source, tuple) and (pair := as_pair(source)):
        return list(pair)
    if isinstance(source, Mapping):
        return {name: _input_name(part, index) for name, part in source.items()}
    return as_known(os.fspath(source)) if isinstance(source, str | os.PathLike) else index
