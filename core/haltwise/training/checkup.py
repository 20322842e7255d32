"""Training's checks of the data, with a report in place of the training."""

import json
import math
import os
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from haltwise.config.layers import ALONE, ConfigSource, Layers, Overrides, read_layers
from haltwise.data.datasets import source_of
from haltwise.data.discovery import DataSource
from haltwise.data.problems import Problem, Problems, gathering, give_notices
from haltwise.data.store import SampleStore
from haltwise.inference.folder import check_stream
from haltwise.interfaces.fusion import Fused
from haltwise.interfaces.modality import Modality
from haltwise.registry.registry import Plugins, Registry
from haltwise.report.pictures import save_picture
from haltwise.training.automatic import with_automatic_init
from haltwise.training.init_checkpoint import InitCheckpoint, init_checkpoints, with_core_of
from haltwise.training.preparation import Prepared, prepare
from haltwise_runtime.errors import HaltwiseError, as_known, describe, diverted_notices

_DRAWN_EXAMPLES = 9
_PREVIEWED_EXAMPLES = 5


def check_data(
    config: ConfigSource,
    data: DataSource,
    *,
    picture: str | os.PathLike[str] | None = None,
    stream: str | None = None,
    overrides: Overrides = (),
    plugins: Plugins = (),
) -> dict[str, Any]:
    """What `haltwise data check --json` prints. Bad examples are listed under `problems`, not raised.

    `picture` names a PNG file, in which to draw a few training examples with their targets.
    """
    path = None if picture is None else Path(picture).expanduser()
    if path is not None and path.suffix.lower() != ".png":
        raise HaltwiseError(f"the picture is a PNG, so {path} must end in .png.")
    layers = with_automatic_init(read_layers(config, overrides), data, registry := Registry(plugins))
    with init_checkpoints(layers.given("init"), registry) as inits:
        streams = (with_core_of(inits[0], layers) if inits else layers).streams()
        return _check_streams(streams, stream, data, partial(_check, registry=registry, inits=inits), path)


def _check_streams(
    streams: Mapping[str, Layers],
    stream: str | None,
    data: DataSource,
    check: Callable[[Layers, DataSource, Path | None], dict[str, Any]],
    path: Path | None,
) -> dict[str, Any]:
    if ALONE in streams:
        return check(streams[check_stream(stream or ALONE, streams)], data, path)
    given: Mapping[Any, Any] = data if isinstance(data, Mapping) and stream in (None, *data) else {stream: data}
    if None in given:
        raise HaltwiseError(f"this config is joint. Give --data NAME=PATH for any of {', '.join(streams)}.")
    reports = {
        name: check(streams[check_stream(name, streams)], given[name], path and path.with_stem(f"{path.stem}-{name}"))
        for name in ([stream] if stream else given)
    }
    if len(reports) == 1:
        return reports.popitem()[1]
    return {"is_usable": all(each["is_usable"] for each in reports.values()), "streams": reports}


def _check(
    layers: Layers, data: DataSource, path: Path | None, registry: Registry, inits: Sequence[InitCheckpoint]
) -> dict[str, Any]:
    problems: Problems = {}
    prepared = None
    try:
        with gathering(problems):
            prepared = prepare(layers, data, registry, inits)
    except HaltwiseError:
        give_notices(problems)  # There will be no report, and they may explain why.
        raise
    report: dict[str, Any] = {
        "modality": None,
        "task": None,
        "splits": {},
        "groups": {},
        "counted": None,
        "classes": {},
        "sizes": None,
        "preview": [],
        "picture": None,
    }
    if prepared is not None:
        report |= _describe(prepared)
        if path is not None:
            try:
                _draw(prepared, path)
                report["picture"] = str(path)
            except Exception as error:
                problems[Problem("", f"there is no picture: {describe(error)} See --picture.", is_error=False)] = None
    is_usable = not any(problem.is_error for problem in problems)
    return {"is_usable": is_usable, **report, "problems": [asdict(problem) for problem in problems]}


def _describe(prepared: Prepared) -> dict[str, Any]:
    loaded = prepared.loaded
    firsts = {id(example): index for index, example in reversed(list(enumerate(prepared.train.examples)))}
    train = prepared.train.part(sorted(firsts.values()))  # It may hold an example once for each of its windows.
    stores = {"train": train, "validation": prepared.validation, "test": prepared.test}
    counts = {name: Counter[str]() for name in stores}
    for name, store in stores.items():
        for target in store.targets:
            counts[name].update(loaded.task.count(target))
    extents = sorted((extent for store in stores.values() for extent in store.extents), key=math.prod)
    quantiles = [[round(side, 2) for side in extents[index]] for index in (0, len(extents) // 2, -1)]
    return {
        "modality": loaded.config.modality.name,
        "task": loaded.config.task.name,
        "splits": {name: len(store) for name, store in stores.items()},
        "groups": {name: len({each.group for each in store.examples} - {None}) for name, store in stores.items()},
        "counted": loaded.task.counted,
        "classes": {
            label: {name: counts[name][label] for name in stores}
            for label, _ in sum(counts.values(), Counter[str]()).most_common()
        },
        "sizes": {
            "unit": prepared.train.unit,
            **dict(zip(("smallest", "median", "largest"), quantiles, strict=True)),
        },
        "preview": [_preview(train, index) for index in range(len(train))[:_PREVIEWED_EXAMPLES]],
    }


def _preview(store: SampleStore, index: int) -> dict[str, Any]:
    example = store.examples[index]

    def shown(modality: Modality, source: Any) -> Any:
        if isinstance(modality, Fused):
            return {name: shown(part, modality.source_of(source, name)) for name, part in modality.parts.items()}
        if modality.is_inline and isinstance(text := modality.decode(source), str | tuple):
            return text
        return as_known(os.fspath(source) if isinstance(source, str | os.PathLike) else example.where)

    with diverted_notices():  # They were given at the first reading.
        answer = store.task.as_answer(store.targets[index])
        target = next(iter(answer.values())) if len(answer) == 1 else answer
        target = store.task.caption(answer) if store.task._has_masks else target
        preview = {"input": shown(store.modality, source_of(example)), "target": target}
    if store.unit == "second":
        preview["seconds"] = round(store.extents[index][0], 2)
    return dict(
        json.loads(json.dumps(preview, default=lambda each: each.tolist() if hasattr(each, "tolist") else str(each)))
    )


def _draw(prepared: Prepared, path: Path) -> None:
    store = prepared.train
    chosen = random.Random(0).sample(range(len(store)), min(len(store), _DRAWN_EXAMPLES))
    shown = [(store.examples[index], store.task.as_answer(store.targets[index])) for index in chosen]
    save_picture(prepared.loaded, shown, path)
