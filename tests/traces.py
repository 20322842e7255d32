"""Traces with planted depths."""

import numpy as np
import pandas as pd

from haltwise.report.profiles import profiles
from haltwise.report.tracefile import Details, checked


def planted(examples=200, segments=10, *, seed=0, shift=0.0, slope=0.0, by_class=0.0, by_error=0.0, modality="text"):
    """Each example has a level of its own, so its segments are far from independent."""
    generator = np.random.default_rng(seed)
    labels, is_wrong = generator.integers(0, 5, examples), generator.random(examples) < 0.3
    levels = generator.normal(3.5 + shift + by_class * labels + by_error * is_wrong, 1)
    example, segment = np.divmod(np.arange(examples * segments), segments)
    depths = generator.normal(levels[example] + slope * (segment / segments - 0.5), 0.4)
    return pd.DataFrame(
        {
            "example": example,
            "modality": modality,
            "segment": segment,
            "tokens": generator.integers(1, 4, len(example)),
            "steps": depths.round().clip(1, 8).astype(int),
            "max_steps": 8,
            "start": segment * 0.5,
            "end": segment * 0.5 + 0.5,
            "unit": "second",
            "label": [f"class {each}" for each in labels[example]],
            "loss": generator.random(examples)[example],
            "correct": ~is_wrong[example],
            "threshold": 0.9,
        }
    )


def profile(name="a", frame=None, **options):
    (only,) = profiles(name, checked(planted(**options) if frame is None else frame, name), Details(), is_only=False)
    return only
