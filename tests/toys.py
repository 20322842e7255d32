"""Small data sets with planted answers, and a quick way to train on them."""

import csv
import json
import random
import re
from pathlib import Path

import numpy as np
import soundfile
from PIL import Image

import haltwise

ROOT = Path(__file__).parents[1]
QUICK = {"core.dim": 32, "core.max_steps": 3, "trainer.max_epochs": 8, "data.batch_size": 16}
QUICK |= {"trace.examples": 0, "trace.curves": False}
WORDS = {"007": ["agent", "spy", "martini"], "NA": ["sodium", "salt", "metal"], "猫": ["ねこ", "кошка", "kitten"]}


def blocks(page, language):
    """The code blocks of a page of the manual."""
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.S)


def write_csv(path, rows, **dialect):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file, **dialect).writerows(rows)
    return path


def sentences(count, seed=0):
    generator, words = random.Random(seed), [word for each in WORDS.values() for word in each]
    return [" ".join(generator.choices(words, k=generator.randint(4, 12))) for _ in range(count)]


def write_gradients(folder, count):
    """Unlabelled pictures that fade from one colour to another."""
    folder.mkdir()
    colours = np.random.default_rng(0)
    pictures = [Image.fromarray(colours.integers(0, 256, (1, 2, 3), np.uint8)).resize((16, 16)) for _ in range(count)]
    for number, picture in enumerate(pictures):
        picture.save(folder / f"{number}.png")
    return pictures


def texts(count=50, seed=0):
    """(text, label) pairs sorted by label. One word gives the label away, and a number makes each text unique."""
    generator, filler = random.Random(seed), ["the", "a", "of", "very", "some"]
    return [
        (
            " ".join([*generator.choices(filler, k=generator.randint(0, 6)), generator.choice(words), f"{seed}{n}"]),
            label,
        )
        for label, words in WORDS.items()
        for n in range(count)
    ]


def picture(label, generator, size=12):
    pixels = generator.integers(0, 80, (size, size, 3), dtype=np.uint8)
    pixels[..., ["red", "green"].index(label)] += 150
    return Image.fromarray(pixels)


def write_pictures(folder, count=30):
    generator = np.random.default_rng(0)
    for label in ("red", "green"):
        (folder / label).mkdir(parents=True)
        for index in range(count):
            picture(label, generator).save(folder / label / f"{index}.png")
    return folder


def write_questions(folder, count, seed=0):
    """A picture of two colours, and a question about one half. Either alone leaves the answer at even odds."""
    generator, rows = np.random.default_rng(seed), []
    folder.mkdir(parents=True, exist_ok=True)
    for index in range(count):
        order, asked = generator.permutation(["red", "green"]), generator.integers(2)
        Image.fromarray(np.hstack([picture(each, generator, 8) for each in order])).save(folder / f"{index}.png")
        question = f"{generator.choice(['what colour is', 'name', 'describe'])} the {['left', 'right'][asked]} half"
        rows.append(json.dumps({"picture": f"{index}.png", "question": question, "label": order[asked]}))
    (folder / "questions.jsonl").write_text("\n".join(rows))
    return folder / "questions.jsonl"


def tone(pitch_hz, seconds=0.4, rate_hz=8000):
    time = np.arange(round(seconds * rate_hz)) / rate_hz
    return 0.5 * np.sin(2 * np.pi * pitch_hz * time) * np.sin(np.pi * time / seconds) ** 2


def write_tones(folder, count=30):
    generator, rows = random.Random(0), [("path", "label")]
    folder.mkdir(parents=True, exist_ok=True)
    for label, pitch_hz in (("low", 300), ("high", 1500)):
        for index in range(count):
            samples = tone(pitch_hz * generator.uniform(0.9, 1.1), generator.uniform(0.15, 0.6))
            soundfile.write(folder / f"{label}{index}.wav", samples, 8000)
            rows.append((f"{label}{index}.wav", label))
    return write_csv(folder / "clips.csv", rows)


def train(data, out, overrides=None, **options):
    return haltwise.train("classify", data, out, overrides={**QUICK, **(overrides or {})}, device="cpu", **options)


def prepare(data, overrides=None, preset="classify", plugins=()):
    """All of training's checks and set-up, without the updates."""
    from haltwise.config.layers import read_layers
    from haltwise.registry.registry import Registry
    from haltwise.training import preparation

    return preparation.prepare(read_layers(preset, {**QUICK, **(overrides or {})}), data, Registry(plugins))
