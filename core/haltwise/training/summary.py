"""What a run tells its user at the start and at the end."""

from collections.abc import Mapping, Sequence

from haltwise.evaluation.scoring import FEW_EXAMPLES
from haltwise.halting.depth import depth_collapse
from haltwise.inference.folder import plugins_needed
from haltwise.inference.loaded import LoadedModel
from haltwise.training.preparation import Prepared
from haltwise_runtime.errors import notice

_FEW_TO_TRAIN_ON = 2500
_LATE, _TELLING_GAIN = 0.6, 0.05  # Any run gains a little as its rate falls to zero.


def opening(streams: Mapping[str, Prepared]) -> str:
    models = [each.loaded for each in streams.values()]
    config, needed = models[0].config, [each for loaded in models for each in plugins_needed(loaded)]
    outside = {f"{each['package']} {each['version'] or ''}".strip() for each in needed if each["package"] != "haltwise"}
    limits = {"epochs": config.trainer.max_epochs, "updates": config.trainer.max_steps, "s": config.trainer.max_time}
    weights = sum(weight.numel() for weight in {each for loaded in models for each in loaded.network.parameters()})
    kinds = ", ".join(f"{each.config.modality.name} {each.config.task.name}" for each in models)
    lines = [f"Plugins: {', '.join(sorted(outside))}."] if outside else []
    lines.append(
        f"Training {kinds}: {weights:,} weights, {config.core.max_steps} steps, "
        f"for at most {' or '.join(f'{limit:g} {unit}' for unit, limit in limits.items() if limit)}."
    )
    for name, each in streams.items():
        counts = f"{len(each.train):,} train, {len(each.validation):,} validation, {len(each.test):,} test"
        lines.append(f"{name or 'Examples'}: {counts}.")
        if each.inherited:
            parts = (part + " (frozen)" * (part in each.loaded.config.freeze) for part in each.inherited)
            lines.append(f"Taken from --init: {', '.join(parts)}.")
        if each.pretrained_hint and len(each.train) < _FEW_TO_TRAIN_ON:
            lines.append(f"With so few, --init auto will probably do far better. It fetches {each.pretrained_hint}.")
        if each.folding is not None:
            lines.append(f"Folding its layers into {config.core.schedule}.")
    return "\n".join(lines)


def closing(stream: str, loaded: LoadedModel) -> str:
    validation, metric, lead = loaded.calibration.validation, loaded.task.metric, f"{stream}: " if stream else ""
    chosen = validation["chosen"]
    fixed = ", ".join(f"{each['metrics'][metric]:.4f} at {each['steps']}" for each in validation["by_steps"])
    lines = [f"{lead}Validation {metric} by fixed depth: {fixed}."]
    if loaded.calibration.threshold is not None:
        reached = f"{chosen['metrics'][metric]:.4f} at {chosen['mean_steps']:.2f} steps"
        lines.append(f"{lead}Halting at threshold {loaded.calibration.threshold:g}: {reached}.")
    return "\n".join(lines)


def warn_if_unconverged(
    name: str, stream: Prepared, history: Sequence[Sequence[float]], *, is_out_of_time: bool
) -> None:
    """`history` holds the updates and the metric at each validation."""
    task, limits = stream.loaded.task, stream.loaded.config.trainer
    if len(history) < 2:
        return
    total, after = history[-1]
    since, before = min(history[:-1], key=lambda each: abs(each[0] - _LATE * total))
    if (after - before if task.higher_is_better else before - after) > _TELLING_GAIN * max(1, abs(before)):
        given = [each for each in ("max_epochs", "max_steps", "max_time") if getattr(limits, each)]
        raised = " and ".join(f"trainer.{each}" for each in (["max_time"] if is_out_of_time else given))
        notice(
            f"training ended before it had converged: in its last {1 - since / total:.0%}, validation {task.metric} "
            f"still went from {before:.3f} to {after:.3f}. Train again with a higher {raised}"
            f"{', or with --init auto' * bool(stream.pretrained_hint)}.",
            where=name or None,
        )


def warn_about_choice(stream: str, loaded: LoadedModel) -> None:
    validation, core = loaded.calibration.validation, loaded.config.core
    warnings = [loaded.task.diagnose(validation["chosen"]["metrics"])]
    if loaded.calibration.threshold is not None:
        was_chosen = loaded.config.halting.threshold is None and core.min_steps < core.max_steps
        if was_chosen and (count := validation["examples"]) < FEW_EXAMPLES:
            warnings.append(f"the threshold rests on few validation examples ({count}), so it may not hold.")
        warnings.append(depth_collapse(validation["chosen"]["depth_shares"], core.min_steps, core.max_steps))
    for warning in filter(None, warnings):
        notice(warning, where=stream or None)
