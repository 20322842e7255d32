import gzip
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

import haltwise
import toys
from components import built_in

IdxFiles = built_in("readers", "idx")
REQUEST = haltwise.ReadRequest(
    suffixes=frozenset(), is_inline=None, input_columns=(), target_columns=(), excerpt_columns=()
)


def write(folder, prefix, images, labels, suffix=""):
    for name, array in ((f"{prefix}-images-idx3-ubyte", images), (f"{prefix}-labels-idx1-ubyte", labels)):
        content = struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.astype("u1").tobytes()
        (folder / (name + suffix)).write_bytes(gzip.compress(content) if suffix else content)


@settings(max_examples=20)
@given(arrays("u1", array_shapes(min_dims=3, max_dims=3)), st.sampled_from(["", ".gz"]))
def test_round_trip(tmp_path_factory, images, suffix):
    folder, labels = tmp_path_factory.mktemp("idx"), np.arange(len(images))[::-1]
    write(folder, "t10k", images, labels, suffix)
    examples = list(IdxFiles().read(folder, REQUEST))
    assert np.array_equal([example.source for example in examples], images)
    assert [(example.target, example.split) for example in examples] == [(label, "test") for label in labels]


def test_a_folder_gives_train_and_test_once_though_archives_lie_beside(tmp_path):
    images = np.random.default_rng(0).integers(0, 255, (40, 6, 6))
    write(tmp_path, "train", images[:30], np.arange(30) % 2)
    write(tmp_path, "train", images[:30], np.arange(30) % 2, ".gz")
    write(tmp_path, "t10k", images[30:], np.arange(10) % 2, ".gz")
    prepared = toys.prepare(tmp_path)
    assert (len(prepared.train.examples), len(prepared.validation.examples), len(prepared.test)) == (27, 3, 10)


@pytest.mark.parametrize(
    ("suffix", "damage", "message"),
    [
        ("", lambda content: content[:-1], "declares 8 bytes, but holds 7"),
        ("", lambda content: b"text" + content, "not an IDX file"),
        ("", lambda content: b"", "cannot be read"),
        (".gz", lambda content: content[:-9], "cannot be read"),
    ],
)
def test_damage_is_named(tmp_path, suffix, damage, message):
    write(tmp_path, "train", np.ones((2, 2, 2)), np.ones(2), suffix)
    file = tmp_path / f"train-images-idx3-ubyte{suffix}"
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(haltwise.HaltwiseError, match=f"{file.name}.*{message}"):
        list(IdxFiles().read(tmp_path, REQUEST))


def test_labels_must_be_there_and_as_many(tmp_path):
    write(tmp_path, "train", np.ones((2, 2, 2)), np.ones(3))
    with pytest.raises(haltwise.HaltwiseError, match="2 images, but has 3 labels"):
        list(IdxFiles().read(tmp_path, REQUEST))
    (tmp_path / "train-labels-idx1-ubyte").unlink()
    with pytest.raises(haltwise.HaltwiseError, match="train-labels-idx1-ubyte, are not beside it"):
        list(IdxFiles().read(tmp_path, REQUEST))


def test_an_archive_that_declares_too_much_is_refused_at_once(tmp_path):
    header = struct.pack(">HBB3I", 0, 8, 3, 1 << 20, 1 << 10, 1 << 10)
    (tmp_path / "train-images-idx3-ubyte.gz").write_bytes(gzip.compress(header))
    with pytest.raises(haltwise.HaltwiseError, match="unpacks to more than 8 GB"):
        list(IdxFiles().read(tmp_path, REQUEST))
