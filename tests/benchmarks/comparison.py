"""Where text, images and speech spend their steps: three seeds of each, all held to one share of their caps."""

import shutil

from detectors import ROAD_SIGNS
from harness import by_seed
from racing import race

import haltwise

BUDGET = 0.4
SPEECH = by_seed("an4", "an4", "an4", "trainer.max_time=8m")
_TAGGER = ("--init=sentence-transformers/all-MiniLM-L6-v2", "trainer.max_time=4m", "trainer.max_epochs=null")
_TUNING = ("optimizer.pretrained_lr=1e-4", "core.exit_ratio=0.25", "data.batch_size=16", "core.rotary=false")


def comparison(harness):
    """wikigold has no training split, so its taggers learn from its validation split, and hold out a part of that."""
    (names := harness.folder / "wikigold").mkdir(exist_ok=True)
    for theirs, ours in (("validation", "train"), ("test", "test")):
        shutil.copyfile(harness.data / f"wikigold/{theirs}.conll", names / f"{ours}.conll")
    runs = {"text": by_seed("tagger", "tag", names, *_TAGGER, *_TUNING), "images": ROAD_SIGNS, "speech": SPEECH}
    harness.trained_apart({name: run for each in runs.values() for name, run in each.items()})
    models = {modality: list(map(harness.load, each)) for modality, each in runs.items()}
    data = {"text": names, "images": harness.data / "roadsigns", "speech": harness.data / "an4"}
    page, figures = harness.folder / "comparison.html", harness.folder / "comparison"
    report = haltwise.compare(models, page, figures=figures, track=False, data=data, budget=BUDGET, split="test")
    return {
        "budget": BUDGET,
        "groups": {each["name"]: each | {"sources": len(each["sources"])} for each in report["groups"]},
        "races": {name: [race(each, data[name], batches=4) for each in models[name]] for name in ("text", "speech")},
    }
