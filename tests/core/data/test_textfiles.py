import gzip
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haltwise.errors import HaltwiseError, Notice
from haltwise.textfiles import read_text

pytestmark = pytest.mark.filterwarnings("error::haltwise.errors.Notice")

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"]


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "notes.txt"

    def write_and_read(content):
        path.write_bytes(content)
        return read_text(path)

    return write_and_read


@settings(derandomize=True, database=None, deadline=None, max_examples=60)
@given(st.text(st.characters(exclude_categories=["Cc", "Cs"])), st.sampled_from(ENCODINGS))
def test_marked_text_round_trips(read, text, encoding):
    assert read(("\ufeff" + text).encode(encoding)) == text


@pytest.mark.parametrize("encoding", ENCODINGS[:3])
@pytest.mark.parametrize("text", ["", "a,b", "café 👩\n", "привет всем\nждём\n", "一上海欢迎你\n谢谢大家\n"])
def test_unmarked_unicode_is_recognised(read, text, encoding):
    assert read(text.encode(encoding)) == text


def test_only_real_line_ends_are_normalised(read):
    assert read("a\r\nb\rc\nd\u2028e\x0cf".encode()) == "a\nb\nc\nd\u2028e\x0cf"


def test_windows_1252_is_read_with_a_notice(read):
    with pytest.warns(Notice, match=r"notes\.txt.*Windows-1252"):
        assert read(b"caf\xe9 \x80 \x93ok\x94") == "café € “ok”"


@pytest.mark.parametrize("content", [b"caf\xc3\xa9\r\nna\xc3ve\n", b"\xef\xbb\xbfa\nb\xe9", b"\xc3\xa9\n\xf0\x9f\x91"])
def test_damaged_utf8_is_refused_with_its_line(read, content):
    with pytest.raises(HaltwiseError, match=r"notes\.txt:2: byte 0x.. is not valid UTF-8"):
        read(content)


@pytest.mark.parametrize("text", ["text\nhello\0\nthere\n", "text\nhello!\0\nthere\n"])
def test_a_stray_zero_byte_is_not_utf16(read, text):
    assert read(text.encode()) == text


@pytest.mark.parametrize("content", [random.Random(0).randbytes(2000), gzip.compress(b"a,b\n", mtime=0), bytes(64)])
def test_binary_files_are_refused(read, content):
    with pytest.raises(HaltwiseError, match=r"notes\.txt: is a binary file"):
        read(content)


def test_missing_and_unreadable_files_are_named(tmp_path):
    with pytest.raises(HaltwiseError, match=r"gone\.txt: no such file"):
        read_text(tmp_path / "gone.txt")
    with pytest.raises(HaltwiseError, match=f"{tmp_path.name}: cannot be read"):
        read_text(tmp_path)
