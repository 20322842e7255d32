"""Runs the demo through the public API, as a user's script would."""

import itertools
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import haltwise
from haltwise.demo import files
from haltwise.progress import say
from haltwise.registry.registry import Plugins

REPORT = "report.html"
_REPEATS = 4


class _Stop(NamedTuple):
    preset: str
    write: Callable[[Path], None]
    about: str


_STOPS = {
    "text": _Stop("demo-stories", files.write_stories, "tagging each jump of a board game, amid prose, with its end"),
    "objects": _Stop(
        "demo-outlines",
        partial(files.write_scenes, make=partial(files.make_scene, is_sparse=True)),
        "finding a few thin outlines in a large picture",
    ),
    "speech": _Stop(
        "demo-dialogues",
        partial(files.write_speech, make=files.make_dialogue),
        "transcribing words that are little tunes, between long pauses",
    ),
    "image": _Stop("demo-digits", files.write_digits, "for contrast, handwritten digits, which have no background"),
    "audio": _Stop("demo-tunes", files.write_tunes, "for contrast, naming a single tune, which takes little depth"),
}


def run_demo(out: Path | None, device: str | None, plugins: Plugins) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The folder written, and each model's benchmark."""
    if out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(folder for folder in (Path("runs", name) for name in names) if not folder.exists())
    for taken in (out / name for name in ("data", REPORT, *_STOPS) if (out / name).exists()):
        raise haltwise.HaltwiseError(f"{taken} is already there. Choose another --out.")
    reports = {}
    for number, (name, (preset, write, about)) in enumerate(_STOPS.items(), start=1):
        say(f"\n[{number}/{len(_STOPS)}] {name}: {about}")
        data = out / "data" / name
        write(data)
        model = haltwise.train(preset, data, out / name, device=device, plugins=plugins)
        reports[name] = haltwise.bench(model, data, repeats=_REPEATS)
    haltwise.compare([out / name for name in _STOPS], out / REPORT, benchmarks=reports)
    return out, reports
