"""One table in every container, and tables of inputs alone."""

import gzip
import io
import json
import tarfile
import tracemalloc
import zipfile
from datetime import datetime
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise.data.formats import archives
from haltwise.training import checkpoint
from haltwise_runtime import textfiles
from reading import inputs, pairs, read

ROWS = [('Hi, "you"', "007"), ("café\nau lait", "NA"), ("猫", "007"), ("the end", "x")]
FRAME = pd.DataFrame(ROWS, columns=["text", "label"])
WRITERS = {
    **dict.fromkeys(("a.csv", "a.csv.gz", "a.csv.zip", "a.zip", "a.gz"), lambda frame, path: frame.to_csv(path)),
    **dict.fromkeys(("a.csv.bz2", "a.csv.xz", "a.csv.tar", "a.csv.tar.gz"), lambda frame, path: frame.to_csv(path)),
    "a.parquet.gzip": lambda frame, path: frame.to_parquet(path, compression="gzip"),
    **dict.fromkeys(("a.jsonl.gz", "b.zip"), lambda frame, path: frame.to_json(path, orient="records", lines=True)),
    **{
        f"{orient}.json": lambda frame, path: frame.to_json(path, orient=path.stem, indent=len(path.stem) % 2)
        for orient in ("records", "columns", "index", "split")
    },
    "table.json": lambda frame, path: frame.to_json(path, orient="table", index=False),
    "a.txt": lambda frame, path: frame.to_csv(path, sep="\t", index=False, encoding="utf-16"),
    "a.txt.gz": lambda frame, path: frame.to_csv(path, sep="\t", index=False),
    "a.xlsx": lambda frame, path: frame.to_excel(path),
    "a.parquet": lambda frame, path: frame.set_axis(np.arange(len(frame)) ** 2).to_parquet(path),
    "categories.parquet": lambda frame, path: frame.astype("category").to_parquet(path),
}


@pytest.mark.parametrize("name", WRITERS)
def test_every_container_reads_like_the_plain_table_alone_and_in_a_folder(tmp_path, name):
    WRITERS[name](FRAME, tmp_path / name)
    assert pairs(tmp_path / name) == pairs(tmp_path) == ROWS
    assert [each.source for each in inputs(tmp_path / name)] == [text for text, _ in ROWS]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.text('aé猫 ,;"\\\n').map("x{}x".format), st.sampled_from(["007", "NA", "1.10"])), min_size=1),
    st.sampled_from(["a.xlsx", "a.parquet", "columns.json", "index.json", "split.json", "a.jsonl.gz"]),
)
def test_what_pandas_writes_round_trips(tmp_path_factory, rows, name):
    frame = pd.DataFrame(rows, columns=["text", "label"])
    WRITERS[name](frame, path := tmp_path_factory.mktemp("pandas") / name)
    assert pairs(path) == pairs(frame) == rows


@settings(max_examples=60)
@given(
    st.sampled_from(["a.xlsx", "a.parquet", "a.csv.gz", "a.csv.zip", "a.csv.bz2", "a.csv.xz", "a.csv.tar.gz"]),
    st.floats(0, 1),
    st.binary(max_size=3),
)
def test_a_damaged_container_is_read_or_named_but_never_crashes(tmp_path_factory, name, share, junk):
    WRITERS[name](FRAME, path := tmp_path_factory.mktemp("damaged") / name)
    sound = path.read_bytes()
    place = int(share * len(sound))
    path.write_bytes(sound[:place] + junk + (sound[place + len(junk) :] if junk else b""))
    try:
        assert read(path)[0]
    except HaltwiseError as error:
        assert name in str(error)


def test_typed_cells_read_as_a_person_would_write_them(tmp_path):
    frame = pd.DataFrame({"text": list("abcd"), "label": [1.0, 2.5, True, datetime(2024, 5, 1)]})
    frame.to_excel(tmp_path / "a.xlsx", index=False)
    assert [label for _, label in pairs(frame)] == ["1", "2.5", "True", "2024-05-01"]
    assert pairs(tmp_path / "a.xlsx") == pairs(frame)
    for missing in (np.nan, None, pd.NA):
        with pytest.raises(HaltwiseError, match="row 1: the 'label' cell is empty"):
            read(pd.DataFrame({"text": ["a", "b"], "label": ["x", missing]}))


def test_a_frame_may_hold_arrays_and_pictures_and_come_by_split():
    series, picture = np.arange(6.0).reshape(3, 2), toys.picture("red", np.random.default_rng(0))
    assert pairs(pd.DataFrame({"signal": [series], "label": [1]}), "classification", "array")[0][0] is series
    assert pairs(pd.DataFrame({"image": [picture], "label": [1]}), "classification", "image")[0][0] is picture
    examples, notices = read({"train": FRAME, "dev": FRAME[:1], "test": FRAME[["text"]]})
    assert ([each.split for each in examples], len(notices)) == (["train"] * 4 + ["validation"], 1)


def test_sheets_that_are_not_used_are_named_and_two_tables_are_refused(tmp_path):
    book = openpyxl.Workbook()
    book.active.append(["Notes on this file"])
    for row in [["Survey"], [], ["text", "label"], *ROWS]:
        (book["May"] if "May" in book else book.create_sheet("May")).append(row)
    book.save(path := tmp_path / "a.xlsx")
    examples, notices = read(path)
    assert [(each.source, each.target) for each in examples] == ROWS
    assert "1 sheet(s) are not used: 'Sheet'" in notices[0]
    book.copy_worksheet(book["May"]).title = "June"
    book["June"]["A4"] = "changed"
    book.save(path)
    with pytest.raises(HaltwiseError, match=r"'May' and 'June'.*data\.options\.sheet"):
        read(path)
    assert read(path, reader="table", options={"sheet": "June"})[0][0].source == "changed"


def test_sheets_that_are_called_after_splits_are_the_splits(tmp_path):
    with pd.ExcelWriter(tmp_path / "a.xlsx") as book:
        FRAME[:3].to_excel(book, sheet_name="Train", index=False)
        FRAME[3:].to_excel(book, sheet_name="Test", index=False)
    assert pairs(tmp_path / "a.xlsx") == ROWS
    assert [each.split for each in read(tmp_path / "a.xlsx")[0]] == ["train"] * 3 + ["test"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet"])
def test_a_column_of_objects_is_named_and_its_fields_can_be_chosen(tmp_path, name):
    frame = pd.DataFrame({"question": ["why"], "answer": [{"de": "weil", "text": ["because"]}]})
    WRITERS[name](frame, path := tmp_path / name)
    assert ["such as answer.de" in each for each in read(path, "generation")[1]] == [True]
    (example,), (notice,) = read(path, "generation", target_column="answer.text.0")
    assert (example.source, example.target, "not used: 'answer.de'" in notice) == ("why", "because", True)


def hub_file(path, columns, features):
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns).replace_schema_metadata(metadata), path)


def test_the_hubs_layout_gives_shards_splits_and_the_names_of_classes(tmp_path):
    features = {"label": {"_type": "ClassLabel", "names": ["neg", "pos"]}}
    for name, labels in {"train-00000-of-00002": [0], "train-00001-of-00002": [1], "test-00000-of-00001": [-1]}.items():
        hub_file(tmp_path / f"data/{name}.parquet", {"text": [name], "label": labels}, features)
    for name in ("README.md", "dataset_infos.json", ".gitattributes"):
        (tmp_path / name).write_text("{}")
    examples, notices = read(tmp_path)
    assert [(each.target, each.split) for each in examples] == [("neg", "train"), ("pos", "train")]
    assert ["test split has no labels" in each for each in notices] == [True]
    tags = {"ner_tags": {"_type": "List", "feature": {"_type": "ClassLabel", "names": ["O", "B-X"]}}}
    hub_file(tmp_path / "tags.parquet", {"tokens": [["a", "b"]], "ner_tags": [[1, 0]]}, tags)
    assert pairs(tmp_path / "tags.parquet", "tagging") == [('["a", "b"]', '["B-X", "O"]')]


@pytest.mark.parametrize(("modality", "name"), [("image", None), ("image", "../../cat.png"), ("audio", None)])
def test_media_inside_parquet_reach_their_modality(tmp_path, modality, name):
    contents = []
    for index in range(20):
        if modality == "image":
            toys.picture("red", np.random.default_rng(index)).save(file := io.BytesIO(), "PNG")
        else:
            soundfile.write(file := io.BytesIO(), toys.tone(200 + index), 8000, format="FLAC")
        contents.append(file.getvalue())
    columns = {"item": [{"bytes": each, "path": name} for each in contents], "label": [0, 1] * 10}
    hub_file(tmp_path / "a.parquet", columns, {"item": {"_type": modality.title()}})
    assert [path.read_bytes() for path, _ in pairs(tmp_path / "a.parquet", "classification", modality)] == contents
    report = haltwise.check_data("classify", tmp_path / "a.parquet")
    assert (report["modality"], report["is_usable"]) == (modality, True)


def test_a_hugging_face_dataset_reads_like_its_table():
    datasets = pytest.importorskip("datasets")
    named = datasets.Dataset.from_pandas(FRAME).class_encode_column("label")
    examples, notices = read(datasets.DatasetDict(train=named, unsupervised=named), class_names=True)
    assert [(each.source, each.target) for each in examples] == ROWS
    assert ["not used: unsupervised" in each for each in notices] == [True]
    assert [each.source for each in inputs(named.select([2, 0]).remove_columns("label"))] == ["猫", ROWS[0][0]]
    pictures = [toys.picture("red", np.random.default_rng(index)) for index in range(20)]
    plain = datasets.Dataset.from_dict({"image": pictures, "label": [0, 1] * 10})
    for each in (plain, plain.class_encode_column("label"), plain.with_format("numpy")):
        assert haltwise.check_data("classify", each)["splits"] == {"train": 16, "validation": 2, "test": 2}


def write_tar(path, name, content=b"", link=None):
    member = tarfile.TarInfo(name)
    member.size, member.type, member.linkname = len(content), tarfile.SYMTYPE if link else tarfile.REGTYPE, link or ""
    with tarfile.open(path, "w:gz") as archive:
        archive.addfile(member, io.BytesIO(content))


@pytest.mark.parametrize("name", ["a.csv.gz", "a.zip", "a.xlsx", "a.tgz"])
def test_an_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    (path := tmp_path / name).write_bytes(gzip.compress(bytes(4 << 20)))
    if path.suffix == ".tgz":
        write_tar(path, "a.csv", bytes(4 << 20))
    elif path.suffix != ".gz":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("a.csv", bytes(4 << 20))
    with pytest.raises(HaltwiseError, match=f"{name}: this unpacks to more than 1 MB"):
        read(path)


def zipped(files):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


def test_archives_inside_archives_share_one_limit_and_end_at_a_depth(tmp_path, monkeypatch):
    monkeypatch.setattr(archives, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    (tmp_path / "wide.zip").write_bytes(zipped({f"{index}.zip": zipped({"a": bytes(600_000)}) for index in range(9)}))
    with pytest.raises(HaltwiseError, match=r"wide\.zip: this unpacks to more than 1 MB"):
        read(tmp_path / "wide.zip")
    content = zipped({"b.zip": zipped({"a.csv.gz": gzip.compress(b"text,label\na,b\n")})})
    (tmp_path / "three.zip").write_bytes(content)
    assert pairs(tmp_path / "three.zip") == [("a", "b")]
    (tmp_path / "four.zip").write_bytes(zipped({"c.zip": content}))
    with pytest.raises(HaltwiseError, match=r"four\.zip: its archives lie more than 3 deep"):
        read(tmp_path / "four.zip")


def test_unpacked_files_are_named_by_what_they_came_from(tmp_path):
    folder = toys.write_pictures(tmp_path / "pictures", 10)
    files = {str(each.relative_to(folder)): each.read_bytes() for each in folder.glob("*/*")} | {"red/bad.png": b"?"}
    (tmp_path / "a.zip").write_bytes(zipped({"b.zip": zipped(files)}))
    report = haltwise.check_data("classify", tmp_path / "a.zip")
    assert [each["where"] for each in report["problems"] if each["is_error"]] == ["a.zip/b.zip/red/bad.png"]
    assert {each["input"].removeprefix("a.zip/b.zip/") for each in report["preview"]} < files.keys()
    assert "haltwise-" not in json.dumps(report)
    hub_file(tmp_path / "a.parquet", {"image": [{"bytes": b"?", "path": "cat.png"}] * 20, "label": [0, 1] * 10}, {})
    with pytest.raises(HaltwiseError, match=r"row \d+: a\.parquet, row \d+, cat\.png"):
        toys.prepare({"train": tmp_path / "a.parquet", "val": tmp_path / "a.parquet"}, {"data.test_share": 0})


def test_names_in_a_zip_read_as_windows_and_macos_meant_them(tmp_path):
    unmarked = zipped({"set\\XXX\\1.png": b"", "set\\dog\\2.png": b""}).replace(b"XXX", "猫".encode())
    (tmp_path / "a.zip").write_bytes(unmarked)
    assert {target for _, target in pairs(tmp_path / "a.zip", "classification", "image")} == {"猫", "dog"}


def test_a_zipped_folder_of_inputs_gives_its_files(tmp_path):
    (tmp_path / "a.zip").write_bytes(zipped({"photos/1.png": b"", "photos/2.png": b""}))
    assert [each.source.name for each in inputs(tmp_path / "a.zip", "detection", "image")] == ["1.png", "2.png"]


def test_label_studios_export_is_read_by_the_names_of_its_fields(tmp_path):
    row = {"data": {"text": "hello"}, "annotations": [{"result": [{"value": {"choices": ["greeting"]}}]}]}
    (path := tmp_path / "a.json").write_text(json.dumps([row]))
    with pytest.raises(HaltwiseError, match="named with dots"):
        read(path)
    assert pairs(path, input_column="data.text", target_column="annotations.0.result.0.value.choices.0") == [
        ("hello", "greeting")
    ]


class HubDataset(list):
    """As much of a Hugging Face Dataset as is read, with the texts of a stored model and a ClassLabel."""

    described = {"text": {"_type": "Value"}, "label": {"_type": "ClassLabel", "names": ["no", "yes"]}}  # noqa: RUF012
    features = SimpleNamespace(to_dict=described.copy)

    def with_format(self, kind):
        return SimpleNamespace(iter=pa.Table.from_pylist(self).to_batches)


def test_a_class_label_gives_its_numbers_until_its_names_are_asked_for():
    dataset = HubDataset([{"text": "nope", "label": 0}, {"text": "sure", "label": 1}])
    examples, notices = read(dataset)
    assert [each.target for each in examples] == [0, 1]
    assert ["data.class_names=true" in each for each in notices] == [True]
    assert pairs(dataset, class_names=True) == [("nope", "no"), ("sure", "yes")]


@pytest.mark.slow
def test_a_model_that_knows_names_is_scored_on_those_of_a_class_label(tmp_path):
    rows = [{"text": text, "label": int(label == "NA")} for text, label in toys.texts(15)]
    named = [(row["text"], ("no", "yes")[row["label"]]) for row in rows]
    toys.train(named, tmp_path, {"trainer.max_epochs": 1})
    assert haltwise.evaluate(tmp_path, HubDataset(rows)) == haltwise.evaluate(tmp_path, named)


@pytest.mark.slow
def test_a_run_that_was_stored_with_a_class_labels_numbers_keeps_them(tmp_path):
    rows = [{"text": text, "label": int(label == "NA")} for text, label in toys.texts(15)]
    toys.train(rows, tmp_path, {"trainer.max_epochs": 1})  # Format 1 read a Dataset as this list.
    described, saved = json.loads((tmp_path / "model.json").read_text()), checkpoint.read_checkpoint(tmp_path)
    del described["config"]["data"]["class_names"], saved.fingerprints[""].settings["data.class_names"]
    (tmp_path / "model.json").write_text(json.dumps(described))
    checkpoint.write_checkpoint(tmp_path, saved)
    assert haltwise.evaluate(tmp_path, HubDataset(rows)) == haltwise.evaluate(tmp_path, rows)
    toys.train(HubDataset(rows), tmp_path, {"trainer.max_epochs": 2}, resume=True)
    assert haltwise.calibrate(tmp_path, HubDataset(rows), mean_steps=2)["examples"] > 0
    assert {each.label for each in haltwise.load(tmp_path).predict(HubDataset(rows))} <= {"0", "1"}


@pytest.mark.parametrize("name", ["../a.csv", "/a.csv", "a/../../a.csv", "..\\a.csv", "C:/a.csv"])
def test_an_archive_whose_names_leave_its_folder_is_refused(tmp_path, name):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr(name, "text,label\na,b\n")
    write_tar(tmp_path / "a.tgz", name, b"text,label\na,b\n")
    for packed in ("a.zip", "a.tgz"):
        with pytest.raises(HaltwiseError, match="leaves the archive's folder"):
            read(tmp_path / packed)


def test_a_link_in_an_archive_is_named_and_not_followed(tmp_path):
    FRAME.to_csv(tmp_path / "outside.csv")
    write_tar(tmp_path / "a.tgz", "a.csv", link=str(tmp_path / "outside.csv"))
    with pytest.warns(haltwise.Notice, match="links in an archive"), pytest.raises(HaltwiseError, match="no reader"):
        list(inputs(tmp_path / "a.tgz"))


@pytest.mark.parametrize("task", ["classification", "tagging", "generation"])
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", 'one, "two"\n\nthree four\n'),
        ("a.txt", 'text\tid\none, "two"\t1\n\t2\nthree four\t3\n'),
        ("a.csv", 'one, "two"\n\nthree four\n'),
        ("a.csv", 'text\n"one, ""two"""\n""\nthree four\n\n'),
        ("a.csv", 'text\n"one, ""two"""\n\nthree four\n'),
        ("a.csv", 'id,text\n\n1,"one, ""two"""\n,\n3,three four\n,\n'),
        ("a.jsonl", '"one, \\"two\\""\n""\n"three four"\n'),
        ("a.json", '["one, \\"two\\"", null, "three four"]'),
        ("a.jsonl", '{"text": "one, \\"two\\""}\n{}\n\n{"text": "three four"}\n'),
    ],
)
def test_every_row_of_inputs_comes_through_in_order(tmp_path, name, text, task):
    (tmp_path / name).write_text(text)
    found = [(each.source, bool(each.error)) for each in inputs(tmp_path / name, task)]
    assert found == [('one, "two"', False), ("", True), ("three four", False)]


def test_plain_lines_are_prompts_for_a_language_model_and_paths_for_media(tmp_path):
    (path := tmp_path / "a.txt").write_text("a.png\nb c.png\n")
    assert [each.source for each in inputs(path, "language_model", "prompt")] == ["a.png", "b c.png"]
    assert [each.source.name for each in inputs(path, "classification", "image")] == ["a.png", "b c.png"]


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl.gz", "a.parquet"])
def test_inputs_are_read_in_flat_memory(tmp_path, monkeypatch, name):
    monkeypatch.setattr(textfiles, "_SAMPLE_BYTES", 10_000)
    peaks = []
    for count in (1200, 1200, 6000):  # The first also loads the libraries.
        frame = pd.DataFrame({"text": [f"{index} " + "some words " * 30 for index in range(count)]})
        WRITERS[name](frame, tmp_path / name)
        next(inputs(tmp_path / name))
        tracemalloc.start()
        assert sum(1 for _ in inputs(tmp_path / name)) == count
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.5 * peaks[1]


def test_excels_escaped_line_ends_are_line_ends(tmp_path):
    FRAME.replace("\n", "_x000D_\n", regex=True).to_excel(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == ROWS


def test_a_path_copied_on_windows_loses_its_quotes(tmp_path):
    (tmp_path / "list.txt").write_text('"photos\\a b.png"\n')
    assert [each.source for each in inputs(tmp_path / "list.txt", modality="image")] == [tmp_path / "photos/a b.png"]


def test_links_are_not_taken_for_text_in_silence():
    frame = pd.DataFrame({"image": ["s3://bucket/1?v=2", "https://example.org/2"], "label": ["cat", "dog"]})
    assert ["'image' holds links" in each for each in read(frame)[1]] == [True]


def test_masks_inside_class_folders_are_named(tmp_path):
    for folder in ("ill/images", "ill/masks", "well/images", "well/lung masks"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "1.png").touch()
    assert ["2 folder(s) inside classes" in each for each in read(tmp_path, modality="image")[1]] == [True]


@pytest.mark.parametrize("span", [[0, 3, "PER"], {"start": 0, "end": 3, "label": "PER"}])
def test_spans_of_characters_are_refused_as_such(tmp_path, span):
    rows = [{"text": f"Ann is {number}", "label": [span]} for number in range(20)]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    report = haltwise.check_data("tag", path)
    assert {"spans of characters" in each["cause"] for each in report["problems"] if each["is_error"]} == {True}


@pytest.mark.parametrize("given", ["", "a.json"])
def test_boxes_in_an_unknown_format_are_not_taken_for_a_table(tmp_path, given):
    shapes = [{"label": "cat", "points": [[1, 1], [5, 5]], "shape_type": "rectangle"}]
    for stem in "ab":
        toys.picture("red", np.random.default_rng(0)).save(tmp_path / f"{stem}.png")
        (tmp_path / f"{stem}.json").write_text(json.dumps({"flags": {}, "shapes": shapes, "imagePath": f"{stem}.png"}))
    with pytest.raises(HaltwiseError, match=r"(?s)no reader recognises.*COCO"):
        read(tmp_path / given, "detection", "image")


def test_pairs_without_a_header_get_a_notice_whose_advice_works(tmp_path):
    lines = "".join(f"number {number}\tnombre {number}\n" for number in range(200))
    for header, task, count in (("", "language_model", 1), ("input\ttarget\n", "generation", 0)):
        (path := tmp_path / "a.txt").write_text(header + lines)
        report = haltwise.check_data("generate", path)
        assert (report["task"], sum("parted by tabs" in each["cause"] for each in report["problems"])) == (task, count)
