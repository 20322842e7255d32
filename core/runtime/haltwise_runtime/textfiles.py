"""Read a text file in whichever encoding an editor or a spreadsheet saved it."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import final

from charset_normalizer import CharsetMatch, from_bytes

from haltwise_runtime.errors import HaltwiseError, notice

_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_SAMPLE_BYTES = 4 << 20


def read_text(path: Path) -> str:
    """The file's text, without a byte-order mark, and with every line ended by a line feed alone.

    It may be UTF-8, UTF-16 or marked UTF-32, or, with a notice, Windows-1252.
    """
    with _explained(path):
        text = str(_decode(path.read_bytes(), path))
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


@final
class Lines:
    """The lines of `read_text`, which can be gone through again and again without being held in memory."""

    def __init__(self, path: Path) -> None:
        with _explained(path), path.open("rb") as file:
            stretches = iter(lambda: file.read(_SAMPLE_BYTES), b"")
            first = next(stretches, b"")
            sample = next((each for each in stretches if not each.isascii()), first) if first.isascii() else first
            sample += file.readline()  # Up to the end of a character, which in UTF-16 may lie further on.
            sample += file.read(-len(sample) % 4) if b"\0" in sample else b""
        self._path, self._encoding = path, _decode(sample, path).encoding

    def __iter__(self) -> Iterator[str]:
        with _explained(self._path), self._path.open(encoding=self._encoding) as file:
            yield from filter(None, [file.readline().removeprefix("\ufeff")])
            yield from file


def _decode(content: bytes, path: Path) -> CharsetMatch:
    matches = from_bytes(content, cp_isolation=_ENCODINGS, threshold=1.0, preemptive_behaviour=False)
    # `best` alone takes some sound UTF-8, such as "I got a €1 extra fee in my statement", for Windows-1252.
    certain = (each for each in matches if each.bom or (each.encoding == "utf_8" and b"\0" not in content))
    match = next(certain, matches.best())
    if match is None:
        raise HaltwiseError(f"{path}: is a binary file, or text in an unknown encoding. Save it as UTF-8 text.")
    if match.encoding == "cp1252":
        notice("this is not Unicode, so it was read as Windows-1252 (cp1252). Save it as UTF-8.", where=str(path))
    return match


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError as error:
        raise HaltwiseError(f"{path}: no such file. Check the path.") from error
    except OSError as error:
        raise HaltwiseError(f"{path}: cannot be read ({error.strerror}). Give a file that you may read.") from error
    except UnicodeError as error:
        raise HaltwiseError(f"{path}: is damaged, or changes its encoding part way. Save it as UTF-8.") from error
