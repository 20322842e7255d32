from dataclasses import replace

from hypothesis import given, settings
from hypothesis import strategies as st

from annotated import REQUEST, read_with, splits, write
from components import built_in

WORDS = st.lists(st.sampled_from(["UP", "DON'T", "007", "猫", "#"]), max_size=3).map(" ".join)


def read(path):
    return read_with(
        built_in("readers", "librispeech")(), path, replace(REQUEST, suffixes=frozenset({".flac", ".m4a", ".txt"}))
    )


@settings(max_examples=25)
@given(
    st.lists(WORDS, min_size=1, max_size=4),
    st.sampled_from([" ", "\t", "  "]),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_transcripts_read_alike_however_they_were_saved(tmp_path_factory, texts, gap, line_end, encoding):
    top, names = tmp_path_factory.mktemp("speech"), [f"7-1-{index}" for index in range(len(texts))]
    lines = line_end.join(name + gap + text for name, text in zip(names, texts, strict=True))
    write(top / "dev-clean/7/1", {"7-1.trans.txt": lines.encode(encoding)} | {f"{name}.flac": "" for name in names})
    examples, *problems = read(top)
    found = [(each.source.stem, each.target, each.split, each.group) for each in examples]
    assert found == [(name, text, "validation", "7") for name, text in zip(names, texts, strict=True)]
    assert problems == [[], []]


def test_what_is_not_used_is_named_and_nothing_else(tmp_path):
    files = {"train/1/a.trans.txt": "a UP", "train/1/b.trans.txt": "b UP", "x/y/z/test/2/3/c.trans.txt": "c UP"}
    used = {"train/1/a.flac": "train", "train/1/b.flac": "train", "x/y/z/test/2/3/c.flac": "test"}
    spare = ["train/1/a.m4a", "train/9/d.flac", "train/1/a.TextGrid"]
    write(tmp_path, files | dict.fromkeys([*used, *spare, "SPEAKERS.TXT"], ""))
    (tmp_path / "train/1/loop").symlink_to(tmp_path)
    examples, errors, notices = read(tmp_path)
    assert (splits(examples, tmp_path), errors) == (used, [])
    assert all(name in notice for name, notice in zip(spare, notices, strict=True))
