"""Read a text file in whichever encoding an editor or a spreadsheet saved it."""

import codecs
import re
from pathlib import Path

from haltwise.errors import HaltwiseError, notice

# UTF-32 comes first: its little-endian mark begins with that of UTF-16.
_MARKED_ENCODINGS = {
    codecs.BOM_UTF32_LE: "UTF-32-LE",
    codecs.BOM_UTF32_BE: "UTF-32-BE",
    codecs.BOM_UTF16_LE: "UTF-16-LE",
    codecs.BOM_UTF16_BE: "UTF-16-BE",
    codecs.BOM_UTF8: "UTF-8",
}
_CONTROL_BYTES = re.compile(rb"[\x00-\x08\x0e-\x1a\x1c-\x1f]")  # Text may hold white space and terminal escapes.
_SAMPLE_BYTES = 65_536


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark, and with every line ended by a line feed alone.

    UTF-8, UTF-16 and marked UTF-32 are recognised. Other text is taken for Windows-1252, with a notice.
    """
    try:
        content = path.read_bytes()
    except FileNotFoundError as error:
        raise HaltwiseError(f"{path}: no such file. Check the path.") from error
    except OSError as error:
        raise HaltwiseError(f"{path}: cannot be read ({error.strerror}). Give a file that you may read.") from error
    return _with_line_feeds(_decode(content, path))


def _decode(content: bytes, path: Path) -> str:
    for mark, encoding in _MARKED_ENCODINGS.items():
        if content.startswith(mark):
            return _decode_as(encoding, content.removeprefix(mark), path)
    sample = content[:_SAMPLE_BYTES]
    if utf16 := _unmarked_utf16(sample):
        return _decode_as(utf16, content, path)
    # A tenth of compressed bytes are control characters. Scraped text has the odd one.
    if len(_CONTROL_BYTES.findall(sample)) > max(2, 0.03 * len(sample)):
        raise HaltwiseError(f"{path}: is a binary file, not text. Unpack it, or export it as UTF-8 text.")
    try:
        return content.decode("UTF-8")
    except UnicodeDecodeError:
        if _is_damaged_utf8(content):
            return _decode_as("UTF-8", content, path)
    text = _decode_as("Windows-1252", content, path)
    notice(f"{path} is not UTF-8, so it was read as Windows-1252. If its letters come out wrong, save it as UTF-8.")
    return text


def _decode_as(encoding: str, content: bytes, path: Path) -> str:
    try:
        return content.decode(encoding)
    except UnicodeDecodeError as error:
        line = _with_line_feeds(content[: error.start].decode(encoding)).count("\n") + 1
        raise HaltwiseError(
            f"{path}:{line}: byte 0x{content[error.start]:02X} is not valid {encoding}. The file is damaged, or in "
            "another encoding. Mend that line, or save the file as UTF-8."
        ) from error


def _unmarked_utf16(sample: bytes) -> str | None:
    """The byte order, if this is UTF-16. It shows in ASCII characters, which it pairs with a zero byte."""
    if b"\0" not in sample:
        return None
    readings = {encoding: sample.decode(encoding, "replace") for encoding in ("UTF-16-LE", "UTF-16-BE")}
    encoding = max(readings, key=lambda name: _count_ascii(readings[name]))
    text = readings[encoding][:-1]  # The sample may end inside a character.
    if "\ufffd" in text or _CONTROL_BYTES.search(text.encode()):
        return None
    if 2 * _count_ascii(text) > len(text):
        return encoding
    # Other scripts leave little ASCII but line ends, and UTF-8 with a stray zero byte can mimic one of those.
    as_utf8 = sample.replace(b"\0", b"")
    could_be_utf8 = "\ufffd" not in as_utf8.decode(errors="replace")[:-1] and not _CONTROL_BYTES.search(as_utf8)
    return encoding if "\n" in readings[encoding] and not could_be_utf8 else None


def _is_damaged_utf8(content: bytes) -> bool:
    """Windows-1252 seldom forms a valid multi-byte sequence by chance, so a few of those outweigh many bad bytes."""
    sound = content.decode(errors="ignore")
    bad_bytes = len(content) - len(sound.encode())
    return 20 * (len(sound) - _count_ascii(sound)) >= bad_bytes


def _count_ascii(text: str) -> int:
    return len(text.encode("ascii", "ignore"))


def _with_line_feeds(text: str) -> str:
    return text.replace("\r\n", "\n").replace("\r", "\n")
