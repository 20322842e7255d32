import random
from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import Example, HaltwiseError, Notice
from haltwise.config.schema import Data
from haltwise.data.fingerprints import fingerprint
from haltwise.data.splits import make_splits, select_split


def examples(counts, prefix="", **fields):
    return [Example(f"{prefix}{label}{n}", label, "here", **fields) for label in counts for n in range(counts[label])]


def sources(chosen):
    return sorted(example.source for example in chosen)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 60), min_size=2, max_size=6).filter(lambda counts: max(counts) >= 20), st.integers(0, 9))
def test_cuts_partition_the_data_fairly_in_any_row_order(counts, seed):
    counts = dict(zip("abcdef", counts, strict=False))
    data = examples(counts)
    splits, record = make_splits(data, Data(split_seed=seed), list)
    assert sources(example for split in splits.values() for example in split) == sources(data)
    assert {example.target for example in splits["train"]} == set(counts)
    tested = Counter(example.target for example in splits["test"])
    assert all(abs(tested[label] - 0.1 * count) < 2 for label, count in counts.items())
    random.Random(seed).shuffle(data)
    assert sources(make_splits(data, Data(split_seed=seed), list)[0]["test"]) == sources(splits["test"])
    for name in splits:
        assert sources(select_split(data, record, name)) == sources(splits[name])


def test_copies_of_an_input_stay_together():
    splits, _ = make_splits(examples({"a": 30, "b": 30}) * 2, Data(), list)
    assert not set(sources(splits["train"])) & set(sources(splits["test"] + splits["validation"]))


def test_no_group_lands_in_two_splits():
    data = [replace(each, group=f"speaker{n % 7}") for n, each in enumerate(examples({"a": 50, "b": 50}))]
    groups = [{example.group for example in split} for split in make_splits(data, Data(), list)[0].values()]
    assert all(groups)
    assert sum(map(len, groups)) == 7


def test_too_few_groups_name_the_way_out():
    with pytest.raises(HaltwiseError, match=r"data\.group_column=none"):
        make_splits(examples({"a": 50, "b": 50}, group="one"), Data(), list)
    assert len(make_splits(examples({"a": 50, "b": 50}, group="one"), Data(group_column="none"), list)[0]["test"]) == 10


def test_groups_that_the_given_splits_share_are_not_kept():
    data = examples({"a": 20, "b": 20}, group="one", split="train") + examples({"a": 2}, "t", group="one", split="test")
    with pytest.warns(Notice, match="share speakers"):
        assert len(make_splits(data, Data(), list)[0]["validation"]) == 4


def test_later_data_is_never_tested_on_what_was_trained_on():
    data, new = examples({"a": 50, "b": 50}), examples({"a": 30}, "new")
    splits, record = make_splits(data, Data(), list)
    assert select_split(new, record, None) == new
    with pytest.warns(Notice, match="90 of these 130 inputs were used in training"):
        assert sources(select_split(data + new, record, None)) == sources(splits["test"] + new)
    with pytest.warns(Notice, match="1 of these 31 inputs were also"):
        assert len(select_split([splits["train"][0], *new], record, None)) == 31
    with pytest.raises(HaltwiseError, match="trained or tuned on this data"):
        select_split(splits["train"], record, None)
    with pytest.raises(HaltwiseError, match="no validation split"):
        select_split(new, record, "validation")


def test_a_file_is_known_by_its_content_wherever_it_lies(tmp_path):
    for name, last in (("a", b"1"), ("moved", b"1"), ("other", b"2")):
        (tmp_path / name).write_bytes(bytes(200_001) + last)
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "moved") != fingerprint(tmp_path / "other")


def test_stored_fingerprints_stay_valid():
    assert fingerprint("haltwise") == "86410e027c4c115f"
