"""After the last update: chooses each stream's threshold on validation, and writes the model."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from haltwise.errors import HaltwiseError
from haltwise.evaluation.selection import choose_depths, threshold_for_steps
from haltwise.evaluation.sweep import Sweep
from haltwise.evaluation.tracing import validation_trace
from haltwise.inference.folder import TRACE, write_folder
from haltwise.inference.loaded import Calibration, LoadedModel
from haltwise.report.style import depth_histogram
from haltwise.tracking.tracker import Tracker
from haltwise.training.checkpoint import Checkpoint
from haltwise.training.preparation import Prepared
from haltwise.training.reporting import flat_scores, under


def choose_and_write(
    folder: Path, streams: Mapping[str, Prepared], checkpoint: Checkpoint, tracker: Tracker
) -> dict[str, LoadedModel]:
    models = {}
    for name, stream in streams.items():
        validation, cap = _choose(stream), stream.loaded.config.core.max_steps
        chosen, threshold = validation["chosen"], validation["chosen"].get("threshold")
        calibration = Calibration(threshold=threshold, has_gate=stream.objective.trains_gate, validation=validation)
        models[name] = replace(stream.loaded, calibration=calibration)
        final = flat_scores(chosen, "final", cap) | {"final/fixed_steps": validation["fixed_steps"]}
        final |= {} if threshold is None else {"final/threshold": threshold}
        tracker.log_metrics({under(name, key): value for key, value in final.items()}, checkpoint.position.updates)
        tracker.log_figure(depth_histogram(chosen["depth_shares"], cap), under(name, "depth_histogram.png"))
    traced = validation_trace({name: (models[name], each.validation) for name, each in streams.items()}, TRACE)
    records = {name: each.record for name, each in streams.items()}
    try:
        write_folder(folder, models, records, traced, checkpoint=checkpoint.mark)
    except HaltwiseError as error:
        raise HaltwiseError(f"{error} The training is kept: mend that, and pass --resume.") from error
    return models


def _choose(stream: Prepared) -> dict[str, Any]:
    sweep, halting = Sweep(stream.loaded, stream.validation), stream.loaded.config.halting
    threshold = halting.threshold
    if threshold is None and halting.target_steps is not None:
        threshold = threshold_for_steps(sweep, halting.target_steps)
    return choose_depths(sweep, halting.max_drop, halts=stream.halts, threshold=threshold)
