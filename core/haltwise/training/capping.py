"""Lets validation choose the cap: a stack's last layer is often not its best."""

from dataclasses import replace

from haltwise.evaluation.scoring import drop
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.assembly import assemble
from haltwise.inference.loaded import LoadedModel


def best_cap(sweep: Sweep) -> int:
    """The best fixed depth, if the steps past it lose more than `halting.max_drop`."""
    loaded, core = sweep.loaded, sweep.loaded.core
    metrics = {each: sweep.scores(sweep.fixed(each))["metrics"] for each in sweep.depths if each >= core.min_steps}
    gains = {steps: drop(loaded.task, metrics[core.max_steps], each) for steps, each in metrics.items()}
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] > loaded.config.halting.max_drop else core.max_steps


def cut_to(loaded: LoadedModel, cap: int) -> LoadedModel:
    core = loaded.core
    core = replace(core, max_steps=cap, schedule=core.schedule and core.schedule[:cap], last_exit=core.exits != "none")
    cut = assemble(loaded.config.model_copy(update={"core": core}), loaded.registry, loaded.states)
    weights = loaded.network.state_dict()
    cut.network.load_state_dict({name: weights[name] for name in cut.network.state_dict()})
    return replace(loaded, config=cut.config, network=cut.network.to(loaded.device).eval())
