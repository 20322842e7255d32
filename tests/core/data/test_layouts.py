"""Finding the data in a folder, and naming what is left out."""

import shutil

import numpy as np
import pytest

import toys
from haltwise import HaltwiseError
from reading import pairs, read

ROWS = [("good day", "a"), ("bad day", "b")]
TABLE = "text,label\ngood day,a\nbad day,b\n"


def tree(root, files):
    """Files by their names. Readers decode no media, so those may be empty."""
    for name, text in (files if isinstance(files, dict) else dict.fromkeys(files, "")).items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def pictures(root, **options):
    examples, notices = read(root, "classification", "image", **options)
    return sorted((each.split or "", each.target) for each in examples), notices


@pytest.mark.parametrize("is_zipped", [False, True])
@pytest.mark.parametrize(
    ("files", "splits"),
    [
        (["set/cat/1.png", "set/dog/2.png", "README.txt"], ["", ""]),
        (["set/set/train/cat/1.png", "set/set/val/dog/2.png", "set/LICENSE"], ["train", "validation"]),
        (["seg_train/seg_train/cat/1.png", "seg_test/seg_test/dog/2.png"], ["train", "test"]),
    ],
)
def test_the_layout_may_lie_further_down(tmp_path, files, splits, is_zipped):
    root = tree(tmp_path / "download", files)
    data = shutil.make_archive(str(tmp_path / "a"), "zip", root) if is_zipped else root
    assert pictures(data) == (sorted(zip(splits, ["cat", "dog"], strict=True)), [])


def test_so_may_tables_tags_arrays_and_plain_text(tmp_path):
    assert pairs(tree(tmp_path / "a", {"set/train.csv": TABLE, "set/README.txt": "Hello"})) == ROWS
    assert pairs(tree(tmp_path / "b", {"set/eng.train": "a O\nb B-X\n"}), "tagging") == [("a b", ["O", "B-X"])]
    books = tree(tmp_path / "c", {"set/train.txt": "Once upon a time", "set/test.txt": "The end of it"})
    assert [each.split for each in read(books, "language_model", "prompt")[0]] == ["train", "test"]
    (tmp_path / "d/set").mkdir(parents=True)
    np.savez(tmp_path / "d/set/a.npz", x=np.eye(2), y=[3, 4])
    assert [target for _, target in pairs(tmp_path / "d", "classification", "array")] == [3, 4]
    with pytest.raises(HaltwiseError, match="cola and sst2 could each be the data"):
        read(tree(tmp_path / "e", {"cola/train.csv": TABLE, "sst2/train.csv": TABLE}))


def test_shards_are_joined_but_versions_are_not(tmp_path):
    parts = {f"part-0000{index}-0a1b2c3d-4e5f-6a7b-c000.csv": TABLE for index in range(2)}
    assert pairs(tree(tmp_path / "a", {**parts, "_SUCCESS": ""})) == ROWS * 2
    assert pairs(tree(tmp_path / "b", {"train/0000.csv": TABLE, "train/0001.csv": TABLE})) == ROWS * 2
    assert pairs(tree(tmp_path / "c", {f"train-{index:02}.csv": TABLE for index in range(12)})) == ROWS * 12
    for names in (["train_v01.csv", "train_v02.csv"], ["train_100.csv", "train_500.csv"]):
        with pytest.raises(HaltwiseError, match="could be the train split"):
            read(tree(tmp_path / names[0][:-4], dict.fromkeys(names, TABLE)))


def test_a_class_called_train_with_folders_inside_is_asked_about(tmp_path):
    tree(tmp_path, [f"{name}/{time}/1.png" for name in ("bus", "car", "train") for time in ("day", "night")])
    with pytest.raises(HaltwiseError, match=r"'train' could be a split, or a class like 'bus'.*data\.reader"):
        pictures(tmp_path)
    assert {label for _, label in pictures(tmp_path, reader="class_folders")[0]} == {"bus", "car", "train"}


def test_splits_are_never_taken_for_classes(tmp_path):
    with pytest.raises(HaltwiseError, match="test and train could be classes, or splits without labels"):
        pictures(tree(tmp_path / "a", ["train/cat.1.png", "test/2.png"]))
    _, notices = pictures(tree(tmp_path / "b", ["cat/train/1.png", "cat/test/2.png", "dog/train/3.png"]))
    assert ["3 folder(s) inside classes" in each for each in notices] == [True]


@pytest.mark.parametrize(
    ("files", "said"),
    [
        (["train/cat/1.png", "train/dog/1.png", "test/1.png", "test/2.png"], "2 file(s) are not used, in test"),
        (["train/cat/1.png", "val/cat/1.png", "extra/cat/1.png"], "1 file(s) are not used, in extra"),
        ({"a.csv": "file,label\nall/1.png,x\n", "all/1.png": "", "all/2.png": ""}, "1 file(s) are not used, in all"),
        ({"cat/1.png": "", "dog/1.png": "", "train.txt": "cat/1.png 0\n"}, "1 stray file(s)"),
    ],
)
def test_files_that_are_not_used_get_one_notice(tmp_path, files, said):
    assert [said in each for each in pictures(tree(tmp_path, files))[1]] == [True]


def test_columns_and_arrays_that_are_not_used_get_one_notice(tmp_path):
    rows = [("Title", "sentence", "stars", "blank", "label"), ("why is it so", "because", 5, "", "a")]
    (notice,) = read(toys.write_csv(tmp_path / "a.csv", rows))[1]
    assert "2 column(s) are not used: 'Title', 'stars'" in notice
    assert "parts=[sentence,title]" in notice
    arrays = {"x": np.eye(3), "y": [0, 1, 2]}
    for more, said in (
        ({"ages": [1, 2, 3]}, "1 array(s) are not used: 'ages'"),
        ({"classes": ["crane", "heron", "crane"]}, "'crane', are given twice"),
        ({"classes": ["heron", "crane"]}, "count from 1"),
    ):
        assert [said in each for each in read({**arrays, **more}, "classification", "array")[1]] == [True]


def test_a_column_of_splits_under_another_name_is_pointed_out(tmp_path):
    (notice,) = read(tree(tmp_path, {"a.csv": "text,label,Usage\ngood,a,Training\nbad,b,test\n"}))[1]
    assert "To split by 'usage', call it 'split'" in notice


def test_numbers_are_never_taken_for_the_input_in_silence(tmp_path):
    (notice,) = read(tree(tmp_path, {"a.csv": "review_no,label\n1,a\n2,b\n"}))[1]
    assert "'review_no' was taken for the input" in notice


def test_many_missing_files_are_one_message(tmp_path):
    table = toys.write_csv(tmp_path / "a.csv", [("path", "label"), *((f"{n}.png", n % 2) for n in range(30))])
    with pytest.raises(HaltwiseError, match=r"^\S+a\.csv:2: \S+0\.png: no such file\. \(29 more like it[^\n]*$"):
        toys.prepare(table)


def test_a_source_column_is_the_input_of_a_text_to_write(tmp_path):
    table = toys.write_csv(tmp_path / "a.csv", [("source", "target", "notes"), ("in", "out", "x")])
    assert read(table, "generation")[0][0].source == "in"
    with pytest.raises(HaltwiseError, match="cannot tell which column holds the input"):
        read(table)


@pytest.mark.parametrize("options", [{}, {"target_column": "label"}])
@pytest.mark.parametrize("test", ["text,place\nhi,x\n", "text\nhi\n", "text,label\nhi,-1\n", "text,label\nhi,\n"])
def test_a_test_table_without_labels_is_passed_over(tmp_path, test, options):
    tree(tmp_path, {"train.csv": "text,place,label\ngood,x,a\nbad,y,b\n", "test.csv": test})
    examples, notices = read(tmp_path, **options)
    assert [each.split for each in examples] == ["train"] * 2
    assert sum("test split has no labels" in each for each in notices) == 1


def test_so_is_one_in_a_column_in_arrays_and_in_conll(tmp_path):
    column = tree(tmp_path / "a", {"a.csv": "text,label,split\ngood,a,train\nbad,,test\n"})
    conll = tree(tmp_path / "b", {"train.conll": "a O\nb B-X\n", "test.conll": "a\nb\n"})
    arrays = {"x_train": np.eye(2)[:1], "y_train": [0], "x_test": np.eye(2)}
    for data, task in ((column, "classification"), (conll, "tagging"), (arrays, "classification")):
        examples, notices = read(data, task)
        assert (len(examples), ["test split has no labels" in each for each in notices]) == (1, [True])


def test_so_is_one_whose_every_row_has_none_of_several_labels(tmp_path):
    tree(tmp_path, {"train.csv": "text,labels\ngood,a;b\nbad,\n", "test.csv": "text,labels\nhi,\n"})
    assert [each.split for each in read(tmp_path, "multilabel")[0]] == ["train"] * 2


def test_labels_that_only_look_missing_are_kept_and_a_missing_column_is_one_error(tmp_path):
    signed = "text,label\ngood,1\nbad,-1\n"
    assert len(pairs(tree(tmp_path / "a", {"train.csv": signed, "test.csv": "text,label\nawful,-1\n"}))) == 3
    with pytest.raises(HaltwiseError, match=r"^\S+a\.csv: this needs labels, .* beside 'text'\.$"):
        read(tree(tmp_path / "b", {"a.csv": "text\ngood\nbad\n"}))
