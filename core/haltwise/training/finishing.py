"""After the last update: chooses each threshold on validation, writes the model, and only then reports on it."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from haltwise.config.schema import Config
from haltwise.evaluation.scoring import drop
from haltwise.evaluation.selection import choose_depths, threshold_for_steps
from haltwise.evaluation.sweep import Sweep
from haltwise.evaluation.tracing import validation_trace
from haltwise.inference.folder import FILES, TRACE, trace_files, write_folder
from haltwise.inference.loaded import LoadedModel
from haltwise.outputs import write_outputs
from haltwise.progress import say
from haltwise.report.style import depth_histogram
from haltwise.tracking.tracker import Tracker
from haltwise.training.capping import best_cap, cut_to
from haltwise.training.preparation import Prepared
from haltwise.training.reporting import flat_scores, under
from haltwise_runtime.calibration import Calibration
from haltwise_runtime.errors import HaltwiseError, describe, optional
from haltwise_runtime.options import Component


def choose_and_write(folder: Path, streams: Mapping[str, Prepared], mark: str) -> dict[str, LoadedModel]:
    """If choosing fails, the model is still written: at full depth, and unmarked, so that `--resume` tries again."""

    def write(models: dict[str, LoadedModel], mark: str | None) -> dict[str, LoadedModel]:
        write_folder(folder, models, {name: each.record for name, each in streams.items()}, checkpoint=mark)
        for earlier in trace_files(folder):
            earlier.unlink()
        return models

    try:
        return write({name: _choose(each) for name, each in streams.items()}, mark)
    except Exception as error:
        try:
            write({name: _at_full_depth(each) for name, each in streams.items()}, None)
        except HaltwiseError as refusal:
            raise HaltwiseError(f"{refusal} The training is kept: mend that, and pass --resume.") from refusal
        raise HaltwiseError(
            f"no threshold could be chosen, so {folder} holds the model at full depth. Mend this, and pass --resume: "
            f"{describe(error)}"
        ) from error


def report(
    folder: Path, models: Mapping[str, LoadedModel], streams: Mapping[str, Prepared], tracker: Tracker, updates: int
) -> None:
    """The final scores and the trace, unless an earlier start of this run got that far, and then the model's files."""
    if not (folder / TRACE).exists():
        for name, loaded in models.items():
            with optional("tracking the final scores"):
                validation, cap = loaded.calibration.validation, loaded.config.core.max_steps
                chosen, threshold = validation["chosen"], validation["chosen"].get("threshold")
                final = flat_scores(chosen, "final", cap) | {"final/fixed_steps": validation["fixed_steps"]}
                final |= {} if threshold is None else {"final/threshold": threshold}
                tracker.log_metrics({under(name, key): value for key, value in final.items()}, updates)
                tracker.log_figure(depth_histogram(chosen["depth_shares"], cap), under(name, "depth_histogram.png"))
        with optional("the trace of validation"):
            traced = validation_trace(
                {name: (models[name], each.validation, each.record) for name, each in streams.items()}
            )
            write_outputs({folder / name: content for name, content in traced.items()})
    with optional("tracking the model"):
        tracker.log_model([*(folder / name for name in FILES), *trace_files(folder)])


def _at_full_depth(stream: Prepared) -> LoadedModel:
    config, threshold = stream.loaded.config, 1.0 if stream.halts else None
    validation = {"max_drop": config.halting.max_drop, "fixed_steps": config.core.max_steps}
    calibration = Calibration(threshold=threshold, has_gate=stream.objective.trains_gate, validation=validation)
    return replace(stream.loaded, calibration=calibration)


def _choose(stream: Prepared) -> LoadedModel:
    """A model is cut to its best cap only if it is then better as validation watched it, which may be with halting."""
    whole = Sweep(stream.loaded, stream.validation)
    if not stream.loaded.config.halting.choose_cap or (cap := best_cap(whole)) == whole.cap:
        return _calibrated(stream, whole)
    cut, task = Sweep(cut_to(stream.loaded, cap), stream.validation), stream.loaded.task
    threshold = stream.watched_policy.threshold or 1.0
    if (gain := drop(task, *(each.scores(each.at(threshold))["metrics"] for each in (whole, cut)))) <= 0:
        return _calibrated(stream, whole)
    say(f"Validation {task.metric} is {gain:.3f} better with a cap of {cap} steps, so the rest are left out.")
    return _calibrated(stream, cut)


def _calibrated(stream: Prepared, sweep: Sweep) -> LoadedModel:
    halting = stream.loaded.config.halting
    threshold = halting.threshold
    if threshold is None and halting.target_steps is not None:
        threshold = threshold_for_steps(sweep, halting.target_steps)
    validation = choose_depths(sweep, halting.max_drop, halts=stream.halts, threshold=threshold)
    threshold = validation["chosen"].get("threshold")
    calibration = Calibration(threshold=threshold, has_gate=stream.objective.trains_gate, validation=validation)
    answers = [each.answer for each in sweep.at(1.0 if threshold is None else threshold)]
    tuned = sweep.loaded.task.options_from_validation(answers, stream.validation.targets)
    changes = {name: each for name, each in tuned.items() if name not in stream.given_task_options}
    task = Component(**sweep.loaded.config.task.model_dump() | changes)
    return as_chosen(sweep.loaded, sweep.loaded.config.model_copy(update={"task": task}), calibration)


def as_chosen(loaded: LoadedModel, config: Config, calibration: Calibration) -> LoadedModel:
    """The trained model, with what validation chose: its cap, its task's options and its threshold."""
    loaded = loaded if config.core == loaded.core else cut_to(loaded, config.core.max_steps)
    loaded = loaded if config.task == loaded.config.task else loaded._with_task_options(config.task.options)
    return replace(loaded, config=config, calibration=calibration)
