"""A model beside its full depth, its best fixed depth and its source, on a test split that chose none of them.

This is `bench` for models that are too slow for it. Quality is on the whole split. Times are on an even part of it,
from decoded inputs to answers, with the rows in turns on each batch.
"""

from harness import ratio

from haltwise.acceleration.inputs import evenly
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.scoring import interval, paired_interval, run_depth, score
from haltwise.evaluation.timing import batches_of, time_runs
from haltwise.inference.assembly import build_policy
from haltwise.inference.datasets import split_store
from haltwise.pretrained.conversion import original
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.policy import mean_steps

BATCH_SIZE, REPEATS = 32, 5
_GPU_BATCH_SIZES = (1, 32, 128, 512)
_ALONE = 48  # Inputs that are timed one at a time.


def quality(task, outcomes, reference, targets):
    answers = [[each.answer for each in side] for side in (outcomes, reference)]
    return {
        "quality": interval(task, outcomes, targets),
        "metrics": score(task, outcomes, targets)["metrics"],
        "difference": paired_interval(task, outcomes, reference, targets),
        "agreement": task.agreement(*answers),
    }


def static_policy(loaded):
    """The best that `accelerate` found, if it tried any: a fixed share of merged tokens, or a lower resolution."""
    rows = (each for each in loaded.calibration.report.get("rows", ()) if each["name"] == "static")
    return {each["name"]: build_policy(loaded, PolicyConfig.model_validate(each["policy"])) for each in rows}


def race(model, data, batches=None, others=None):
    """On so many `batches`, or on all. `others` names more models, which run as they were saved."""
    loaded, store = model._loaded, split_store(model, data, "test")
    depths = {"full": model.max_steps, "fixed": loaded.calibration.validation["fixed_steps"]}
    policies = {name: loaded.halting.fixed(steps) for name, steps in depths.items()} | {"halting": loaded.policy}
    policies |= static_policy(loaded)
    found = {each: run_depth(loaded, store, each, BATCH_SIZE, "Scoring") for each in set(policies.values())}
    outcomes = {name: found[policy] for name, policy in policies.items()}
    runs = {name: (loaded, policy) for name, policy in policies.items()}
    for name, other in (others or {}).items():
        runs[name] = its, policy = other._loaded, other._loaded.policy
        outcomes[name] = run_depth(its, split_store(other, data, "test"), policy, BATCH_SIZE, "Scoring")
    rows = {
        name: quality(loaded.task, each, outcomes["full"], store.targets) | {"steps": mean_steps(each)}
        for name, each in outcomes.items()
    }
    if loaded.source and loaded.task.metric != "map50":  # The source of a detector finds no objects.
        runs["source"] = original(loaded)
    flops, speeds = Flops(loaded, store), {}
    for size, timed in timed_inputs(loaded, store, outcomes["full"], batches).items():
        times = time_runs(runs, store, timed, size, REPEATS)[0]
        full, ours = (flops.under(policies[e], [outcomes[e][n] for n in timed]) for e in ("full", "halting"))
        against = {name: ratio(each.batches, times["halting"].batches) for name, each in times.items()}
        speeds[size] = {
            "ms": {name: 1000 * each.seconds / len(timed) for name, each in times.items()},
            "against": {name: each for name, each in against.items() if name != "halting"},
            "flops_share": ours / full,
            "efficiency": against["full"]["value"] * ours / full,
        }
    return {"metric": loaded.task.metric, "examples": len(store), "rows": rows, "speeds": speeds}


def timed_inputs(loaded, store, outcomes, batches):
    """By batch size. A query's passages are a batch already, and a source takes no input that is cut into windows."""
    if loaded.task._ranks:
        return {1: evenly(range(len(store)), batches or len(store))}
    whole = [index for index, each in enumerate(outcomes) if not each.parts]
    if loaded.device.type != "cpu":
        return {size: whole if size > 1 else evenly(whole, _ALONE) for size in _GPU_BATCH_SIZES}
    every = batches_of(store, whole, BATCH_SIZE)
    count = min(batches or len(every), len(every))
    chosen = [index for n in range(count) for index in every[(2 * n + 1) * len(every) // (2 * count)]]
    return {BATCH_SIZE: chosen, 1: evenly(chosen, _ALONE)}
