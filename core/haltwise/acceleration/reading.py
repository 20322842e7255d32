"""Reads as many of the user's inputs as there is time for, and settles what is promised on them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from haltwise.acceleration.inputs import Dealt, Inputs, TooFew, evenly
from haltwise.config.layers import ALONE
from haltwise.data.cache import SampleCache
from haltwise.data.discovery import DataSource
from haltwise.data.problems import first_cause, reporting
from haltwise.data.splits import Record
from haltwise.data.store import SampleStore
from haltwise.evaluation.fastest import examples_to_certify
from haltwise.evaluation.promise import Promise
from haltwise.inference.datasets import data_examples, unlabelled_examples
from haltwise.inference.loaded import LoadedModel
from haltwise.inference.predictor import Model
from haltwise_runtime.errors import HaltwiseError, attempt, notice
from haltwise_runtime.examples import Example, Excerpt
from haltwise_runtime.predicting import BATCH_SIZE
from haltwise_runtime.running import infer

MAX_DROP = 0.01
_STRETCH_S = 25


class Read(NamedTuple):
    promise: Promise
    keys: Dealt[list[str]]
    stores: Dealt[SampleStore]


class _NoLabels(HaltwiseError):
    pass


def with_promise(
    loaded: LoadedModel,
    read: Callable[[Promise], Read],
    max_drop: float | None,
    agreement: float | None,
    confidence: float | None,
    usual_drop: float = MAX_DROP,
) -> Read:
    """With labels, if they are there and sound, and no agreement is asked for."""
    agreeing = Promise("agreement", round(1 - (agreement or loaded.task.default_agreement), 9))
    if agreement is not None or confidence is not None:
        return read(agreeing if max_drop is None else Promise("risk", max_drop))
    try:
        with attempt():
            return read(Promise("drop", usual_drop if max_drop is None else max_drop))
    except TooFew:
        if max_drop is not None or not loaded.task._transcribes:
            raise
        found = read(agreeing)
        notice("too few inputs have labels, so stretches of them are to agree with the model's own answers.")
        return found
    except HaltwiseError as error:
        found = read(agreeing)
        if max_drop is not None:
            way_out = "--max-drop needs sound labels; without them, give --agreement. In the search for labels:"
            raise HaltwiseError(f"{way_out} {first_cause(error)}") from error
        if not isinstance(error, _NoLabels):
            notice(f"going on without the labels, to agree with the model's own answers. {first_cause(error)}")
        return found


def read_inputs(
    loaded: LoadedModel,
    data: DataSource,
    record: Record,
    confidence: float | None,
    seconds: float,
    promise: Promise,
    *,
    fits: bool,
) -> Read:
    """As many inputs as can be read and run in so many `seconds`."""
    is_labelled, cache = promise.measure == "drop", SampleCache.of(loaded.config.data)
    examples: Sequence[Example] = ()
    try:
        with reporting():
            find = data_examples if is_labelled else unlabelled_examples
            examples = find(Model({ALONE: loaded}, Path()), data, skips_test=True)
    except HaltwiseError as error:
        raise (_NoLabels(first_cause(error)) if is_labelled and not examples else error) from None

    if loaded.task._transcribes and not is_labelled:
        examples = [each for example in examples for each in _stretches(loaded, example)]

    def store_of(indices: Sequence[int], cache: SampleCache | None) -> SampleStore:
        given = [inputs.examples[index] for index in indices], loaded.modality, loaded.task, cache
        return SampleStore(*given, channels=loaded.channels, is_labelled=is_labelled)

    with reporting():
        certifying = 0 if confidence is None else examples_to_certify(promise.tolerance, confidence)
        inputs = Inputs(examples, record, fits=fits, held=promise.examples_needed, certifying=certifying)
        probe = store_of(evenly(range(len(inputs.keys)), BATCH_SIZE), None)
        # With no sound example, go on only to report the problems.
        dealt = inputs.deal(int(seconds / _seconds_an_input(loaded, probe)) if len(probe) else len(inputs.keys))
        store = store_of(used := [index for part in dealt for index in part], cache)
    places = {index: place for place, index in enumerate(used)}
    stores = Dealt(*(store.part([places[index] for index in part]) for part in dealt))
    return Read(promise, Dealt(*([inputs.keys[index] for index in part] for part in dealt)), stores)


def _stretches(loaded: LoadedModel, example: Example) -> list[Example]:
    """A long recording as many inputs."""
    is_file = isinstance(example.source, Path) and example.split != "test"
    if (count := int((is_file and loaded.modality._extent(example.source)) or 0) // _STRETCH_S) < 2:
        return [example]
    starts = map(str, range(0, count * _STRETCH_S, _STRETCH_S))
    excerpts = (Excerpt(example.source, {"offset": each, "duration": str(_STRETCH_S)}, each) for each in starts)
    return [replace(example, source=each) for each in excerpts]


def _seconds_an_input(loaded: LoadedModel, store: SampleStore) -> float:
    """To read, and to run at full depth. It is timed on more and more, until the time says something."""
    count, seconds, policy = 1, 0.0, loaded.halting.fixed(loaded.config.core.max_steps)
    infer(loaded, [store[0]], policy, 1)
    while seconds < 1 and count < BATCH_SIZE:
        count *= 2
        started = time.monotonic()
        infer(loaded, [store[index] for index in evenly(range(len(store)), count)], policy, BATCH_SIZE)
        seconds = time.monotonic() - started
    return seconds / count
