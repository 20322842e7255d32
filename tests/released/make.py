"""Writes a tiny model of each task that has no folder here yet, with inputs and with what it predicts for them.

python tests/released/make.py FORMAT

What is here stands for what users have stored. It is never written again: every later release must open it.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
import haltwise  # noqa: E402
import originals  # noqa: E402
import toys  # noqa: E402
from clips import clip, write_video  # noqa: E402
from haltwise.demo import files  # noqa: E402
from haltwise.evaluation.search import Search  # noqa: E402
from painted import painting  # noqa: E402

TINY = {"core.dim": 16, "core.heads": 2, "core.max_steps": 3, "trainer.max_epochs": 6, "trainer.max_time": None}
TINY |= {"trace.examples": 0, "trace.curves": False, "halting.target_steps": 2, "data.batch_size": 16}
WORDS = ["the spy", "very salt", "a kitten of some"]
PHRASES = [*WORDS, "some of the кошка 07"]
PICTURES = ["0.png", "1.png", "halves.png"]
# The kind of original that a model is converted from, or starts from.
ORIGINALS = {"embedding": "minilm", "bert": "bert", "bert-words": "bert", "bert-tagger": "tagger"}
ORIGINALS |= {"vit": "vit", "wav2vec2": "wav2vec2", "whisper": "whisper"}
EXPORTED = {"export": "classification", "export-stack": "bert-tagger", "export-int8": "embedding"}
EXPORTED |= {"export-drifting": "accelerated-tagger", "export-merging": "accelerated-vit", "export-whisper": "whisper"}
RESUMED = ("classification", "bert-words")
ACCELERATED = {"accelerated-tagger": "tagger", "accelerated-vit": "vit"}
ACCELERATED |= {"accelerated-reranker": "reranker", "accelerated-questions": "questions"}
MIXED = ("bert-words", "bert-tagger", "vit", "export-stack", *ACCELERATED)


def predictions(model, inputs):
    results = [vars(each) for each in model.predict(inputs)]
    for nudge in (-2e-5, 2e-5) if model.threshold else ():  # Another machine's rounding must not change a depth.
        nudged = model.predict(inputs, threshold=model.threshold + nudge)
        assert [each.steps for each in nudged] == [each["steps"] for each in results]
    return results


def accelerate(kind, out):
    """A toy's time is all overhead. In its place, the policy by segments with the most settings to store wins."""

    def seconds(search, trials, *_):
        return {each.policy: 1 / len(each.config.as_json()) if each.kind == "segments" else 1.0 for each in trials}

    def full(search):
        return search.full

    inputs = toys.write_gradients(Path("photos"), 400) if kind == "vit" else toys.sentences(300)
    Path("lines.txt").write_text("\n".join(toys.sentences(300)))
    data, options = "photos" if kind == "vit" else "lines.txt", {"top_k": 3} if kind == "reranker" else {}
    if kind in ("reranker", "questions"):
        data = toys.write_csv(Path("pairs.csv"), [("question", "context"), *pairs(kind, 300)])
        inputs = [(a, b[0] if kind == "reranker" else b) for a, b in pairs(kind, 20)]
        options["agreement"] = 0.9 if kind == "reranker" else 0.4  # Random weights match little with the query.
    original = originals.write_decisive(kind, Path(f"decisive-{kind}"), inputs[:20])
    with mock.patch("haltwise.evaluation.fastest._seconds", seconds), mock.patch.object(Search, "_shallowest", full):
        haltwise.accelerate(original, data, out, device="cpu", **options)


def pairs(kind, count, seed=0):
    for number in range(seed, seed + count):
        question, *texts = toys.sentences(9, number)
        context = " ".join(f"{each[:9].capitalize()}." for each in texts[:5])
        yield (question, texts) if kind == "reranker" else (question[:9], context)


folder = HERE / f"format-{sys.argv[1]}"
(folder / "inputs").mkdir(parents=True, exist_ok=True)
with tempfile.TemporaryDirectory() as scratch:
    os.chdir(scratch)
    os.environ["HALTWISE_HOME"] = scratch
    files.write_speech(Path("speech"), 200)
    files.write_scenes(Path("objects"), 100)
    texts = toys.write_csv(Path("texts.csv"), [("text", "label"), *toys.texts(15)])
    Path("poem.txt").write_text("".join(f"{text}.\n" for text, _ in toys.texts(200)))
    Path("joint.yaml").write_text("streams: {words: classify, pictures: classify}")
    questions, pictures = toys.write_questions(Path("questions"), 60), toys.write_pictures(Path("pictures"))
    for file in ("texts.csv", "speech/clips/0.wav", "objects/images/0.png", "pictures/red/1.png"):
        if not (folder / "inputs" / Path(file).name).exists():
            shutil.copy(file, folder / "inputs")
    if not (folder / "inputs/halves.png").exists():
        shutil.copy("questions/0.png", folder / "inputs/halves.png")
    if not (folder / "inputs/0.mp4").exists():
        write_video(folder / "inputs/0.mp4", clip(0)[0])
    several = [(text, f"{label};any") for text, label in toys.texts(15)]
    tagged = [(text, " ".join("B-X" if word.isascii() else "O" for word in text.split())) for text, _ in toys.texts(15)]
    cases = {
        "classification": ("classify", texts, {}, WORDS),
        "multilabel": ("multilabel", several, {"halting.objective": "act"}, WORDS),
        "tagging": ("tag", tagged, {"halting.objective": "ponder"}, WORDS),
        "transcription": (
            "demo-speech",
            "speech",
            {"core.dim": 32, "encoder.width": 32, "trainer.max_epochs": 30},
            ["0.wav"],
        ),
        "detection": (
            "demo-objects",
            "objects",
            {"encoder.width": 16, "trainer.max_epochs": 20, "task.max_boxes": 2},
            ["0.png"],
        ),
        "segmentation": ("segment", [painting(each) for each in range(60)], {"encoder.strides": [2, 2]}, ["1.png"]),
        "regression": ("regress", [(text, [len(text), text.count("e")]) for text, _ in toys.texts(15)], {}, WORDS),
        "video": ("classify", [clip(each)[:2] for each in range(60)], {"modality.size": 32}, ["0.mp4"]),
        "generation": ("generate", toys.texts(30), {"trainer.max_epochs": 20}, WORDS),
        "language_model": ("generate", "poem.txt", {"task.temperature": 0, "task.max_tokens": 12}, ["the s"]),
        "fused": ("classify", questions, {"parts": "picture,question"}, [{"picture": "1.png", "question": "the left"}]),
        "joint": ("joint.yaml", {"words": texts, "pictures": pictures}, {}, WORDS),
        "embedding": (None, None, {}, WORDS),
        "export": (None, None, {}, WORDS),
        "bert": (None, None, {}, WORDS),
        "bert-words": ("classify", texts, {"modality.segment": "word", "halting.gates": "segment"}, WORDS),
        "bert-tagger": ("tag", tagged, {}, PHRASES),
        "vit": (
            "classify",
            questions,
            {"data.input_column": "picture", "modality.segment_px": 8, "halting.gates": "segment"},
            PICTURES,
        ),
        "wav2vec2": (None, None, {}, ["0.wav"]),
        "export-stack": (None, None, {}, PHRASES),
        "accelerated-tagger": (None, None, {}, toys.sentences(16, seed=1)),
        "accelerated-vit": (None, None, {}, PICTURES),
        "accelerated-reranker": (None, None, {}, [*pairs("reranker", 4, seed=500)]),
        "accelerated-questions": (None, None, {}, [*pairs("questions", 8, seed=500)]),
        "pairs": ("classify", [((text, text[::-1]), label) for text, label in toys.texts(15)], {}, [(*WORDS[:2],)]),
        "export-int8": (None, None, {}, WORDS),
        "export-drifting": (None, None, {}, toys.sentences(16, seed=1)),
        "whisper": (None, None, {}, ["0.wav"]),
        "export-whisper": (None, None, {}, ["0.wav"]),
        "export-merging": (None, None, {}, PICTURES),
    }
    for name, (config, data, overrides, inputs) in cases.items():
        if (out := folder / name).exists():
            continue
        original, settings = None, TINY | overrides
        if name in ORIGINALS:
            shutil.rmtree("original", ignore_errors=True)
            shape = originals.NARROW if name in RESUMED else originals.SHAPE  # A checkpoint holds each weight thrice.
            original = originals.write(ORIGINALS[name], Path("original"), shape=shape)
            del settings["core.dim"], settings["core.heads"]
            settings["optimizer.pretrained_lr"] = 0.005  # Random weights answer every input almost alike.
        if name in EXPORTED:
            haltwise.export(folder / EXPORTED[name], out, int8=name.endswith("int8"))
        elif name in ACCELERATED:
            accelerate(ACCELERATED[name], out)
        elif config is None:
            haltwise.convert(original, out)
        else:
            haltwise.train(config, data, out, overrides=settings, init=original, device="cpu")
        (out / "model.json").write_text((out / "model.json").read_text().replace(f"{scratch}/", ""))
        for file in out.iterdir():
            if name not in RESUMED and file.name.startswith(("checkpoint", "validation-trace")):
                file.unlink()
        expected = {"stream": "words" if name == "joint" else None, "overrides": settings}
        if name in RESUMED and original:
            longer, copy = settings | {"trainer.max_epochs": 8}, shutil.copytree(out, "resumed")
            model = haltwise.train(config, data, copy, overrides=longer, init=original, resume=True, device="cpu")
            expected["resumed"] = {"overrides": longer, "predictions": predictions(model, inputs)}
        os.chdir(folder / "inputs")
        expected["predictions"] = predictions(haltwise.load(out, stream=expected["stream"], device="cpu"), inputs)
        assert name not in MIXED or any(len(set(each["steps"])) > 1 for each in expected["predictions"])
        (out / "expected.json").write_text(json.dumps(expected))
        for file in out.iterdir():
            assert not any(os.fsencode(each) in file.read_bytes() for each in (scratch, sys.prefix, HERE.parents[1]))
        os.chdir(scratch)
