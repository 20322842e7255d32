"""Writes the page that compares where models spend their steps, its figures, and its record in MLflow."""

import base64
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib.resources import files
from pathlib import Path
from typing import Any
from urllib.parse import quote

from haltwise.config.schema import Tracking
from haltwise.outputs import write_outputs
from haltwise.progress import tracked
from haltwise.report import charts, findings
from haltwise.report.figures import for_print, of_panel
from haltwise.report.groups import grouped
from haltwise.report.profiles import SETTINGS, Profile
from haltwise.report.style import as_image, depth_colour, ink_on, render
from haltwise.report.tracefile import SCORE_LOGITS, UNKNOWN_SCORE

_CHARTED_GROUPS, _CHARTED_CONTRASTS, _LISTED_CONTRASTS, _COLOURED_STEPS = 12, 10, 66, 24
_Key = tuple[str, str]  # A kind of chart, and the name of its group, if it has one.


def write_report(
    profiles: Sequence[Profile],
    path: Path,
    figures: str | os.PathLike[str] | None,
    track: bool,
    uri: str | None,
    benchmarks: Mapping[str, Mapping[str, Any]] | None,
) -> dict[str, Any]:
    pairs = grouped(profiles)
    groups = [group for group, _ in pairs]
    contrasts = findings.contrasts(groups)
    across, warnings = findings.across(groups, contrasts), findings.warnings(groups)
    drawn, saved = dict[_Key, bytes](), dict[str, bytes]()
    for key, stem, chart in _charts(groups, contrasts, has_panels=track or figures is not None):
        drawn[key] = saved[f"{stem}.png"] = as_image(chart.figure)
        saved |= {} if figures is None else for_print(stem, chart)
    write_outputs({path: _page(pairs, contrasts, drawn, path, findings=across, warnings=warnings, timed=benchmarks)})
    if figures is not None:
        write_outputs({Path(figures).expanduser() / name: content for name, content in saved.items()})
    return {
        "out": str(path),
        "run_id": _track(path, saved, profiles, uri) if track else None,
        "findings": across,
        "warnings": warnings,
        "sources": [{**_summary(each), "seed": _seeds(each)[0], "path": each.origin.path or None} for each in profiles],
        "groups": [
            {**_summary(group), "seeds": _seeds(group), "sources": [each.name for each in members]}
            for group, members in pairs
        ],
        "differences": [
            {
                "deeper": each.deeper.name,
                "shallower": each.shallower.name,
                "steps": asdict(each.steps),
                "share_of_cap": asdict(each.share_of_cap),
                "cliffs_delta": asdict(each.delta),
                "paired_examples": each.paired,
                "compares_seeds": each.compares_seeds,
                "is_clear": each.is_clear,
            }
            for each in contrasts
        ],
    }


def _charts(
    groups: Sequence[Profile], contrasts: Sequence[findings.Contrast], *, has_panels: bool
) -> Iterator[tuple[_Key, str, charts.Chart]]:
    """Each with its place in the page, and its files' stem."""
    for kind, chart in charts.overview(groups, contrasts[:_CHARTED_CONTRASTS]).items():
        yield (kind, ""), kind, chart
    for number, group in enumerate(tracked(charted := groups[:_CHARTED_GROUPS], "Drawing"), start=1):
        stem = f"{number}-" + re.sub(r"\W+", "-", group.name)[:40].strip("-")
        for kind, draw in charts.OF_PROFILES.items():
            if found := draw(group, charted):
                yield (kind, group.name), f"{stem}-{kind}", found
        for index, exhibit in enumerate(group.details.exhibits if group.details and has_panels else (), start=1):
            for part, panel in enumerate(exhibit.panels, start=1):
                yield ("panel", ""), f"{stem}-{exhibit.kind}-{index}.{part}", of_panel(exhibit, panel)


def _page(
    pairs: Sequence[tuple[Profile, list[Profile]]],
    contrasts: Sequence[findings.Contrast],
    drawn: Mapping[_Key, bytes],
    path: Path,
    **told: Any,
) -> bytes:
    script = (files("haltwise.report") / "templates/explorer.js").read_text("utf-8")
    colours = [depth_colour(step) for step in range(1, _COLOURED_STEPS + 1)]
    return render(
        "report.html",
        pairs=pairs,
        groups=[group for group, _ in pairs],
        charted=[group for group, _ in pairs[:_CHARTED_GROUPS]],
        contrasts=contrasts[:_LISTED_CONTRASTS],
        contrast_count=len(contrasts),
        charts=drawn,
        script=script,
        script_digest=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        constants={
            "logits": SCORE_LOGITS.tolist(),
            "unknown": UNKNOWN_SCORE,
            "tints": [(e, ink_on(e)) for e in colours],
        },
        settings=SETTINGS,
        within=findings.within,
        classes=charts.shown_classes,
        setting=findings.setting,
        share=findings.share,
        link=lambda target: _link(Path(target), path),
        **told,
    )


def _link(target: Path, page: Path) -> str:
    """From the page, so that it names no folder above both, and holds when they are moved together."""
    if target.drive != page.absolute().drive:
        return target.as_uri()
    return "./" + quote(os.fsencode(Path(os.path.relpath(target, page.parent)).as_posix()))


def _seeds(profile: Profile) -> list[int | str | None]:
    return [int(each) if each.isdecimal() else each or None for each in profile.seeds]


def _summary(profile: Profile) -> dict[str, Any]:
    estimates = {
        "wrong_less_right": profile.wrong_less_right,
        "loss_correlation": profile.with_loss,
        "length_correlation": profile.with_length,
        "explained_by_class": profile.from_class,
        "explained_by_position": profile.from_position,
    }
    steps, overall = profile.steps_interval, profile.details and profile.details.overall
    return {
        "name": profile.name,
        "modality": profile.modality,
        "split": profile.settings.get("split"),
        "examples": len(profile.keys),
        "segments": profile.segments,
        "mean_steps": steps.value,
        "interval": asdict(steps),
        "max_steps": profile.cap,
        "share_of_cap": profile.share_of_cap.value,
        "depth_shares": profile.shares,
        "metric": profile.details and profile.details.metric,
        "quality": overall and dict(zip(("value", "low", "high"), overall.bounded("quality"), strict=True)),
        "saved_by_inputs": profile.saved_by_inputs.value,
        "saved_by_segments": profile.saved_by_segments.value,
        "regions": {
            kind: {"examples": each.examples, "is_within_inputs": each.is_within}
            | {name: asdict(getattr(each, name)) for name in ("on", "off", "difference")}
            for kind, each in profile.by_region.items()
        },
        **{name: each and asdict(each) for name, each in estimates.items()},
        "findings": findings.within(profile),
    }


def _track(report: Path, figures: Mapping[str, bytes], profiles: Sequence[Profile], uri: str | None) -> str | None:
    """The report is already written, so a store that fails costs only its record."""
    from haltwise.tracking.tracker import Tracker

    tracker = Tracker(Tracking(uri=uri), f"compare {report.stem}")
    with tracker.running():
        tracker.log_params({"sources": {str(n): each.origin.path or each.name for n, each in enumerate(profiles, 1)}})
        tracker.log_sources([(each.name, each.origin.run) for each in profiles])
        tracker.log_content(report.read_bytes(), report.name)
        for name in (each for each in figures if each.endswith(".png")):
            tracker.log_content(figures[name], f"figures/{name}")
    return tracker.run_id
