import io
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise_runtime import numpyfiles

Y = np.arange(40) % 2
X = np.random.default_rng(0).normal(Y[:, None, None], size=(40, 10, 3)).astype(np.float32)


def contents(data, overrides=None):
    prepared = toys.prepare(data, overrides)
    stores = {"train": prepared.train, "validation": prepared.validation, "test": prepared.test}
    return {
        name: sorted(
            (store[index].values.flatten().tolist(), prepared.loaded.task.count(store.targets[index]).popitem())
            for index in range(len(store))
        )
        for name, store in stores.items()
    }


def in_folder(folder, **arrays):
    for name, array in arrays.items():
        np.save(folder / f"{name}.npy", array)
    return folder


def in_archive(folder, *unnamed, **arrays):
    np.savez_compressed(folder / "data.npz", *unnamed, **arrays)
    return folder / "data.npz"


def with_padding(value):
    return np.concatenate([X, np.full((40, 4, 3), value, np.float32)], axis=1)


FORMS = {
    "tensors": lambda folder: (torch.from_numpy(X), torch.from_numpy(Y)),
    "lists": lambda folder: (list(X), Y.tolist()),
    "dict": lambda folder: {"X": X, "y": Y[:, None]},
    "one-hot": lambda folder: (X, np.eye(2)[Y]),
    "pairs": lambda folder: list(zip(X, Y, strict=True)),
    "npz": lambda folder: in_archive(folder, signals=X, labels=Y.astype("S1"), rate=np.array(100)),
    "unnamed": lambda folder: in_archive(folder, X, Y.astype(float)),
    "folder": lambda folder: in_folder(folder, X=np.asfortranarray(X), y=Y.astype(str)),
    "lengths": lambda folder: in_archive(folder, x=with_padding(9), y=Y, lengths=np.full(40, 10)),
    "nan": lambda folder: in_folder(folder, x=with_padding(np.nan), y=Y),
    "classes": lambda folder: in_archive(folder, x=X, y=1 - Y, classes=np.array(["1", "0"])),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_examples_in_the_same_splits(tmp_path, form):
    assert contents(FORMS[form](tmp_path)) == contents((X, Y))


def test_splits_are_taken_from_names_or_from_an_array(tmp_path):
    named = contents(in_archive(tmp_path, x_train=X[:30], y_train=Y[:30], test_x=X[30:], test_y=Y[30:]))
    assert len(named["test"]) == 10
    assert named == contents({"x": X, "y": Y, "split": ["Training"] * 30 + ["test"] * 10})
    assert named == contents({"train": (X[:30], Y[:30]), "test": (X[30:], Y[30:])})


@pytest.mark.parametrize("form", ["tuple", "named", "items", "table"])
def test_no_group_lands_in_two_splits(tmp_path, form):
    groups, overrides = np.arange(40) // 4, {"data.group_column": "Ward"} if form in ("named", "table") else {}
    in_folder(tmp_path, **{f"row{index}": row for index, row in enumerate(X)})
    rows = [(f"row{index}.npy", Y[index], groups[index]) for index in range(40)]
    data = {
        "tuple": (X, Y, groups),
        "named": in_archive(tmp_path, x=X, y=Y, ward=groups),
        "items": [{"series": x, "label": y, "group": group} for x, y, group in zip(X, Y, groups, strict=True)],
        "table": toys.write_csv(tmp_path / "rows.csv", [("file", "label", "WARD"), *rows]),
    }
    prepared = toys.prepare(data[form], overrides)
    held = [{each.group for each in store.examples} for store in (prepared.train, prepared.validation, prepared.test)]
    assert list(map(len, held)) == [8, 1, 1]
    assert set.union(*held) == set(map(str, range(10)))


@pytest.mark.slow
def test_a_model_trains_on_uneven_arrays_and_predicts_from_memory_and_from_files(tmp_path):
    x = [row[: 5 + index % 6] * 1000 + 5000 for index, row in enumerate(X)]
    model = toys.train((x, Y), tmp_path / "model")
    np.save(tmp_path / "one.npy", x[1].astype(">f8"))
    assert [each.label for each in model.predict([x[0], tmp_path / "one.npy", x[3].tolist()])] == ["0", "1", "1"]
    assert haltwise.evaluate(model, (x, Y))["examples"] == 4
    for odd, cause in ((X[0, :, :2], "input 0: this input has 2 channels"), (X[0] * np.inf, "NaN or infinite")):
        with pytest.raises(HaltwiseError, match=cause):
            model.predict([odd])


def test_channels_first_is_read_like_channels_last():
    with pytest.warns(haltwise.Notice, match=r"read as \(channel, time\)"):
        turned = toys.prepare({name: (X.transpose(0, 2, 1), Y) for name in ("train", "validation", "test")}).train[0]
    torch.testing.assert_close(turned.values, torch.from_numpy((X[0] - X.mean(axis=(0, 1))) / X.std(axis=(0, 1))))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda folder: (X, Y[:39]), "x has 40 rows, but y has 39"),
        (lambda folder: X, "no array of targets"),
        (lambda folder: in_archive(folder, x=X, diagnosis=Y), "data.target_column.*diagnosis"),
        (lambda folder: in_archive(folder, x=X, data=X, y=Y), "both 'x' and 'data'"),
        (lambda folder: in_archive(folder, x=np.array([X[0], X[1, :5]], object), y=Y[:2]), "could run code"),
        (lambda folder: in_folder(folder, x=X, y=Y.astype(object)), "could run code"),
        (lambda folder: {"x": X, "y": Y, "lengths": np.full(40, 11)}, r"x\[0\]: its length is 11"),
        (lambda folder: ([X[0, :, :2], *X[1:]], Y), r"x\[0\]: this input has 2 channels"),
        (lambda folder: (np.where(np.arange(X.size).reshape(X.shape) == 95, np.nan, X), Y), r"x\[3\]: .*NaN"),
        (lambda folder: (X.astype(complex), Y), "real numbers"),
    ],
)
def test_bad_arrays_are_named(tmp_path, make, cause):
    with pytest.raises(HaltwiseError, match=cause):
        toys.prepare(make(tmp_path))


def test_an_archive_past_the_limit_is_refused_before_it_is_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(numpyfiles, "MAX_ARCHIVE_BYTES", 1000)
    path = in_archive(tmp_path, x=X)
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(HaltwiseError, match="unpacks to more than"):
        numpyfiles.open_npz(path)


@settings(max_examples=150)
@given(st.sampled_from([".npy", ".npz"]), st.integers(0, 400), st.binary(max_size=3), st.booleans())
def test_a_damaged_file_is_read_or_named_but_never_crashes(tmp_path_factory, suffix, place, junk, is_cut):
    (np.save if suffix == ".npy" else np.savez_compressed)(buffer := io.BytesIO(), X[0])
    sound, path = buffer.getvalue(), tmp_path_factory.getbasetemp() / f"damaged{suffix}"
    place %= len(sound)
    path.write_bytes(sound[:place] + junk + (b"" if is_cut else sound[place + len(junk) :]))
    try:
        read = haltwise.read_array(path) if suffix == ".npy" else numpyfiles.open_npz(path)
    except HaltwiseError as error:
        assert path.name in str(error) or "real numbers" in str(error)
    else:
        assert not (is_cut and place + len(junk) < len(sound) - 2), read
