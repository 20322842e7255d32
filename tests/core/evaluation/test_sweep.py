import pytest

from haltwise.evaluation.scoring import run_depth
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.datasets import split_store
from haltwise_runtime.policy import shuffle_depths


@pytest.mark.parametrize("modality", ["text", "speech", "objects"])
def test_one_pass_gives_what_real_runs_do(trained, modality):
    model = trained(modality).model
    loaded, store, cap = model._loaded, split_store(model, trained(modality).data, None), model.max_steps
    sweep = Sweep(loaded, store)
    found = [(loaded.halting.fixed(steps), sweep.fixed(steps)) for steps in (1, 2, cap)]
    for rule in (None, sweep.rival):
        found += [(loaded.halting.at(each, rule), sweep.at(each, rule)) for each in (0.1, 0.5, 0.7, 0.9, 0.99)]
    dealt = shuffle_depths([each.depths for each in sweep.at(0.9)])
    for policy, ours in [*found, (loaded.halting.forcing(dealt), sweep.forced(dealt))]:
        real = run_depth(loaded, store, policy, 32, "Running")
        assert [each.depths for each in ours] == [each.depths for each in real]
        assert sweep.scores(ours)["metrics"] == pytest.approx(sweep.scores(real)["metrics"], abs=1e-4)
