"""Objects, from files to boxes."""

import json

import numpy as np
import pytest
import torch
from mlflow import MlflowClient
from PIL import Image, ImageColor
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.ops import box_iou

import haltwise
from haltwise.cli import main
from haltwise.demo.files import make_scene, write_scenes
from haltwise_detection.task import _COLOURS


def scenes(count, seed=9):
    generator = np.random.default_rng(seed)
    made = (make_scene(generator) for _ in range(count))
    return [(image, {"boxes": [box for _, box in each], "labels": [name for name, _ in each]}) for image, each in made]


def test_eval_gives_pycocotools_map_of_the_results_that_predict_writes(trained, tmp_path, capsys):
    write_scenes(tmp_path, 20)
    for file in (tmp_path / "images").iterdir():  # So that they are new to the model.
        Image.open(file).point(lambda level: level * 0.95).save(file)
    annotations, folder = str(tmp_path / "annotations.json"), trained("objects").folder
    assert main(["predict", str(folder), "--from", annotations, "--format", "coco"]) == 0
    results, truth = json.loads(capsys.readouterr().out), COCO(annotations)
    judge = COCOeval(truth, truth.loadRes(results), "bbox")
    judge.evaluate(), judge.accumulate(), judge.summarize()
    metrics = haltwise.evaluate(folder, annotations)["metrics"]
    assert [metrics["map"], metrics["map50"]] == pytest.approx(judge.stats[:2], abs=1e-6)
    assert metrics["map50"] > 0.5


def test_boxes_are_in_the_sources_pixels_at_any_size_and_best_first(trained):
    ((image, target),) = scenes(1)
    small, large = trained("objects").model.predict([image, image.resize((640, 480), Image.Resampling.NEAREST)])
    assert small.scores == sorted(small.scores, reverse=True)
    for result, scale in ((small, 1), (large, 5)):
        assert box_iou(torch.tensor(result.boxes[:1]), scale * torch.tensor(target["boxes"])).max() > 0.5


def test_answers_do_not_depend_on_neighbours_of_another_shape(trained):
    images = [
        image.crop((0, 0, *size))
        for (image, _), size in zip(scenes(4), [(128, 96), (71, 96), (128, 37), (1, 90)], strict=True)
    ]
    alone, together = (trained("objects").model.predict(images, batch_size=size, threshold=0.93) for size in (1, 4))
    assert len({depth for each in alone for depth in each.steps}) > 1
    for first, second, image in zip(alone, together, images, strict=True):
        assert (first.steps, first.labels) == (second.steps, second.labels)
        np.testing.assert_allclose(first.boxes, second.boxes, atol=0.02)
        assert all(0 <= x0 < x1 <= image.width and 0 <= y0 < y1 <= image.height for x0, y0, x1, y1 in first.boxes)


def test_drawing_never_replaces_its_input(trained, tmp_path, capsys):
    scenes(1)[0][0].save(path := tmp_path / "a.png")
    before = path.read_bytes()
    assert (
        main(
            [
                "predict",
                str(trained("objects").folder),
                str(path),
                "--draw",
                str(tmp_path),
                "--set",
                "task.shown_score=0",
            ]
        )
        == 0
    )
    assert path.read_bytes() == before
    colours = {colour for _, colour in Image.open(tmp_path / "a-2.png").convert("RGB").getcolors(1 << 24)}
    assert colours & {ImageColor.getrgb(each) for each in _COLOURS[:3]}  # Those of the three classes.
    assert main(["predict", str(trained("objects").folder), str(path), "--format", "voc"]) == 1
    assert "Its formats: coco" in capsys.readouterr().err


@pytest.mark.slow
def test_eight_images_are_overfitted_and_their_classes_stay_distinct_in_mlflow(tmp_path, home):
    names = {"disc": "a:b", "square": "a;b", "triangle": "三角/.."}
    data = [(image, {**target, "labels": [names[name] for name in target["labels"]]}) for image, target in scenes(7)]
    data.append((Image.new("RGB", (128, 96)), {"boxes": torch.zeros(0, 4), "labels": []}))
    overrides = {"trainer.max_epochs": 80, "trainer.check_val_every_n_epoch": 80, "modality.flip": False}
    splits = dict.fromkeys(("train", "val", "test"), data)
    model = haltwise.train("demo-objects", splits, tmp_path / "overfit", overrides=overrides)
    assert haltwise.evaluate(model, splits, steps=4)["metrics"]["map50"] > 0.95
    client = MlflowClient(f"sqlite:///{home / 'mlflow.db'}")
    (run,) = client.search_runs([client.get_experiment_by_name("haltwise-demo").experiment_id], "run_name = 'overfit'")
    assert sum(name.startswith("final/map50/") for name in run.data.metrics) == 3


@pytest.mark.slow
def test_ap_at_zero_is_named(tmp_path):
    with pytest.warns(haltwise.Notice, match="AP stays at zero"):
        haltwise.train("demo-objects", scenes(20), tmp_path, overrides={"trainer.max_steps": 1})


def test_a_class_found_only_outside_train_is_named():
    stranger = [(scenes(1, seed=1)[0][0], {"boxes": [[1, 1, 9, 9]], "labels": ["star"]})]
    (problem,) = haltwise.check_data("detect", {"train": scenes(12), "test": stranger})["problems"]
    assert problem["is_error"]
    assert "'star' is not in the training split" in problem["cause"]


def test_coco_results_take_the_ids_of_the_file_they_are_for_and_a_folder_is_its_images(trained, tmp_path, capsys):
    write_scenes(tmp_path, 3)
    content, folder = json.loads((tmp_path / "annotations.json").read_text()), str(trained("objects").folder)
    ids = {"disc": 30, "square": 0, "triangle": 7}
    content = {"images": content["images"], "categories": [{"id": id_, "name": name} for name, id_ in ids.items()]}
    (tmp_path / "annotations.json").write_text(json.dumps(content))
    assert main(["predict", folder, "--from", str(tmp_path / "annotations.json"), "--format", "coco"]) == 0
    assert {(each["category_name"], each["category_id"]) for each in json.loads(capsys.readouterr().out)} == ids.items()
    assert main(["predict", folder, str(tmp_path / "images")]) == 0
    assert len(capsys.readouterr().out.splitlines()) == 3
    assert main(["predict", folder, str(tmp_path / "images"), "task.min_score=0.5"]) == 1
    assert "Write --set task.min_score=0.5" in capsys.readouterr().err


def test_the_wrong_preset_is_pointed_out(tmp_path):
    write_scenes(tmp_path, 3)
    with pytest.warns(haltwise.Notice, match="looks like coco data"), pytest.raises(haltwise.HaltwiseError):
        haltwise.check_data("classify", tmp_path)
