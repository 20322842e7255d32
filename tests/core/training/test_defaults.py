"""What training chooses for its user: a pretrained model, the cap and a task's options; and what it advises."""

import warnings

import pytest
import torch

import haltwise
import toys
from haltwise.config.layers import presets, read_layers
from haltwise.evaluation.sweep import Sweep
from haltwise.inference.folder import write_folder
from haltwise.registry.registry import Registry
from haltwise.training.capping import best_cap, cut_to
from haltwise.training.preparation import prepare_streams
from haltwise.training.summary import opening, warn_if_unconverged
from haltwise_detection.scoring import best_cut, match
from haltwise_detection.targets import Box, Objects
from painted import painting


def prepared(preset, data, overrides):
    return prepare_streams(read_layers(preset, overrides), data, Registry(()))


def test_init_auto_takes_the_presets_model_and_settings_under_the_users_own(converted, tmp_path, capsys):
    given = {"init": "auto", "auto.image.init": str(converted("vit")[1]), "modality.size": 16, "optimizer.lr": 0.5}
    (stream,) = prepared("classify", toys.write_pictures(tmp_path / "data"), given).values()
    config = stream.loaded.config
    assert (config.init, config.modality.options["flip"], config.optimizer.lr) == (given["auto.image.init"], True, 0.5)
    assert f"starting from {config.init}" in "".join(capsys.readouterr())
    assert "--init auto" not in opening({"": stream})
    assert haltwise.check_data("classify", tmp_path / "data", overrides=given)["is_usable"]
    with pytest.raises(haltwise.HaltwiseError, match=r"core\.dim is 64"):
        prepared("classify", tmp_path / "data", given | {"core.dim": 64})


def test_without_it_nothing_is_fetched_and_few_examples_get_the_advice():
    streams = prepared("classify", toys.texts(), {})
    assert (streams[""].loaded.source, "--init auto will probably" in opening(streams)) == (None, True)


def test_init_auto_says_where_it_knows_of_no_model(tmp_path):
    with pytest.raises(haltwise.HaltwiseError, match="names no pretrained model for audio"):
        prepared("classify", toys.write_tones(tmp_path, 4), {"init": "auto"})


def test_every_presets_automatic_settings_are_settings():
    offers = [(each, kind) for each in map(read_layers, presets()) for kind in each.given("auto") or ()]
    assert len({each.with_auto(kind, "name").resolve(kind).optimizer.pretrained_lr for each, kind in offers}) > 3


@pytest.mark.parametrize("is_stack", [True, False])
def test_steps_past_a_better_one_are_cut_off(converted, tmp_path, is_stack):
    stack = {"init": str(converted("vit")[1]), "modality.size": 16} if is_stack else {"core.max_steps": 3}
    (stream,) = prepared("segment", [painting(each) for each in range(20)], stack).values()
    loaded, images = stream.loaded, [painting(0)[0]]
    for weight in loaded.network.eval().core.exits.parameters():
        torch.nn.init.normal_(weight, std=0.3)
    sweep, scores = Sweep(loaded, stream.validation), {1: 0.5, 2: 0.8, 3: 0.795}
    sweep.scores = lambda outcomes: {"metrics": {"miou": scores[max(outcomes[0].depths)]}}
    assert best_cap(sweep) == 3
    scores[3] = 0.7
    write_folder(tmp_path, {"": cut_to(loaded, best_cap(sweep))}, {"": stream.record})
    cut, whole = haltwise.load(tmp_path), haltwise.Model({"": loaded}, tmp_path)
    assert (cut.max_steps, cut.predict(images)[0].mask) == (2, whole.predict(images, steps=2)[0].mask)
    assert cut.predict(images)[0].mask != whole.predict(images)[0].mask


def test_the_shown_score_has_the_best_f1():
    boxes = [[10.0 * each, 0, 10.0 * each + 8, 8] for each in range(6)]
    target = Objects(tuple(Box(tuple(boxes[each]), "a") for each in (0, 2, 5)))
    answer = {"boxes": boxes, "labels": ["a"] * 6, "scores": [0.3, 0.25, 0.2, 0.1, 0.08, 0.06]}
    assert best_cut(match([answer], [target], ["a"], [0.5]).values()) == pytest.approx(
        0.15
    )  # 2/3, against 1/2 and 4/7.
    assert best_cut(match([answer], [Objects(())], ["a"], [0.5]).values()) is None


@pytest.mark.slow
def test_training_saves_a_shown_score_unless_one_was_set(trained):
    chosen = haltwise.load((objects := trained("objects")).folder)._loaded.task.options.shown_score
    assert 0.05 < chosen != 0.4
    (stream,) = prepared("demo-objects", objects.data, {"task.shown_score": 0.4}).values()
    assert "shown_score" in stream.given_task_options


@pytest.mark.parametrize(("last", "is_told"), [(0.75, True), (0.63, False)])
def test_a_run_that_was_still_improving_says_what_to_raise(last, is_told):
    stream, history = toys.prepare(toys.texts()), [[0.3, 0.2], [0.62, 0.6], [0.9, 0.62], [1.0, last]]
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        warn_if_unconverged("", stream, history, is_out_of_time=True)
    wanted = (
        "last 38%, validation accuracy still went from 0.600 to 0.750. Train again with a higher trainer.max_time, or"
    )
    assert [wanted in str(each.message) for each in told] == [True] * is_told
