"""A model folder is whole or it is named as damaged, and one of an earlier release still opens."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import haltwise
import toys
from haltwise import HaltwiseError
from haltwise.outputs import finish_writing, write_together


class Killed(BaseException):
    pass


def test_a_writer_that_dies_at_any_move_leaves_all_old_files_or_all_new(tmp_path, monkeypatch):
    def dying(real, last):
        def move(*given):
            if next(moves) >= last:
                raise Killed
            return real(*given)

        return move

    outcomes = set()
    for last in range(5):
        write_together(tmp_path, dict.fromkeys("abc", b"old"))
        moves = itertools.count()
        with monkeypatch.context() as patch, pytest.raises(Killed):
            for name in ("rename", "replace", "rmdir"):
                patch.setattr(Path, name, dying(getattr(Path, name), last))
            write_together(tmp_path, dict.fromkeys("abc", b"new"))
        finish_writing(tmp_path)
        outcomes.add(tuple(each.read_bytes() for each in tmp_path.iterdir()))
    assert outcomes == {(b"old",) * 3, (b"new",) * 3}


def test_loading_finishes_a_save_that_was_cut_short(trained, tmp_path):
    shutil.copytree(trained("image").folder, tmp_path, dirs_exist_ok=True)
    shutil.copytree(trained("text").folder, tmp_path / ".written")
    (tmp_path / ".written/model.safetensors").replace(tmp_path / "model.safetensors")
    assert haltwise.load(tmp_path).predict(["the spy"])[0].label == "007"


def test_one_changed_bit_of_a_weight_is_found(trained, tmp_path):
    shutil.copytree(trained("text").folder, tmp_path, dirs_exist_ok=True)
    content = bytearray((tmp_path / "model.safetensors").read_bytes())
    content[-9] ^= 1
    (tmp_path / "model.safetensors").write_bytes(content)
    with pytest.raises(HaltwiseError, match=r"model\.safetensors is missing, damaged or from another model"):
        haltwise.load(tmp_path)


@settings(max_examples=120)
@given(st.data())
def test_a_changed_description_predicts_or_is_named(trained, tmp_path_factory, data):
    folder = tmp_path_factory.getbasetemp() / "changed"
    shutil.copytree(trained("text").folder, folder, dirs_exist_ok=True)
    holder = whole = {"": json.loads((folder / "model.json").read_text())}
    key = ""
    for _ in range(data.draw(st.integers(0, 3))):
        if isinstance(holder[key], dict) and holder[key]:
            holder, key = holder[key], data.draw(st.sampled_from(sorted(holder[key])))
    holder[key] = data.draw(st.sampled_from([None, -1, "x", [], {}, [[]], 1.5]))
    (folder / "model.json").write_text(json.dumps(whole[""]))
    try:
        (result,) = haltwise.load(folder).predict(["the spy"])
    except HaltwiseError as error:
        assert str(folder) in str(error)
    else:
        assert result.label in toys.WORDS
