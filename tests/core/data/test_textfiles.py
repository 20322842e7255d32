import gzip
import random
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise import HaltwiseError, Notice, read_text
from haltwise_runtime import textfiles

pytestmark = pytest.mark.filterwarnings("error::haltwise.errors.Notice")

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]
WORDS = ["the", "late", "card\n", "café", "iPhone手机", "😀", "don\u2019t", "ждём", "สวัสดี", "£5"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "notes.txt"

    def write_and_read(content):
        path.write_bytes(content)
        return read_text(path)

    return write_and_read


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.lists(st.sampled_from(WORDS)).map(" ".join), st.sampled_from(ENCODINGS))
def test_marked_text_round_trips(read, text, encoding):
    assert read(("\ufeff" + text).encode(encoding)) == text
    assert read(text.encode()) == text


@pytest.mark.parametrize("encoding", ENCODINGS[:3])
@pytest.mark.parametrize("text", ["", "text,label\n", "café 👩\n", "привет всем\nждём\n", "一上海欢迎你\n谢谢大家\n"])
def test_unmarked_unicode_is_recognised(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_only_real_line_ends_are_normalised(read):
    assert read("a\r\nb\rc\nd\u2028e\x0cf".encode()) == "a\nb\nc\nd\u2028e\x0cf"


def test_windows_1252_is_read_with_a_notice(read):
    with pytest.warns(Notice, match=r"notes\.txt.*Windows-1252"):
        assert read(b"caf\xe9 \x80 \x93ok\x94") == "café € “ok”"


def test_damaged_utf8_is_never_read_in_silence(read):
    with pytest.warns(Notice, match="cp1252"):
        read(b"caf\xc3\xa9\r\nna\xc3ve\n")


def test_text_that_mentions_an_encoding_is_still_utf8(read):
    text = "text\nthe page said charset=windows-1252\n" + "plain words here\n" * 500 + "café\n"
    assert read(text.encode()) == text


@pytest.mark.parametrize("content", [random.Random(0).randbytes(2000), gzip.compress(b"a,b\n", mtime=0)])
def test_binary_files_are_refused(read, content):
    with pytest.raises(HaltwiseError, match=r"notes\.txt: is a binary file"):
        read(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
def test_the_lines_of_a_long_file_are_those_of_its_text(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr(textfiles, "_SAMPLE_BYTES", 3000)
    text = "some plain words to begin with\r\n" * 300 + "and then a café, near the end\r\n" * 300
    (path := tmp_path / "long.txt").write_bytes(text.encode(encoding))
    with warnings.catch_warnings(action="ignore", category=Notice):
        assert "".join(textfiles.Lines(path)) == text.replace("\r", "")


def test_missing_and_unreadable_files_are_named(tmp_path):
    with pytest.raises(HaltwiseError, match=r"gone\.txt: no such file"):
        read_text(tmp_path / "gone.txt")
    with pytest.raises(HaltwiseError, match=f"{tmp_path.name}: cannot be read"):
        read_text(tmp_path)
