import pytest
import torch

import haltwise
import toys
from approximate import approximately
from haltwise_runtime.predicting import prediction_of
from haltwise_runtime.serving.batching import DepthWise, QueuedRequest, WholeBatches
from haltwise_runtime.serving.latency import LatencyController

STORED = toys.ROOT / "tests/released/format-1"


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.inference_mode():
        yield


def depth_wise(loaded, batch_size):
    return DepthWise(loaded, loaded.stepper, batch_size)


def make(kind, name, batch_size):
    """A batcher, and the number of inputs in each step that it takes."""
    loaded, sizes = haltwise.load(STORED / name, device="cpu")._loaded, []
    batcher, step = kind(loaded, batch_size), loaded.network.core.step
    loaded.network.core.step = lambda state, rule: sizes.append(len(state.active.running)) or step(state, rule)

    def add(*caps):
        requests = [QueuedRequest(loaded.modality.read("the spy"), loaded.halting.fixed(cap)) for cap in caps]
        batcher.waiting.extend(requests)
        return requests

    return batcher, add, sizes


def ends(batcher):
    """The caps of the inputs that each turn ends."""
    turns = []
    while batcher.has_work:
        turns.append([request.policy.max_steps for request, _ in batcher.turn()])
    return turns


def test_an_input_leaves_when_it_halts_and_a_new_one_takes_its_place():
    batcher, add, sizes = make(depth_wise, "classification", 2)
    add(3, 1, 1, 1)
    assert (ends(batcher), sizes) == ([[1], [1], [3, 1]], [2, 2, 2])
    batcher, add, sizes = make(WholeBatches, "classification", 2)
    add(3, 1, 1, 1)
    assert (ends(batcher), sizes) == ([[3, 1], [1, 1]], [2, 1, 1, 2])


def test_in_a_stack_inputs_are_batched_by_their_next_block_and_none_starves():
    batcher, add, sizes = make(depth_wise, "embedding", 2)
    add(3, 1)
    batcher.turn()
    for each in add(3):
        each.arrived -= 100
    assert (ends(batcher), sizes) == ([[], [], [3, 3]], [2, 1, 2, 2])
    (deep,), ended = add(3), []
    deep.arrived -= 100
    for _ in range(3):
        add(1, 1)
        ended += [request for request, _ in batcher.turn()]
    assert deep in ended


def test_a_saturated_stack_ends_what_is_running_and_then_takes_whole_batches():
    batcher, add, sizes = make(depth_wise, "embedding", 8)
    add(3, 1)
    batcher.turn()
    add(*[1, 2] * 8)
    assert (ends(batcher), sizes) == ([[], [3], [1, 2] * 4, [1, 2] * 4], [2, 1, 1, 8, 4, 8, 4])


@pytest.mark.parametrize("kind", [depth_wise, WholeBatches])
def test_a_dropped_input_is_not_run_and_one_that_fails_takes_no_other_with_it(kind):
    batcher, add, _ = make(kind, "classification", 8)
    good, bad, dropped = add(1, 1, 1)
    bad.sample.values[0], dropped.is_dropped = 10**6, True
    results = dict(batcher.turn())
    assert (results.keys(), results[good].depths, type(results[bad])) == ({good, bad}, [1, 1], IndexError)


@pytest.mark.parametrize(
    "name", ["classification", "multilabel", "tagging", "bert-words", "bert-tagger", "export", "export-stack"]
)
def test_requests_that_arrive_at_any_step_get_what_predict_gives(name):
    model, texts = haltwise.load(STORED / name, device="cpu"), [text for text, _ in toys.texts(4)]
    batcher, results = depth_wise(model._loaded, 6), {}
    batcher._one_by_one = None  # Which would hide a failure of a step.
    requests = [QueuedRequest(model._loaded.modality.read(each), model._loaded.policy) for each in texts]
    for first in range(0, len(texts), 2):
        batcher.waiting.extend(requests[first : first + 2])
        results |= batcher.turn()
    while batcher.has_work:
        results |= batcher.turn()
    found = [vars(prediction_of(text, results[each])) for text, each in zip(texts, requests, strict=True)]
    assert found == approximately([vars(each) for each in model.predict(texts)])


def test_the_pacer_moves_in_logits_holds_near_the_target_and_recovers():
    controller = LatencyController(0.9, 0.1, target_s=0.5)

    def after(now, latency):
        controller.note(latency, now - 0.5)
        return controller.threshold(now, is_busy=True)

    assert controller.threshold(100, is_busy=False) == 0.9
    assert [after(now, 2) for now in range(101, 106)] == [0.75, 0.5, 0.25, 0.1, 0.1]
    assert after(106, 0.45) == controller.threshold(150, is_busy=True) == 0.1
    assert [after(now, 0.1) for now in range(151, 156)][-1] == 0.25
    assert controller.threshold(200, is_busy=False) == 0.9
