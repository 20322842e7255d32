"""Runs the demo through the public API, as a user's script would."""

import itertools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import haltwise
from haltwise.demo.files import write_audio_boards, write_digits, write_scenes, write_speech, write_text_boards
from haltwise.progress import say
from haltwise.registry.registry import Plugins

REPORT = "report.html"
_STOPS: dict[str, tuple[Callable[[Path], None], str]] = {
    "image": (write_digits, "handwritten digits"),
    "text": (write_text_boards, "a board game in words: follow the jumps until they end on a colour"),
    "audio": (write_audio_boards, "the same game, played as beeps"),
    "speech": (write_speech, "transcribing words that are little tunes, some of them faint"),
    "objects": (write_scenes, "finding discs, squares and triangles"),
}
_BATCH_SIZE = 256  # These models are tiny: in small batches Python's overhead, not depth, would set their time.


def run_demo(out: Path | None, device: str | None, plugins: Plugins) -> tuple[Path, dict[str, dict[str, Any]]]:
    """The folder written, and each model's benchmark."""
    if out is None:
        names = itertools.chain(["demo"], (f"demo-{number}" for number in itertools.count(2)))
        out = next(folder for folder in (Path("runs", name) for name in names) if not folder.exists())
    for taken in (out / name for name in ("data", REPORT, *_STOPS) if (out / name).exists()):
        raise haltwise.HaltwiseError(f"{taken} is already there. Choose another --out.")
    reports = {}
    for number, (name, (write, about)) in enumerate(_STOPS.items(), start=1):
        say(f"\n[{number}/{len(_STOPS)}] {name}: {about}")
        data = out / "data" / name
        write(data)
        model = haltwise.train(f"demo-{name}", data, out / name, device=device, plugins=plugins)
        reports[name] = haltwise.bench(model, data, batch_size=_BATCH_SIZE)
    haltwise.compare([out / name for name in _STOPS], out / REPORT)
    return out, reports
