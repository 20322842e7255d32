import json

import numpy as np
import pytest
import torch
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import haltwise
import toys
from haltwise import HaltwiseError, Notice


def pairs(prepared):
    return sorted((each.source, each.target) for each in [*prepared.train.examples, *prepared.validation.examples])


def labels(prepared):
    return prepared.loaded.states["task"]["labels"]


def test_csv_tsv_and_jsonl_give_the_same_examples_and_splits(tmp_path):
    rows = toys.texts()
    plain = toys.prepare(toys.write_csv(tmp_path / "a.csv", [("text", "label"), *rows]))
    turned = [("ID", "Category", "Text"), *((n, f" {label} ", text) for n, (text, label) in enumerate(rows))]
    (tmp_path / "c.jsonl").write_text("\n".join(json.dumps({"query": text, "label": label}) for text, label in rows))
    assert pairs(toys.prepare(toys.write_csv(tmp_path / "b.tsv", turned, delimiter="\t"))) == pairs(plain)
    assert pairs(toys.prepare(tmp_path / "c.jsonl")) == pairs(plain)
    assert labels(plain) == ["007", "NA", "猫"]


def test_ambiguous_columns_are_listed_with_the_option_to_set(tmp_path):
    file = toys.write_csv(tmp_path / "a.csv", [("title", "blurb", "genre"), *(("x", *row) for row in toys.texts())])
    with pytest.raises(HaltwiseError, match=r"'title', 'blurb', 'genre'.*data\.input_column.*data\.target_column"):
        toys.prepare(file)
    with pytest.raises(HaltwiseError, match=r"no such column\. Did you mean 'genre'"):
        toys.prepare(file, {"data.target_column": "genra"})
    assert len(labels(toys.prepare(file, {"data.input_column": "Blurb", "data.target_column": "genre"}))) == 3


def test_an_empty_cell_is_named_by_line(tmp_path):
    file = toys.write_csv(tmp_path / "a.csv", [("text", "label"), ("two\nlines", "a"), ("text", " ")])
    with pytest.raises(HaltwiseError, match=r"a\.csv:4: the 'label' cell is empty"):
        toys.prepare(file)


def test_splits_are_found_by_name_and_the_vocabulary_is_fitted_on_train(tmp_path):
    toys.write_csv(tmp_path / "reviews_train.csv", [("text", "label"), *toys.texts()])
    toys.write_csv(tmp_path / "Dev.csv", [("text", "label"), *[("zebra zebra", "猫")] * 40])
    toys.write_csv(tmp_path / "test.csv", [("text", "label"), *toys.texts(2, seed=1)])
    prepared = toys.prepare(tmp_path)
    assert (len(prepared.train.examples), len(prepared.validation.examples), len(prepared.test)) == (150, 40, 6)
    assert "zebra" not in json.dumps(prepared.loaded.states)
    assert prepared.loaded.task.encode("猫", None) == 2  # Though validation has no other class.


def test_a_split_column_is_honoured(tmp_path):
    rows = [(*row, "val" if n % 5 == 0 else "train") for n, row in enumerate(toys.texts())]
    prepared = toys.prepare(toys.write_csv(tmp_path / "a.csv", [("text", "label", "split"), *rows]))
    assert len(prepared.validation.examples) == 30


def test_a_speaker_column_keeps_speakers_apart(tmp_path):
    rows = [(*row, f"s{n % 10}") for n, row in enumerate(toys.texts())]
    prepared = toys.prepare(toys.write_csv(tmp_path / "a.csv", [("text", "label", "Speaker"), *rows]))
    speakers = [{example.group for example in store.examples} for store in (prepared.train, prepared.validation)]
    assert (len(speakers[0]), len(speakers[1]), speakers[0] & speakers[1]) == (8, 1, set())


def test_a_class_found_only_outside_train_is_named(tmp_path):
    toys.write_csv(tmp_path / "train.csv", [("text", "label"), *toys.texts()])
    toys.write_csv(tmp_path / "test.csv", [("text", "label"), ("woof", "dog")])
    with pytest.raises(HaltwiseError, match=r"test\.csv:2: the class 'dog' is not in the training split"):
        toys.prepare(tmp_path)


def test_every_missing_file_is_listed_with_its_line(tmp_path):
    table = toys.write_tones(tmp_path)
    (tmp_path / "low0.wav").unlink()
    (tmp_path / "low3.wav").unlink()
    with pytest.raises(HaltwiseError, match=r"(?s)2 problems.*clips\.csv:2: .*low0\.wav.*clips\.csv:5: .*low3\.wav"):
        toys.prepare(table)


@pytest.mark.parametrize("name", ["low0.wav", "low7.wav", "high29.wav"])
def test_a_corrupt_file_is_named_with_its_line(tmp_path, name):
    toys.write_tones(tmp_path)
    (tmp_path / name).write_bytes(b"not audio")
    with pytest.raises(HaltwiseError, match=rf"clips\.csv:\d+: .*{name}"):
        toys.prepare(tmp_path)


def test_class_folders_pass_over_litter_and_allow_a_class_called_train(tmp_path):
    toys.write_pictures(tmp_path)
    (tmp_path / "red").rename(tmp_path / "train")
    (tmp_path / "green/0.png").rename(tmp_path / "green/0.PNG")
    (tmp_path / ".ipynb_checkpoints").mkdir()
    for litter in ("green/._1.png", "green/notes.txt", "green/Thumbs.db", "counts.csv", ".ipynb_checkpoints/a.png"):
        (tmp_path / litter).write_text("litter")
    with pytest.warns(Notice, match=r"2 stray file.*counts\.csv"):
        prepared = toys.prepare(tmp_path)
    assert (labels(prepared), len(pairs(prepared)) + len(prepared.test)) == (["green", "train"], 60)


def test_text_files_in_class_folders(tmp_path):
    for index, (text, label) in enumerate(toys.texts()):
        (tmp_path / label).mkdir(exist_ok=True)
        (tmp_path / label / f"{index}.txt").write_text(text, encoding="utf-16")
    assert "Ġmartini" in toys.prepare(tmp_path).loaded.states["modality"]["tokenizer"]["model"]["vocab"]


def test_unreadable_layouts_list_the_readers(tmp_path):
    with pytest.raises(HaltwiseError, match=r"(?s)no reader.*class_folders: A folder"):
        toys.prepare(tmp_path)
    with pytest.raises(HaltwiseError, match="no such file or folder"):
        toys.prepare(tmp_path / "absent")


@pytest.mark.slow
def test_a_torchvision_dataset_with_its_own_transforms(tmp_path):
    steps = [v2.ToImage(), v2.RandomHorizontalFlip(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]
    dataset = ImageFolder(toys.write_pictures(tmp_path / "data"), v2.Compose(steps))
    model = toys.train(dataset, tmp_path / "model")
    report = haltwise.evaluate(model, dataset)
    assert (report["examples"], report["metrics"]["accuracy"]) == (6, 1.0)
    assert model.predict([dataset[0][0]])[0].label == "green"
    with pytest.raises(HaltwiseError, match="normalised tensors"):
        model.predict([toys.picture("red", np.random.default_rng(0))])


def test_datasets_by_split_and_of_other_shapes():
    clips = [{"audio": (toys.tone(200 + 50 * n), 8000), "label": torch.tensor(n % 2)} for n in range(20)]
    prepared = toys.prepare({"train": clips[:14], "val": clips[14:]})
    assert (prepared.loaded.config.modality.name, labels(prepared)) == ("audio", ["0", "1"])
    assert len(prepared.validation.examples) == 6
    with pytest.raises(HaltwiseError, match=r"item 0.*\(input, target\) pair"):
        toys.prepare(["no label"])


def test_a_group_column_is_found_however_it_is_spaced_and_a_guessed_target_is_announced(tmp_path):
    rows = [(index % 10, *pair) for index, pair in enumerate(toys.texts())]
    with pytest.warns(Notice, match="'mood' was taken for the target"):
        prepared = toys.prepare(toys.write_csv(tmp_path / "a.csv", [("Client ID", "text", "mood"), *rows]))
    assert len({each.group for each in prepared.validation.examples} - {None}) == 1
