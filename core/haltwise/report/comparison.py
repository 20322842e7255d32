"""One page that compares where models spend their steps."""

import os
import re
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from haltwise.config.schema import Tracking
from haltwise.outputs import check_output, write_outputs
from haltwise.progress import tracked
from haltwise.report import charts, findings
from haltwise.report.profiles import SETTINGS, Profile
from haltwise.report.sources import Sources, read_profiles
from haltwise.report.style import as_image, render

_CHARTED_CONTRASTS = 10


def compare(
    sources: Sources,
    out: str | os.PathLike[str],
    *,
    figures: str | os.PathLike[str] | None = None,
    track: bool = True,
    tracking_uri: str | None = None,
) -> dict[str, Any]:
    """Write the report to the HTML file `out`, and return what `haltwise compare --json` prints.

    A source is a trace, as a CSV file or a DataFrame, or a model, its folder or its MLflow run's id or name, which
    stand for its validation trace. A dict names them. `figures` is a folder in which to save each figure as a PNG.
    """
    path = check_output(out, ".html")
    profiles = read_profiles(sources, tracking_uri)
    contrasts = findings.contrasts(profiles)
    across, warnings = findings.across(profiles, contrasts), findings.warnings(profiles)
    within, drawn = list(map(findings.within, profiles)), _draw(profiles, contrasts)
    pngs = _named_pngs(profiles, drawn) if track or figures is not None else {}
    told = {"findings": across, "warnings": warnings, "within": within, "settings": SETTINGS}
    helpers = {"classes": charts.shown_classes, "setting": findings.setting, "share": findings.share}
    page = render("report.html", profiles=profiles, contrasts=contrasts, charts=drawn, **told, **helpers)
    write_outputs({path: page})
    if figures is not None:
        write_outputs({Path(figures).expanduser() / name: png for name, png in pngs.items()})
    return {
        "out": str(path),
        "run_id": _track(path, pngs, tracking_uri) if track else None,
        "findings": across,
        "warnings": warnings,
        "sources": [{**_summary(each), "findings": said} for each, said in zip(profiles, within, strict=True)],
        "differences": [
            {
                "deeper": each.deeper.name,
                "shallower": each.shallower.name,
                "steps": asdict(each.steps),
                "cliffs_delta": asdict(each.delta),
                "is_clear": each.is_clear,
            }
            for each in contrasts
        ],
    }


def _draw(profiles: Sequence[Profile], contrasts: Sequence[findings.Contrast]) -> dict[str, dict[str, bytes]]:
    """Each kind of chart, by the name of its profile."""
    drawn = {
        kind: {each.name: as_image(figure) for each in profiles if (figure := draw(each))}
        for kind, draw in tracked(list(charts.OF_PROFILES.items()), "Drawing")
    }
    drawn["means"] = {"": as_image(charts.means(profiles))}
    drawn["differences"] = {"": as_image(charts.differences(contrasts[:_CHARTED_CONTRASTS]))} if contrasts else {}
    return drawn


def _named_pngs(profiles: Sequence[Profile], drawn: dict[str, dict[str, bytes]]) -> dict[str, bytes]:
    stems = {
        each.name: f"{number}-" + re.sub(r"\W+", "-", each.name)[:40].strip("-") + "-"
        for number, each in enumerate(profiles, 1)
    }
    pngs = {f"{stems.get(name, '')}{kind}.png": png for kind, each in drawn.items() for name, png in each.items()}
    for profile in profiles:
        for number, exhibit in enumerate(profile.details.exhibits if profile.details else (), start=1):
            for part, panel in enumerate(exhibit.panels, start=1):
                pngs[f"{stems[profile.name]}{exhibit.kind}-{number}.{part}.png"] = charts.panel_png(
                    panel, profile.most_steps
                )
    return pngs


def _summary(profile: Profile) -> dict[str, Any]:
    estimates = {
        "wrong_less_right": profile.wrong_less_right,
        "loss_correlation": profile.with_loss,
        "length_correlation": profile.with_length,
        "explained_by_class": profile.from_class,
        "explained_by_position": profile.from_position,
    }
    return {
        "name": profile.name,
        "modality": profile.modality,
        "examples": len(profile.depths),
        "segments": profile.segments,
        "mean_steps": profile.mean_steps,
        "max_steps": profile.cap,
        "depth_shares": profile.shares,
        "saved_by_inputs": profile.saved_by_inputs,
        "saved_by_segments": profile.saved_by_segments,
        **{name: each and asdict(each) for name, each in estimates.items()},
    }


def _track(report: Path, pngs: dict[str, bytes], uri: str | None) -> str | None:
    """The report is already written, so a store that fails costs only its record."""
    from haltwise.tracking.tracker import Tracker

    tracker = Tracker(Tracking(uri=uri), f"compare {report.stem}")
    with tracker.running():
        tracker.log_content(report.read_bytes(), report.name)
        for name, png in pngs.items():
            tracker.log_content(png, f"figures/{name}")
    return tracker.run_id
