"""Detectors under the cascade: on road signs, from DINOv2 and from scratch, and untuned on blood cells."""

from harness import by_seed
from racing import race

import haltwise

ROAD_SIGNS = by_seed("roadsigns", "roadsigns", "roadsigns")
_FIXED = ("halting.objective=fixed", "core.max_steps=2", "core.exits=none", "seed=1")


def dinov2(harness):
    return harness.trained("roadsigns-dinov2", "roadsigns-dinov2", "roadsigns", "seed=1")


def detection(harness):
    return race(dinov2(harness), harness.data / "roadsigns", batches=2)


def detection_from_scratch(harness):
    """Three seeds, and a model of two steps that trained as long: that is their mean depth, rounded up."""
    *models, rival = harness.trained_apart(ROAD_SIGNS | {"roadsigns-fixed": ("roadsigns", "roadsigns", *_FIXED)})
    return {"seeds": [race(each, harness.data / "roadsigns", 2, {"trained fixed": rival}) for each in models]}


def detection_untuned(harness):
    """Also the score of its export in int8."""
    data, model = harness.data / "bccd", harness.trained("bccd-auto", "detect", "bccd", "--init=auto")
    export = harness.made("bccd-auto-int8", haltwise.export, model, int8=True)
    return race(model, data, batches=1) | {"int8": haltwise.evaluate(export, data)["metrics"]}
