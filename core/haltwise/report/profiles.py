"""Boils the trace of one model, stream or part down to what the report shows. Every mean is over tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, final

import numpy as np
import pandas as pd

from haltwise.report.explorer import Explorable, explorable
from haltwise.report.statistics import FEWEST_EXAMPLES, Estimate, Measure, Numbers, correlation, explained
from haltwise.report.tracefile import BETWEEN_REGIONS, Details, Point, StreamDetails
from haltwise_runtime.errors import HaltwiseError, notice

CONFIDENCE = 0.99  # Each profile is asked several questions, so 95% would often find something by chance.
SETTINGS = {
    "split": "split",
    "matched": "goal",
    "max_steps": "cap on steps",
    "min_steps": "least depth",
    "threshold": "threshold",
    "penalty": "penalty",
    "objective": "objective",
    "stop_rule": "stop rule",
    "gates": "choice of gates",
    "segment_tokens": "segment size in tokens",
}
ANY_REGION = "any region"
_PLACES, _TILES, _FIRST_SEGMENTS, _LENGTHS = 10, 8, 32, 8
_FEWEST_IN_CLASS, _MOST_CLASSES, _MOST_REGIONS = 3, 1000, 20


class Origin(NamedTuple):
    """Where a trace came from."""

    path: str = ""
    run: str = ""  # Its training run's key in MLflow.


class OnRegion(NamedTuple):
    on: Estimate
    off: Estimate
    lead: Measure
    is_within: bool  # Whether the lead is within inputs. If regions cover whole inputs, it can only be between them.
    most_steps: float = np.inf

    @property
    def examples(self) -> int:
        return self.lead.examples

    @property
    def difference(self) -> Estimate:
        return self.lead.estimate(CONFIDENCE).clipped(-self.most_steps, self.most_steps)


@final
@dataclass(frozen=True, kw_only=True)
class Profile:
    """Of one seed, or of several together."""

    name: str
    modality: str
    settings: dict[str, Any]
    details: StreamDetails | None
    origin: Origin
    kin: tuple[Any, ...]  # Equal for profiles that differ only in their seeds.
    seeds: tuple[str, ...]  # Empty text for one that is not known.
    explorable: Explorable
    is_part: bool  # Of a fused input, in which one part may rightly need a single step.
    has_segment_labels: bool
    segments: int
    cap: int
    at_cap: float  # The share of the tokens that reach it.
    shares: list[float]  # Of the tokens, at each depth up to the cap, or to twice that with a second pass.
    keys: Numbers  # A number for each example, which is the same in every trace of it, in rising order.
    depths: Numbers  # By seed and example.
    steps: Measure
    share_of_cap: Measure
    saved_by_inputs: Estimate
    saved_by_segments: Estimate
    by_region: dict[str, OnRegion]
    by_outcome: dict[str, tuple[int, Estimate]]
    wrong_less_right: Estimate | None
    with_loss: Estimate | None
    by_length: list[tuple[float, Estimate]]
    with_length: Estimate | None
    by_class: dict[str, tuple[int, Estimate]]  # Shallowest first, with the examples that have each.
    from_class: Estimate | None
    place_shape: tuple[int, ...]
    by_place: dict[int, tuple[int, Estimate]]  # By the cell of a row or a grid.
    from_position: Estimate | None
    members: tuple["Profile", ...] = ()  # Each seed's own, if there are several.

    @property
    def most_steps(self) -> int:
        return len(self.shares)

    @property
    def mean_steps(self) -> float:
        return self.steps.value

    @property
    def steps_interval(self) -> Estimate:
        """Few seeds would stretch it past what is possible."""
        return self.steps.estimate().clipped(0, self.most_steps)

    @property
    def halts(self) -> bool:
        return self.settings.get("stop_rule") != "none"

    def uses(self, point: Point) -> bool:
        """Whether a point of its adaptive curve is at its own threshold."""
        return bool(abs(point.setting - self.settings.get("threshold", -1)) < 1e-6)


def profiles(
    name: str, frame: pd.DataFrame, details: Details, *, is_only: bool, path: str = "", room: int = 0
) -> Iterator[Profile]:
    """One for each stream, and for each part of fused inputs. The explorer has `room` for so many of its segments."""
    if frame.empty:
        raise HaltwiseError(f"the trace {name} has no rows.")
    blank = pd.Categorical.from_codes(np.zeros(len(frame), np.int8), [""])
    frame = frame.assign(**{key: blank for key in ("stream", "part") if key not in frame})
    if frame.duplicated(["stream", "modality", "example", "segment"]).any():
        raise HaltwiseError(f"the trace {name} has a segment twice. Give traces one by one, rather than joined.")
    frame = frame.iloc[np.lexsort((frame["segment"], _in_order(frame["example"])))]
    one_input = ["stream", "example"] if _is_filled(frame, "part") else ["stream", "example", "modality"]
    frame = frame.assign(
        input_end=frame.groupby(one_input, sort=False, observed=True)["steps"].transform("max"),
        row=frame.groupby("stream", observed=True).cumcount(),
    )
    groups, unused = frame.groupby(["stream", "part", "modality"], sort=False, observed=True), dict(details.streams)
    for (stream, part, modality), rows in groups:
        own, whole = details.streams.get(str(stream)), frame["example"][frame["stream"] == stream]
        if own and own.examples != whole.nunique():
            notice(f"the curves and pictures of {name} are for other examples than its rows, and are left out.")
            own = None
        shown = explorable(rows, own.courses if own else None, len(whole), room * len(rows) // len(frame))
        own = own.model_copy(update={"courses": None}) if unused.pop(str(stream), None) and own else None
        words = "" if is_only and stream else name, stream, part or (modality if not stream and len(groups) > 1 else "")
        told = {"details": own, "explorable": shown, "origin": Origin(path, details.run or "")}
        yield _profile(" / ".join(str(word) for word in words if word), rows, told)


def _in_order(examples: pd.Series) -> Numbers:
    """A rank for each row's example: by its number, where all are numbers, since a spreadsheet may have sorted them."""
    codes, names = pd.factorize(examples)
    numbers = pd.to_numeric(np.asarray(names), errors="coerce")
    return np.asarray(codes if np.isnan(numbers).any() else numbers.argsort().argsort()[codes])


def _keys(firsts: pd.DataFrame) -> Numbers:
    """By content, or else by name or number. Pairing examples that are not alike gains nothing, and does no harm."""
    column = next((each for each in ("fingerprint", "input") if _is_filled(firsts, each)), "example")
    names = firsts[[column]].assign(copy=firsts.groupby(column, observed=True).cumcount())
    names = names if column == "fingerprint" else names.assign(modality=firsts["modality"])
    return np.asarray(pd.util.hash_pandas_object(names, index=False))


def _profile(name: str, rows: pd.DataFrame, told: dict[str, Any]) -> Profile:
    numbers, steps, tokens = pd.factorize(rows["example"])[0], rows["steps"].to_numpy(), rows["tokens"].to_numpy()
    firsts = rows.iloc[np.unique(numbers, return_index=True)[1]]
    order = (keys := _keys(firsts)).argsort()
    examples, firsts, first = order.argsort()[numbers], firsts.iloc[order], rows.iloc[0]
    cap = int(rows["max_steps"].max())
    lengths, taken, to_end = (np.bincount(examples, tokens * each) for each in (1, steps, rows["input_end"].to_numpy()))
    correct, loss = (
        firsts[key].to_numpy() if key in rows else np.full(len(keys), np.nan) for key in ("correct", "loss")
    )
    outcomes = {"right": correct == 1, "wrong": correct == 0}
    by_outcome = {key: Measure.ratio(taken * own, lengths * own) for key, own in outcomes.items() if own.any()}
    errors = by_outcome["wrong"].less(by_outcome["right"]) if len(by_outcome) == 2 else None
    sizes = np.searchsorted(np.unique(np.quantile(lengths, np.linspace(0, 1, _LENGTHS + 1)[1:])), lengths)
    settings = {key: first[key] for key in SETTINGS if key in rows and pd.notna(first[key]) and first[key] != ""}
    setup = [first["setup"]] if first.get("setup") else [each for each in settings.items() if each[0] != "threshold"]
    examined = hash(keys[order].tobytes()), hash(tuple(firsts.get("label", ())))
    depths, has_loss = taken / lengths, np.isfinite(loss)
    return Profile(
        name=name,
        modality=str(first["modality"]),
        settings={**settings, "segment_tokens": float(np.median(tokens))},
        **told,
        kin=(*setup, *(first.get(key) for key in ("stream", "part", "modality", "task")), *examined),
        seeds=(str(first.get("seed", "")),),
        is_part=bool(first["part"]),
        has_segment_labels=_is_filled(rows, "segment_label"),
        segments=len(rows),
        cap=cap,
        at_cap=float(tokens[steps >= cap].sum() / tokens.sum()),
        shares=(
            np.bincount(steps.astype(int), tokens, (1 + (steps.max() > cap)) * cap + 1)[1:] / tokens.sum()
        ).tolist(),
        keys=keys[order],
        depths=depths[None],
        steps=Measure.ratio(taken, lengths),
        share_of_cap=Measure.ratio(taken, cap * lengths),
        saved_by_inputs=Measure.ratio(cap * lengths - to_end, cap * lengths).estimate(),
        saved_by_segments=Measure.ratio(to_end - taken, cap * lengths).estimate(),
        by_region=_regions(rows, examples, steps, tokens),
        by_outcome={key: (each.examples, each.estimate()) for key, each in by_outcome.items()},
        wrong_less_right=errors.estimate(CONFIDENCE) if errors and errors.examples >= FEWEST_EXAMPLES else None,
        with_loss=correlation(loss[has_loss], depths[has_loss], CONFIDENCE),
        by_length=[
            (lengths[own].mean(), Measure.ratio(taken[own], lengths[own]).estimate())
            for own in (sizes == each for each in np.unique(sizes))
        ],
        with_length=correlation(lengths, depths, CONFIDENCE),
        **_classes(rows, examples, steps, tokens),
        **_positions(rows, examples, steps, tokens),
    )


def _is_filled(rows: pd.DataFrame, column: str) -> bool:
    return column in rows and bool(rows[column].ne("").any())


def _regions(rows: pd.DataFrame, examples: Numbers, steps: Numbers, tokens: Numbers) -> dict[str, OnRegion]:
    """The commonest kinds, after all of them together if there are several."""
    if not _is_filled(rows, "region"):
        return {}
    codes, cells = pd.factorize(rows["region"])
    holders: dict[str, list[int]] = {}
    for code, cell in enumerate(cells):
        for kind in filter(None, cell.split(BETWEEN_REGIONS)):
            holders.setdefault(kind, []).append(code)
    counts, found = np.bincount(codes), {}
    kinds = sorted(holders, key=lambda kind: (-counts[holders[kind]].sum(), kind))[:_MOST_REGIONS]
    anywhere = {ANY_REGION: [code for code, cell in enumerate(cells) if cell]} if len(kinds) > 1 else {}
    for kind, own in (anywhere | {kind: holders[kind] for kind in kinds}).items():
        if not (is_on := np.isin(codes, own)).all():
            sums, totals = (
                np.array([np.bincount(examples, each * side) for side in (is_on, ~is_on)])
                for each in (tokens * steps, tokens)
            )
            found[kind] = _on_region(sums, totals)
    return found


def _on_region(sums: Numbers, totals: Numbers) -> OnRegion:
    """From steps and tokens, by side and example. An input that is deeper throughout gives no lead."""
    on, off = map(Measure.ratio, sums, totals)
    weights = totals.prod(axis=0) / totals.sum(axis=0)  # As in a regression with a level for each example.
    leads = np.subtract(*(sums / totals.clip(min=1)))
    lead = Measure.ratio(weights * leads, weights) if weights.any() else on.less(off)
    return OnRegion(on.estimate(), off.estimate(), lead, bool(weights.any()))


def _by_category(
    categories: Numbers, examples: Numbers, steps: Numbers, tokens: Numbers
) -> dict[int, tuple[int, Estimate]]:
    """For the commonest: how many examples have each, and its depth."""
    pairs, members = np.unique(categories * (examples.max() + 1) + examples, return_inverse=True)
    sums, totals = np.bincount(members, tokens * steps), np.bincount(members, tokens)  # Of a category in one example.
    ends = (counts := np.bincount(pairs // (examples.max() + 1))).cumsum()
    own = {int(n): slice(ends[n] - counts[n], ends[n]) for n in (-counts).argsort()[:_MOST_CLASSES] if counts[n]}
    return {n: (int(counts[n]), Measure.ratio(sums[each], totals[each]).estimate()) for n, each in sorted(own.items())}


def _classes(rows: pd.DataFrame, examples: Numbers, steps: Numbers, tokens: Numbers) -> dict[str, Any]:
    """By what lies in each segment, or else by the example's label, unless labels seldom repeat."""
    key = "segment_label" if _is_filled(rows, "segment_label") else "label"
    classes, names = pd.factorize(rows[key]) if key in rows else (examples, [])
    if len(names) < 2 or (key == "label" and 2 * len(names) > examples.max()):
        return {"by_class": {}, "from_class": None}
    ranked = sorted(_by_category(classes, examples, steps, tokens).items(), key=lambda each: each[1][1].value)
    by_class = {str(names[index]): each for index, each in ranked if each[0] >= _FEWEST_IN_CLASS}
    return {"by_class": by_class, "from_class": explained(examples, classes, steps, tokens, CONFIDENCE)}


def _positions(rows: pd.DataFrame, examples: Numbers, steps: Numbers, tokens: Numbers) -> dict[str, Any]:
    """By where a segment lies in its input, or by how many come before it, whichever explains more."""
    if len(rows) == examples.max() + 1:
        return {"place_shape": (), "by_place": {}, "from_position": None}
    ranks = rows["segment"].groupby(examples).cumcount().to_numpy(int)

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
    found = (explained(examples, each, steps, tokens, CONFIDENCE) for each in (places, ranks.clip(max=_FIRST_SEGMENTS)))
    return {
        "place_shape": tuple(shape),
        "by_place": _by_category(places, examples, steps, tokens),
        "from_position": max(filter(None, found), key=lambda each: each.value, default=None),
    }
