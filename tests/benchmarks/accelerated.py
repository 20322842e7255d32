"""An accelerated model beside its source and the best policy of each other kind, on data that chose none of them.

Run on an idle machine: python tests/benchmarks/accelerated.py MODEL DATA [--every 4]

This is `bench` for models that are too slow for it. Quality is on the whole test split. Times are on every n-th of the
length-sorted batches of 32, which are also taken one input at a time, with the rows in turns.
"""

import argparse

import haltwise
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.scoring import paired_interval, run_depth, score
from haltwise.evaluation.timing import batches_of, time_runs
from haltwise.inference.assembly import build_policy
from haltwise.inference.datasets import split_store
from haltwise.pretrained.conversion import original
from haltwise_runtime.calibration import PolicyConfig
from haltwise_runtime.policy import mean_steps


def policies_of(loaded):
    validation = loaded.calibration.validation
    rivals = {name: build_policy(loaded, PolicyConfig(**each)) for name, each in validation["rivals"].items()}
    depths = {"full": loaded.config.core.max_steps, "fixed": validation["fixed_steps"]}
    return {**{name: loaded.halting.fixed(steps) for name, steps in depths.items()}, **rivals, "saved": loaded.policy}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--every", type=int, default=4)
    parser.add_argument("--repeats", type=int, default=1)
    parser.add_argument("--no-labels", action="store_true")
    arguments = parser.parse_args()
    model = haltwise.load(arguments.model)
    loaded, store = model._loaded, split_store(model, arguments.data, None, is_labelled=not arguments.no_labels)
    task, policies, flops = loaded.task, policies_of(loaded), Flops(loaded, store)
    outcomes = {each: run_depth(loaded, store, each, 32, "Scoring") for each in set(policies.values())}
    full = outcomes[policies["full"]]
    batches = batches_of(store, range(len(store)), 32)
    timed = [index for batch in batches[arguments.every // 2 :: arguments.every] for index in batch]
    runs = {each: (loaded, each) for each in outcomes} | {"source": original(loaded)}
    seconds = [
        {
            name: each.seconds / len(some)
            for name, each in time_runs(runs, store, some, size, arguments.repeats)[0].items()
        }
        for size, some in ((32, timed), (1, timed[::2]))
    ]
    print(
        f"{len(store)} inputs, {len(timed)} timed. The source takes", *(f"{1000 * e['source']:.1f} ms" for e in seconds)
    )
    print("row | quality | against full (95%) | agreement | steps | FLOPs | over the source at 32, at 1")
    for name, policy in policies.items():
        found, quality = outcomes[policy], ["", ""]
        if store.is_labelled:
            difference = "{value:+.3f} ({low:+.3f}, {high:+.3f})".format(
                **paired_interval(task, found, full, store.targets)
            )
            quality = [f"{score(task, found, store.targets)['metrics'][task.metric]:.3f}", difference]
        agreement = task.agreement([each.answer for each in found], [each.answer for each in full])
        share = flops.under(policy, found) / flops.under(policies["full"], full)
        speeds = ", ".join(f"{each['source'] / each[policy]:.2f}x" for each in seconds)
        print(name, *quality, f"{agreement:.3f}", f"{mean_steps(found):.2f}", f"{share:.0%}", speeds, sep=" | ")


if __name__ == "__main__":
    main()
