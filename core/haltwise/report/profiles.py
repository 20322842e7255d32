"""Boils the trace of one model, stream or part down to what the report shows."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, final

import numpy as np
import pandas as pd

from haltwise.report.statistics import FEWEST_EXAMPLES, Estimate, Numbers, correlation, difference, explained, mean
from haltwise.report.tracefile import Details, Point, StreamDetails
from haltwise_runtime.errors import HaltwiseError, notice

CONFIDENCE = 0.99  # Each profile is asked several questions, so 95% would often find something by chance.
SETTINGS = {
    "max_steps": "cap on steps",
    "min_steps": "least depth",
    "threshold": "threshold",
    "penalty": "penalty",
    "objective": "objective",
    "stop_rule": "stop rule",
    "segment_tokens": "segment size in tokens",
}
_PLACES, _TILES, _FIRST_SEGMENTS, _LENGTHS = 10, 8, 32, 8
_FEWEST_IN_CLASS, _MOST_CLASSES = 3, 1000


@final
@dataclass(frozen=True, kw_only=True)
class Profile:
    name: str
    modality: str
    settings: dict[str, Any]
    details: StreamDetails | None
    is_part: bool  # Of a fused input, in which one part may rightly need a single step.
    has_segment_labels: bool
    segments: int
    cap: int
    shares: list[float]  # Of the tokens, at each depth up to the cap, or to twice that with a second pass.
    saved_by_inputs: float
    saved_by_segments: float
    depths: Numbers  # Each example's mean.
    by_outcome: dict[str, tuple[int, Estimate]]
    wrong_less_right: Estimate | None
    with_loss: Estimate | None
    by_length: list[tuple[float, Estimate]]
    with_length: Estimate | None
    by_class: list[tuple[str, int, Estimate]]  # Shallowest first, with the examples that have each.
    from_class: Estimate | None
    by_place: Numbers | None  # A row of means, or a grid of them.
    from_position: Estimate | None

    @property
    def most_steps(self) -> int:
        return len(self.shares)

    @property
    def mean_steps(self) -> float:
        return sum(depth * share for depth, share in enumerate(self.shares, start=1))

    @property
    def halts(self) -> bool:
        return self.settings.get("stop_rule") != "none"

    def uses(self, point: Point) -> bool:
        """Whether a point of its adaptive curve is at its own threshold."""
        return bool(abs(point.setting - self.settings.get("threshold", -1)) < 1e-6)


def profiles(name: str, frame: pd.DataFrame, details: Details, *, is_only: bool) -> Iterator[Profile]:
    """One for each stream, and for each part of fused inputs. The streams of the only source need no prefix."""
    if frame.empty:
        raise HaltwiseError(f"the trace {name} has no rows.")
    frame = frame.assign(**{key: "" for key in ("stream", "part") if key not in frame})
    if frame.duplicated(["stream", "modality", "example", "segment"]).any():
        raise HaltwiseError(f"the trace {name} has a segment twice. Give traces one by one, rather than joined.")
    one_input = ["stream", "example"] if _is_filled(frame, "part") else ["stream", "example", "modality"]
    ends = frame.groupby(one_input, sort=False)["steps"].transform("max")
    groups = frame.assign(input_end=ends).groupby(["stream", "part", "modality"], sort=False)
    unused = dict(details.streams)
    for (stream, part, modality), rows in groups:
        own = unused.pop(str(stream), None)
        if own and own.examples != rows["example"].nunique():
            notice(f"the curves and pictures of {name} are for other examples than its rows, and are left out.")
            own = None
        needs_modality = not stream and len(groups) > 1
        words = "" if is_only and stream else name, stream, part or (modality if needs_modality else "")
        yield _profile(" / ".join(str(word) for word in words if word), str(modality), rows, own)


def _profile(name: str, modality: str, rows: pd.DataFrame, details: StreamDetails | None) -> Profile:
    examples, steps, tokens = pd.factorize(rows["example"])[0], rows["steps"].to_numpy(), rows["tokens"].to_numpy()
    firsts, cap = rows.iloc[np.unique(examples, return_index=True)[1]], int(rows["max_steps"].max())
    lengths, passes = np.bincount(examples, tokens), 2 if steps.max() > cap else 1
    depths, to_end = np.bincount(examples, tokens * steps) / lengths, (tokens * rows["input_end"]).sum()
    correct, loss = (
        firsts[key].to_numpy() if key in rows else np.full(len(depths), np.nan) for key in ("correct", "loss")
    )
    right, wrong, has_loss = depths[correct == 1], depths[correct == 0], np.isfinite(loss)
    sizes = np.searchsorted(np.unique(np.quantile(lengths, np.linspace(0, 1, _LENGTHS + 1)[1:])), lengths)
    settings = {key: rows[key].iloc[0] for key in SETTINGS if key in rows and pd.notna(rows[key].iloc[0])}
    return Profile(
        name=name,
        modality=modality,
        settings={**settings, "segment_tokens": float(np.median(tokens))},
        details=details,
        is_part=bool(rows["part"].iloc[0]),
        has_segment_labels=_is_filled(rows, "segment_label"),
        segments=len(rows),
        cap=cap,
        shares=(np.bincount(steps.astype(int), tokens, passes * cap + 1)[1:] / tokens.sum()).tolist(),
        saved_by_inputs=float(1 - to_end / (cap * tokens.sum())),
        saved_by_segments=float((to_end - tokens @ steps) / (cap * tokens.sum())),
        depths=depths,
        by_outcome={key: (len(each), mean(each)) for key, each in (("right", right), ("wrong", wrong)) if len(each)},
        wrong_less_right=difference(wrong, right, CONFIDENCE)[0]
        if min(len(wrong), len(right)) >= FEWEST_EXAMPLES
        else None,
        with_loss=correlation(loss[has_loss], depths[has_loss], CONFIDENCE),
        by_length=[(lengths[sizes == each].mean(), mean(depths[sizes == each])) for each in np.unique(sizes)],
        with_length=correlation(lengths, depths, CONFIDENCE),
        **_classes(rows, examples, steps, tokens),
        **_positions(rows, examples, steps, tokens),
    )


def _is_filled(rows: pd.DataFrame, column: str) -> bool:
    return column in rows and bool(rows[column].ne("").any())


def _classes(rows: pd.DataFrame, examples: Numbers, steps: Numbers, tokens: Numbers) -> dict[str, Any]:
    """By what lies in each segment, or else by the example's label, unless labels seldom repeat."""
    key = "segment_label" if _is_filled(rows, "segment_label") else "label"
    classes, names = pd.factorize(rows[key]) if key in rows else (examples, [])
    if len(names) < 2 or (key == "label" and 2 * len(names) > examples.max()):
        return {"by_class": [], "from_class": None}
    pairs, members = np.unique(classes * (examples.max() + 1) + examples, return_inverse=True)
    depths = np.bincount(members, tokens * steps) / np.bincount(members, tokens)  # Of one class in one example.
    counts = np.bincount(pairs // (examples.max() + 1))
    groups = zip(names, np.split(depths, counts.cumsum()[:-1]), strict=True)
    commonest = sorted(groups, key=lambda group: -len(group[1]))[:_MOST_CLASSES]
    listed = [(str(label), len(each), mean(each)) for label, each in commonest if len(each) >= _FEWEST_IN_CLASS]
    by_class = sorted(listed, key=lambda each: each[2].value)
    return {"by_class": by_class, "from_class": explained(examples, classes, steps, tokens, CONFIDENCE)}


def _positions(rows: pd.DataFrame, examples: Numbers, steps: Numbers, tokens: Numbers) -> dict[str, Any]:
    """By where a segment lies in its input, or by how many come before it, whichever explains more."""
    if len(rows) == examples.max() + 1:
        return {"by_place": None, "from_position": None}
    ranks = rows["segment"].groupby(examples).rank().to_numpy(int) - 1

    def cells(starts: Any, ends: Any, most: int) -> tuple[Numbers, int]:
        starts, ends = pd.Series(np.asarray(starts, float)), pd.Series(np.asarray(ends, float))
        low, high = starts.groupby(examples).transform("min"), ends.groupby(examples).transform("max")
        count = min(most, int(starts.groupby(examples).nunique().median()))
        shares = (((starts + ends) / 2 - low) / (high - low)).fillna(0.5).to_numpy()
        return (shares * count).astype(int).clip(0, count - 1), count

    def has(*keys: str) -> bool:
        return all(key in rows and np.isfinite(rows[key]).all() for key in keys)

    if has("x0", "y0", "x1", "y1"):
        (down, height), (across, width) = cells(rows["y0"], rows["y1"], _TILES), cells(rows["x0"], rows["x1"], _TILES)
        places, shape = down * width + across, [height, width]
    else:
        starts, ends = (rows["start"], rows["end"]) if has("start", "end") else (ranks, ranks + 1)
        places, count = cells(starts, ends, _PLACES)
        shape = [count]
    totals, sums = (np.bincount(places, each, np.prod(shape)) for each in (tokens, tokens * steps))
    found = (explained(examples, each, steps, tokens, CONFIDENCE) for each in (places, ranks.clip(max=_FIRST_SEGMENTS)))
    return {
        "by_place": (sums / np.where(totals > 0, totals, np.nan)).reshape(shape),
        "from_position": max(filter(None, found), key=lambda each: each.value, default=None),
    }
