"""The demo's data, made up here and written as the ordinary files that a user would bring."""

import json
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
from numpy.typing import NDArray
from PIL import Image, ImageDraw
from sklearn.datasets import load_digits

JUMPS = ("one", "two", "three")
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
Scene = tuple[Image.Image, list[tuple[str, Corners]]]
Utterance = tuple[NDArray[np.float64], str]

_SQUARES, _JUMP_SHARE, _PROSE_WORDS = 16, 0.75, 32
_PROSE = "the old mill stood by a quiet river and we waited under its bridge all day".split()  # noqa: SIM905
_WIDTH, _HEIGHT = 128, 96


def write_digits(folder: Path) -> None:
    """scikit-learn's copy of the UCI handwritten digits (Alpaydin and Kaynak, CC BY 4.0), as class folders."""
    digits = load_digits()
    for index, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        (folder / str(digit)).mkdir(parents=True, exist_ok=True)
        Image.fromarray((pixels * 255 / 16).astype(np.uint8)).save(folder / str(digit) / f"{index}.png")


def write_stories(folder: Path, count: int = 5000) -> None:
    """In CoNLL's format."""
    generator = random.Random(0)
    stories = ("".join(f"{word} {tag}\n" for word, tag in make_story(generator)) for _ in range(count))
    folder.mkdir(parents=True)
    (folder / "stories.conll").write_text("\n".join(stories), encoding="utf-8")


def write_tunes(folder: Path, count: int = 900) -> None:
    """A word in each clip, as class folders."""
    generator = np.random.default_rng(1)
    for index in range(count):
        samples, word = make_utterance(generator, 1)
        (folder / word).mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / word / f"{index}.wav", samples, SAMPLE_RATE_HZ)


def write_speech(
    folder: Path, count: int = 1400, make: Callable[[np.random.Generator], Utterance] | None = None
) -> None:
    """Clips, and a manifest in NeMo's style."""
    generator, lines = np.random.default_rng(2), []
    (folder / "clips").mkdir(parents=True)
    for index in range(count):
        samples, text = make(generator) if make else make_utterance(generator, int(generator.integers(1, 6)))
        name = f"clips/{index}.wav"
        soundfile.write(folder / name, samples, SAMPLE_RATE_HZ)
        lines.append(json.dumps({"audio_filepath": name, "text": text}) + "\n")
    (folder / "manifest.jsonl").write_text("".join(lines), encoding="utf-8")


def write_scenes(folder: Path, count: int = 1000, make: Callable[[np.random.Generator], Scene] | None = None) -> None:
    """Images, and their annotations in COCO's format."""
    generator, images = np.random.default_rng(3), []
    annotations: list[dict[str, Any]] = []
    (folder / "images").mkdir(parents=True)
    for index in range(count):
        image, placed = (make or make_scene)(generator)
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


def make_story(generator: random.Random) -> list[tuple[str, str]]:
    """Words and their tags: prose, with a board game somewhere in it, whose difficulty is a number of serial steps.

    Each square holds a colour, or how far to jump. A jump's tag is the colour on which it ends: in "two red one gold"
    the first lands on "one", which jumps to "gold".
    """
    board = [(each, "O") for each in generator.choices(COLOURS, k=len(JUMPS))]
    while len(board) < _SQUARES:
        word, tag = board[(jump := generator.randrange(len(JUMPS)))]
        square = JUMPS[jump], f"B-{word}" if tag == "O" else tag
        board.insert(0, square if generator.random() < _JUMP_SHARE else (generator.choice(COLOURS), "O"))
    prose = [(each, "O") for each in generator.choices(_PROSE, k=_PROSE_WORDS)]
    place = generator.randint(0, _PROSE_WORDS)
    return [*prose[:place], *board, *prose[place:]]


def make_scene(generator: np.random.Generator, *, is_sparse: bool = False) -> Scene:
    """The picture, and each shape with its box. Shapes do not touch. A sparse one is larger, and has only outlines."""
    scale, most = (2, 2) if is_sparse else (1, 4)
    width, height = scale * _WIDTH, scale * _HEIGHT
    image = Image.fromarray(generator.integers(0, 70, (height, width, 3), dtype=np.uint8))
    pen = ImageDraw.Draw(image)
    placed: list[tuple[str, Corners]] = []
    for _ in range(generator.integers(1, most + 1)):
        side, shape = scale * int(generator.integers(10, 44)), str(generator.choice(SHAPES))
        x0, y0 = int(generator.integers(width - side)), int(generator.integers(height - side))
        x1, y1 = x0 + side, y0 + side
        if any(x0 <= box[2] and box[0] <= x1 and y0 <= box[3] and box[1] <= y1 for _, box in placed):
            continue
        ink: Any = {"outline" if is_sparse else "fill": tuple(generator.integers(110, 256, 3).tolist())}
        if shape == "triangle":
            pen.polygon([(x0, y1 - 1), (x1 - 1, y1 - 1), ((x0 + x1) // 2, y0)], **ink)
        else:
            (pen.ellipse if shape == "disc" else pen.rectangle)((x0, y0, x1 - 1, y1 - 1), **ink)
        placed.append((shape, (x0, y0, x1, y1)))
    return image, placed


def make_utterance(generator: np.random.Generator, word_count: int) -> Utterance:
    """The samples and their transcript. A word is a tune of three notes; voices, pauses and loudness vary."""
    words, voice_hz = generator.choice(list(TUNES), word_count), generator.uniform(280, 420)
    parts = [_pause(generator, 0.08, 0.5)]
    for word in words:
        parts += [_tune(generator, word, voice_hz, 1.3, generator.uniform(0.07, 0.13)), _pause(generator, 0.08, 0.5)]
    return _with_noise(generator, parts), " ".join(words)


def make_dialogue(generator: np.random.Generator) -> Utterance:
    """Slow words between long pauses. Each has a voice of its own, so no note alone says which word it is."""
    words, parts = generator.choice(list(TUNES), generator.integers(1, 4)), [_pause(generator, 0.2, 1.2)]
    for word in words:
        voice_hz, note_seconds = 220 * 2.7 ** generator.random(), generator.uniform(0.11, 0.21)
        parts += [_tune(generator, word, voice_hz, 1.25, note_seconds), _pause(generator, 0.2, 1.2)]
    return _with_noise(generator, parts), " ".join(words)


def _tune(
    generator: np.random.Generator, word: str, voice_hz: float, interval: float, note_seconds: float
) -> NDArray[np.float64]:
    pitches_hz = np.repeat(voice_hz * interval ** np.array(TUNES[word]), round(note_seconds * SAMPLE_RATE_HZ))
    phase, loudness = np.cumsum(pitches_hz) * 2 * np.pi / SAMPLE_RATE_HZ, 0.25 * 10 ** -generator.uniform(0, 1.2)
    return np.asarray(loudness * (np.sin(phase) + np.sin(2 * phase) / 2 + np.sin(3 * phase) / 3))


def _pause(generator: np.random.Generator, least_seconds: float, most_seconds: float) -> NDArray[np.float64]:
    return np.zeros(round(generator.uniform(least_seconds, most_seconds) * SAMPLE_RATE_HZ))


def _with_noise(generator: np.random.Generator, parts: list[NDArray[np.float64]]) -> NDArray[np.float64]:
    samples = np.concatenate(parts)
    return samples + generator.normal(scale=0.01, size=len(samples))
