"""After the last update: chooses each stream's threshold on validation, and writes the model."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from haltwise.errors import HaltwiseError
from haltwise.evaluation.selection import choose_depths, threshold_for_steps
from haltwise.evaluation.sweep import Sweep
from haltwise.evaluation.tracing import validation_trace
from haltwise.inference.folder import TRACE, write_folder
from haltwise.report.palette import depth_histogram
from haltwise.tracking.tracker import Tracker
from haltwise.training.checkpoint import Checkpoint
from haltwise.training.preparation import Prepared
from haltwise.training.reporting import flat_scores, under


def choose_and_write(folder: Path, streams: Mapping[str, Prepared], checkpoint: Checkpoint, tracker: Tracker) -> None:
    for name, stream in streams.items():
        loaded, cap = stream.loaded, stream.loaded.config.core.max_steps
        loaded.validation, loaded.has_gate = _choose(stream), stream.objective.trains_gate
        chosen = loaded.validation["chosen"]
        loaded.threshold = chosen.get("threshold")
        final = flat_scores(chosen, "final", cap)
        final["final/fixed_steps"] = loaded.validation["fixed_steps"]
        if loaded.threshold is not None:
            final["final/threshold"] = loaded.threshold
        tracker.log_metrics({under(name, key): value for key, value in final.items()}, checkpoint.position.updates)
        tracker.log_figure(depth_histogram(chosen["depth_shares"], cap), under(name, "depth_histogram.png"))
    traced = validation_trace({name: (each.loaded, each.validation) for name, each in streams.items()}, TRACE)
    models, records = ({name: getattr(each, part) for name, each in streams.items()} for part in ("loaded", "record"))
    try:
        write_folder(folder, models, records, traced, checkpoint=checkpoint.mark)
    except HaltwiseError as error:
        raise HaltwiseError(f"{error} The training is kept: mend that, and pass --resume.") from error


def _choose(stream: Prepared) -> dict[str, Any]:
    sweep, halting = Sweep(stream.loaded, stream.validation), stream.loaded.config.halting
    threshold = halting.threshold
    if threshold is None and halting.target_steps is not None:
        threshold = threshold_for_steps(sweep, halting.target_steps)
    return choose_depths(sweep, halting.max_drop, halts=stream.halts, threshold=threshold)
