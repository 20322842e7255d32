"""Writes the demo's data as the ordinary files that a user would bring."""

import csv
import random
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image
from sklearn.datasets import load_digits

from haltwise.demo.boards import SAMPLE_RATE_HZ, as_beeps, make_board


def write_digits(folder: Path) -> None:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), as class folders."""
    digits = load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / str(digit) / f"{index}.png")


def write_text_boards(folder: Path, count: int = 20_000) -> None:
    generator = random.Random(0)
    boards = (make_board(generator) for _ in range(count))
    _write_table(folder, "text", ((" ".join(squares), answer) for squares, answer in boards))


def write_audio_boards(folder: Path, count: int = 12_000) -> None:
    generator, noise = random.Random(1), np.random.default_rng(1)
    (folder / "clips").mkdir(parents=True)
    rows = []
    for index in range(count):
        (squares, answer), name = make_board(generator), f"clips/{index}.wav"
        soundfile.write(folder / name, as_beeps(squares, noise), SAMPLE_RATE_HZ)
        rows.append((name, answer))
    _write_table(folder, "path", rows)


def _write_table(folder: Path, column: str, rows: Iterable[tuple[str, str]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([(column, "label"), *rows])
