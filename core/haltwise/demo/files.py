"""The demo's data, made up here and written as the ordinary files that a user would bring."""

import csv
import json
import random
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

JUMPS = ("one", "two", "three")
THROWS = ("ONE", "TWO", "THREE")
COLOURS = ("red", "green", "blue", "gold")
SHAPES = ("disc", "square", "triangle")
TUNES = {
    "up": (0, 1, 2),
    "down": (2, 1, 0),
    "hill": (0, 2, 0),
    "dip": (2, 0, 2),
    "jump": (0, 0, 2),
    "drop": (2, 2, 0),
}
SAMPLE_RATE_HZ = 8000
Corners = tuple[int, int, int, int]

_SQUARES = 16
_SHARE_BY_JUMPS = (0.55, 0.1, 0.07, 0.07, 0.07, 0.07, 0.07)
_BEEP_SAMPLES = 320  # 40 ms, which is one token.
_PITCH_HZ = {word: 300 * 2 ** (rank / 3) for rank, word in enumerate((*JUMPS, *THROWS, *COLOURS))}
_WIDTH, _HEIGHT = 128, 96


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


def make_board(generator: random.Random) -> tuple[list[str], str]:
    """The squares of a game whose difficulty is a number of serial steps, and its answer.

    Each square holds a colour, or how far to jump; the first holds the opening throw. The answer is the colour on which
    the jumps end: in "TWO red one gold blue" the throw lands on "one", which jumps to "gold".
    """
    squares = [generator.choice(generator.choice((JUMPS, COLOURS))) for _ in range(_SQUARES)]
    (count,) = generator.choices(range(len(_SHARE_BY_JUMPS)), _SHARE_BY_JUMPS)
    while sum(moves := [generator.randint(1, len(JUMPS)) for _ in range(1 + count)]) >= _SQUARES:
        pass  # Draw again until the game stays on the board.
    place = 0
    for move in moves:
        squares[place] = (JUMPS if place else THROWS)[move - 1]
        place += move
    squares[place] = generator.choice(COLOURS)
    return squares, squares[place]


def as_beeps(squares: list[str], generator: np.random.Generator) -> NDArray[np.float64]:
    """A beep for each square, at a pitch for each word, over a little noise."""
    pitches_hz = np.array([_PITCH_HZ[word] for word in squares])[:, None]
    beeps = 0.5 * np.hanning(_BEEP_SAMPLES) * np.sin(2 * np.pi * pitches_hz * np.arange(_BEEP_SAMPLES) / SAMPLE_RATE_HZ)
    samples: NDArray[np.float64] = beeps.ravel()[:-1]  # The last sample would open a frame of its own.
    return samples + generator.normal(scale=0.01, size=len(samples))


def make_scene(generator: np.random.Generator) -> tuple[Image.Image, list[tuple[str, Corners]]]:
    """The picture, and each shape with its box. Shapes do not touch."""
    image = Image.fromarray(generator.integers(0, 70, (_HEIGHT, _WIDTH, 3), dtype=np.uint8))
    pen = ImageDraw.Draw(image)
    placed: list[tuple[str, Corners]] = []
    for _ in range(generator.integers(1, 5)):
        side, shape = int(generator.integers(10, 44)), str(generator.choice(SHAPES))
        x0, y0 = int(generator.integers(_WIDTH - side)), int(generator.integers(_HEIGHT - side))
        x1, y1 = x0 + side, y0 + side
        if any(x0 <= box[2] and box[0] <= x1 and y0 <= box[3] and box[1] <= y1 for _, box in placed):
            continue
        colour = tuple(generator.integers(110, 256, 3).tolist())
        if shape == "triangle":
            pen.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1) // 2, y0)], fill=colour)
        else:
            (pen.ellipse if shape == "disc" else pen.rectangle)((x0, y0, x1 - 1, y1 - 1), fill=colour)
        placed.append((shape, (x0, y0, x1, y1)))
    return image, placed


def make_utterance(generator: np.random.Generator, word_count: int) -> tuple[NDArray[np.float64], str]:
    """The samples and their transcript. A word is a tune of three notes; voices, pauses and loudness vary."""
    words, voice_hz = generator.choice(list(TUNES), word_count), generator.uniform(280, 420)

    def pause() -> NDArray[np.float64]:
        return np.zeros(round(generator.uniform(0.08, 0.5) * SAMPLE_RATE_HZ))

    parts = [pause()]
    for word in words:
        note = round(generator.uniform(0.07, 0.13) * SAMPLE_RATE_HZ)
        phase = np.cumsum(np.repeat(voice_hz * 1.3 ** np.array(TUNES[word]), note)) * 2 * np.pi / SAMPLE_RATE_HZ
        loudness = 0.25 * 10 ** -generator.uniform(0, 1.2)
        parts += [loudness * (np.sin(phase) + np.sin(2 * phase) / 2 + np.sin(3 * phase) / 3), pause()]
    samples = np.concatenate(parts)
    return samples + generator.normal(scale=0.01, size=len(samples)), " ".join(words)
