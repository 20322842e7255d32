"""Checks of the components that hold no weights: modalities, readers and problems."""

import os
import pickle
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure
from torch import nn

from haltwise.data.discovery import find_examples, read_request
from haltwise.data.fingerprints import fingerprint
from haltwise.interfaces.problem import Case, Problem
from haltwise.interfaces.reader import Reader, ReadRequest
from haltwise.interfaces.samples import Sample
from haltwise.interfaces.task import Task
from haltwise.registry.plugins import Entry
from haltwise.testing.fixtures import Fixtures
from haltwise.testing.harness import Harness, Skip, demand
from haltwise_runtime.examples import Example
from haltwise_runtime.options import parse_options
from haltwise_runtime.samples import check_values

_NO_DATA = "pass --data PATH with something that it reads."
_READ = """
import pickle, sys
out, sys.stdout = sys.stdout.buffer, sys.stderr
sys.path[:] = pickle.load(sys.stdin.buffer)
cls, options, state, sources = pickle.load(sys.stdin.buffer)
modality = cls(options)
modality.restore(state)
pickle.dump([modality.read(source) for source in sources], out)
"""


def segments(harness: Harness) -> None:
    for sample in harness.samples:
        _check_segments(sample, "read")


def _check_segments(sample: Sample, method: str) -> None:
    ids, places = sample.segments.ids, sample.segments.places
    demand(
        ids.dtype in (torch.int32, torch.int64),
        f"{method} gives segment ids of type {ids.dtype}. Call .long() on them.",
    )
    demand(
        places.dim() == 2 and places.shape[1] in (2, 4, 6) and places.shape[1] == 2 * ids.dim(),
        f"{method} gives places of shape {tuple(places.shape)} for ids of shape {tuple(ids.shape)}. Give a row for "
        "each segment: (start, end) for ids along one axis, or (x0, y0, x1, y1) for ids along two.",
    )
    demand(
        ids.min() >= 0 and ids.max() < len(places),
        f"{method} gives segment ids from {int(ids.min())} to {int(ids.max())}, but {len(places)} places. Number the "
        "segments from 0, with a row of places for each; haltwise.windows and haltwise.stretches do both.",
    )
    starts, ends = places.double().chunk(2, dim=1)
    demand(
        places.isfinite().all() and (starts <= ends).all() and (starts < ends).any(),
        f"{method} gives a segment that does not end after it starts. Places are (start, end), not (start, length).",
    )
    demand(
        len(places) == 1 or len(places.unique(dim=0)) > 1,
        f"{method} puts every segment in the same place. Give each its own start and end in the source.",
    )
    if ids.dim() == 1 and (ids.diff() >= 0).all():
        demand(
            (starts.diff(dim=0) >= 0).all(),
            f"{method} gives segments that follow one another, but their places do not. List places in order of id. "
            "For clusters, give the first and last place of each one's members.",
        )
    demand(
        isinstance(sample.segments.unit, str) and sample.segments.unit, 'the places have no unit. Name one: "second".'
    )


def repeatable(harness: Harness) -> None:
    modality = harness.loaded.modality
    held = [name for name, value in vars(modality).items() if isinstance(value, nn.Module) and list(value.parameters())]
    demand(
        not held,
        f"the weights in {', '.join(held)} are neither trained nor saved. Move them to the encoder.",
    )
    for source, sample in zip(harness.sources, harness.samples, strict=True):
        demand(
            is_same(modality.read(source), sample),
            "two readings of an input differ. Move what is random to augment, and what is learned to fit.",
        )
        demand(
            is_same(modality.read(modality.decode(source)), sample),
            "read(decode(source)) differs from read(source). Let decode only bring the file into memory.",
        )


def augmentation(harness: Harness) -> None:
    modality = harness.loaded.modality
    for source in harness.sources:
        sample = modality.read(source)
        sample = replace(sample, values=sample.values.clone())
        ids = sample.segments.ids.clone()
        before = Sample(sample.values.clone(), replace(sample.segments, ids=ids))
        varied = modality.augment(sample)
        demand(isinstance(varied, Sample), "augment must return a haltwise.Sample.")
        demand(is_same(sample, before), "augment changes the sample that it is given, which is cached. Change a copy.")
        check_values(varied, sample.channels)
        _check_segments(varied, "augment")


def drawing(harness: Harness) -> None:
    harness.loaded.modality.draw(harness.sources[-1], Figure().subplots())


def is_same(first: Sample, second: Sample) -> bool:
    pairs = ((first.values, second.values), (first.segments.ids, second.segments.ids))
    return all(
        one.shape == other.shape and torch.allclose(one.double(), other.double(), atol=1e-5) for one, other in pairs
    )


def restraint(entry: Entry, fixtures: Fixtures) -> None:
    """Every reader is asked about every user's data, so it must neither fail on nor claim what is not its own."""
    (folder := fixtures.scratch / "empty").mkdir(exist_ok=True)
    (file := fixtures.scratch / "unknown.x7q").write_bytes(bytes(range(256)))
    reader, request = _reader(entry, fixtures)
    for path, kind in ((folder, "an empty folder"), (file, "a file of an unknown type")):
        demand(not reader.recognises(path, request), f"it recognises {kind}. Look at the ending or the layout.")


def examples(entry: Entry, fixtures: Fixtures) -> None:
    reader, request = _reader(entry, fixtures)
    data = fixtures.packaged_data if fixtures.data is None else fixtures.data
    if not isinstance(data, str | Path):
        raise Skip(_NO_DATA)
    path = Path(data)
    inside = sorted(path.iterdir()) if path.is_dir() else []
    claimed = [each for each in (path, *inside) if reader.recognises(each, request)]
    if not claimed and fixtures.data is None:
        raise Skip(_NO_DATA)
    demand(claimed, f"it does not recognise {path}. Mend recognises, or pass other --data.")
    first, second = (list(reader.read(claimed[0], request)) for _ in range(2))
    demand(first and all(isinstance(each, Example) for each in first), "read must yield haltwise.Example objects.")
    demand(
        all(isinstance(each.where, str) and each.where for each in first),
        'give each Example a place, such as "a.csv:12".',
    )
    demand(
        [each.where for each in first] == [each.where for each in second],
        "two readings give the examples in different orders. Sort the files.",
    )
    options = fixtures.layers.resolve().data.model_copy(update={"reader": entry.name})
    find_examples(claimed[0], request, fixtures.registry, options)


def _reader(entry: Entry, fixtures: Fixtures) -> tuple[Reader, ReadRequest]:
    cls, registry, options = entry.load(), fixtures.registry, fixtures.layers.resolve().data
    given, kind = options.options if options.reader in (None, entry.name) else {}, (*cls._kinds(), "label")[0]
    reader = cls(parse_options(cls.Options, given, "data.options"))
    task = next((each for each in registry.load_all("task").values() if each.target_kind == kind), Task)
    return reader, read_request(options, task, registry.load_all("modality").values())


def cases(entry: Entry) -> None:
    cls = entry.load()
    problem: Problem = cls(parse_options(cls.Options, {}, "problem"))
    for length in (problem.shortest, problem.shortest + 7):
        first, again = ([problem.case(length, random.Random(seed)) for seed in range(8)] for _ in range(2))
        demand(all(isinstance(each, Case) for each in first), "case must return a haltwise.Case.")
        demand(
            len({tuple(fingerprint(each.input) for each in draw) for draw in (first, again)}) == 1,
            "case gives other inputs for the same generator. Draw from that generator alone.",
        )


def another_process(harness: Harness) -> None:
    """Python hashes strings differently in each process, and so orders sets of them differently."""
    modality = harness.loaded.modality
    try:
        given = pickle.dumps((type(modality), modality.options, harness.loaded.states["modality"], harness.sources))
        child = subprocess.run(
            [sys.executable, "-P", "-c", _READ],
            input=pickle.dumps(sys.path) + given,
            env={**os.environ, "PYTHONHASHSEED": "random"},
            capture_output=True,
            check=True,
        )
    except (pickle.PicklingError, AttributeError, TypeError, subprocess.CalledProcessError) as error:
        raise Skip("its class or its inputs cannot be sent there. Put the class in a file, and check that.") from error
    for theirs, ours in zip(pickle.loads(child.stdout), harness.samples, strict=True):
        demand(
            is_same(theirs, ours),
            "an input is read differently in another process, so a saved model would fail. Python's hash() and the "
            "order of a set change from one to the next: use zlib.crc32, or a sorted vocabulary from fit.",
        )
