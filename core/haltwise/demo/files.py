"""Writes the demo's data as the ordinary files that a user would bring."""

import csv
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from PIL import Image
from sklearn.datasets import load_digits

from haltwise.demo.synthetic import SAMPLE_RATE_HZ, SHAPES, as_beeps, make_board, make_scene, make_utterance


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


def write_speech(folder: Path, count: int = 1000) -> None:
    """Clips, and a manifest in NeMo's style."""
    generator, lines = np.random.default_rng(2), []
    (folder / "clips").mkdir(parents=True)
    for index in range(count):
        (samples, text), name = make_utterance(generator, int(generator.integers(1, 6))), f"clips/{index}.wav"
        soundfile.write(folder / name, samples, SAMPLE_RATE_HZ)
        lines.append(json.dumps({"audio_filepath": name, "text": text}) + "\n")
    (folder / "manifest.jsonl").write_text("".join(lines), encoding="utf-8")


def write_scenes(folder: Path, count: int = 800) -> None:
    """Images, and their annotations in COCO's format."""
    generator, images = np.random.default_rng(3), []
    annotations: list[dict[str, Any]] = []
    (folder / "images").mkdir(parents=True)
    for index in range(count):
        image, placed = make_scene(generator)
        image.save(folder / "images" / f"{index}.png", compress_level=1)
        images.append({"id": index, "file_name": f"{index}.png", "width": image.width, "height": image.height})
        for shape, (x0, y0, x1, y1) in placed:
            about = {"id": len(annotations) + 1, "image_id": index, "category_id": SHAPES.index(shape) + 1}
            annotations.append(
                {**about, "bbox": [x0, y0, x1 - x0, y1 - y0], "area": (x1 - x0) * (y1 - y0), "iscrowd": 0}
            )
    categories = [{"id": number, "name": name} for number, name in enumerate(SHAPES, start=1)]
    content = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations.json").write_text(json.dumps(content), encoding="utf-8")


def _write_table(folder: Path, column: str, rows: Iterable[tuple[str, str]]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / "data.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([(column, "label"), *rows])
