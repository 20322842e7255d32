"""After the last update: chooses each stream's threshold on validation, and writes the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haltwise.analysis.palette import depth_histogram
from haltwise.analysis.selection import choose_depths, threshold_for_steps
from haltwise.analysis.sweep import Sweep
from haltwise.analysis.tracing import validation_trace
from haltwise.deploy.folder import TRACE, write_folder
from haltwise.errors import HaltwiseError
from haltwise.training.checkpoint import Checkpoint
from haltwise.training.preparation import Prepared
from haltwise.training.reporting import flat_scores, under
from haltwise.training.tracking import Tracker


def choose_and_write(folder: Path, streams: Mapping[str, Prepared], checkpoint: Checkpoint, tracker: Tracker) -> None:
    for name, stream in streams.items():
        bundle, cap = stream.bundle, stream.bundle.config.core.max_steps
        bundle.validation, bundle.has_gate = _choose(stream), stream.objective.trains_gate
        chosen = bundle.validation["chosen"]
        bundle.threshold = chosen.get("threshold")
        final = flat_scores(chosen, "final", cap)
        final["final/fixed_steps"] = bundle.validation["fixed_steps"]
        if bundle.threshold is not None:
            final["final/threshold"] = bundle.threshold
        tracker.log_metrics({under(name, key): value for key, value in final.items()}, checkpoint.position.updates)
        tracker.log_figure(depth_histogram(chosen["depth_shares"], cap), under(name, "depth_histogram.png"))
    traced = validation_trace({name: (each.bundle, each.validation) for name, each in streams.items()}, TRACE)
    bundles, records = ({name: getattr(each, part) for name, each in streams.items()} for part in ("bundle", "record"))
    try:
        write_folder(folder, bundles, records, traced, checkpoint=checkpoint.mark)
    except HaltwiseError as error:
        raise HaltwiseError(f"{error} The training is kept: mend that, and pass --resume.") from error


def _choose(stream: Prepared) -> dict[str, Any]:
    sweep, halting = Sweep(stream.bundle, stream.validation), stream.bundle.config.halting
    threshold = halting.threshold
    if threshold is None and halting.target_steps is not None:
        threshold = threshold_for_steps(sweep, halting.target_steps)
    return choose_depths(sweep, halting.max_drop, halts=stream.halts, threshold=threshold)
