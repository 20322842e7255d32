"""Joins the profiles that differ only in their seeds."""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

from haltwise.report.profiles import CONFIDENCE, OnRegion, Profile
from haltwise.report.sources import distinct
from haltwise.report.statistics import Estimate, Measure, over_seeds
from haltwise.report.tracefile import Point, StreamDetails

_CLAIMS = {"wrong_less_right": (-np.inf, np.inf), "with_loss": (-1, 1), "with_length": (-1, 1)}  # With their bounds.
_CLAIMS |= {"from_class": (0, 1), "from_position": (0, 1)}


def grouped(profiles: Sequence[Profile]) -> list[tuple[Profile, list[Profile]]]:
    """Each group as one profile, and its members. One whose seed is unknown, or is there already, starts another."""
    groups: list[list[Profile]] = []
    for each in profiles:
        akin = (group for group in groups if group[0].kin == each.kin and all(group[0].seeds + each.seeds))
        if group := next((group for group in akin if all(one.seeds != each.seeds for one in group)), None):
            group.append(each)
        else:
            groups.append([each])
    return list(zip(distinct([each[0] if len(each) == 1 else _joined(each) for each in groups]), groups, strict=True))


def _joined(members: Sequence[Profile]) -> Profile:
    """Its pictures and its settings are the first seed's. Of several caps, it is drawn under the highest."""
    first, longest = members[0], max(each.most_steps for each in members)

    def of(field: str) -> list[Any]:
        return [getattr(each, field) for each in members]

    claims: dict[str, Any] = {
        key: over_seeds(of(key), CONFIDENCE).clipped(*ends) if all(of(key)) else None for key, ends in _CLAIMS.items()
    }
    by_class, caps = _by_key(of("by_class"), _counted), sorted({*of("cap")})
    return replace(
        first,
        name=_common_name(of("name")),
        members=tuple(members),
        seeds=sum(of("seeds"), ()),
        details=_details(members),
        settings=first.settings | ({} if len(caps) == 1 else {"max_steps": f"{caps[0]} to {caps[-1]}"}),
        cap=caps[-1],
        at_cap=fmean(of("at_cap")),
        shares=np.mean([np.pad(each, (0, longest - len(each))) for each in of("shares")], axis=0).tolist(),
        depths=np.concatenate(of("depths")),
        steps=Measure.over_seeds(of("steps")),
        share_of_cap=Measure.over_seeds(of("share_of_cap")),
        saved_by_inputs=over_seeds(of("saved_by_inputs")),
        saved_by_segments=over_seeds(of("saved_by_segments")),
        **claims,
        by_region=_by_key(of("by_region"), partial(_on_region, longest)),
        by_outcome=_by_key(of("by_outcome"), _counted),
        by_class=dict(sorted(by_class.items(), key=lambda each: each[1][1].value)),
        by_place=_by_key(of("by_place"), _counted),
        by_length=[(each[0][0], over_seeds([one[1] for one in each])) for each in zip(*of("by_length"), strict=False)],
    )


def _common_name(names: Sequence[str]) -> str:
    """`digits/seed-1` and `digits/seed-2` make `digits`. A stream or a part stays."""
    heads, (_, slash, tail) = [name.partition(" / ")[0] for name in names], names[0].partition(" / ")
    shared = os.path.commonprefix(heads)  # noqa: RUF071
    shared = shared if len({*heads}) == 1 else re.sub(r"([\W_]+(seed|s))?[\W_]*\d*$", "", shared)
    return (shared if shared not in ("", "seed") else "+".join(heads)) + slash + tail


def _by_key(tables: Sequence[Mapping[Any, Any]], join: Callable[[list[Any]], Any]) -> dict[Any, Any]:
    return {key: join([each[key] for each in tables]) for key in tables[0] if all(key in each for each in tables)}


def _counted(rows: Sequence[tuple[int, Estimate]]) -> tuple[int, Estimate]:
    return round(fmean(count for count, _ in rows)), over_seeds([each for _, each in rows])


def _on_region(most_steps: int, rows: Sequence[OnRegion]) -> OnRegion:
    on, off, leads, are_within, _ = zip(*rows, strict=True)
    inside, outside = (over_seeds(each).clipped(0, most_steps) for each in (on, off))
    return OnRegion(inside, outside, Measure.over_seeds(leads), all(are_within), most_steps)


def _details(members: Sequence[Profile]) -> StreamDetails | None:
    if len(known := [each.details for each in members if each.details]) < len(members):
        return None
    overall, changes = [each.overall for each in known if each.overall], dict[str, Any]()
    for kind in ("fixed", "noise"):
        curves = [getattr(each, kind) for each in known]
        count = min(map(len, curves))  # Caps may differ, so each seed keeps its last point, which is its full depth.
        rows = zip(*(each[: count - 1] + each[-1:] for each in curves), strict=True) if count else ()
        changes[kind] = [_point(each, "mean_steps" if kind == "noise" else "quality") for each in rows]
    for kind in ("adaptive", "shuffled"):
        changes[kind] = _thresholds(members, [getattr(each, kind) for each in known])
    changes["overall"] = _point(overall, "quality") if len(overall) == len(known) else None
    return known[0].model_copy(update=changes)


def _thresholds(members: Sequence[Profile], curves: Sequence[Sequence[Point]]) -> list[Point]:
    """Seeds have thresholds of their own. Those in use make one point, and the others are joined by their rank."""
    in_use = [[each for each in curve if member.uses(each)] for member, curve in zip(members, curves, strict=True)]
    others = [[each for each in curve if each not in own] for curve, own in zip(curves, in_use, strict=True)]
    count = min(map(len, others))
    ranked = [[curve[round(at)] for at in np.linspace(0, len(curve) - 1, count)] for curve in others]
    rows = [*zip(*in_use, strict=False), *zip(*ranked, strict=True)]
    return sorted((_point(each, "quality") for each in rows), key=lambda each: each.mean_steps)


def _point(points: Sequence[Point], varying: str) -> Point:
    found = over_seeds([Estimate(*each.bounded(varying)) for each in points])
    means = {key: fmean(getattr(each, key) for each in points) for key in ("mean_steps", "quality")}
    return Point(setting=points[0].setting, low=found.low, high=found.high, **means)
