"""whisper-base beside transformers, and in int8 beside faster-whisper.

All run greedily from decoded samples to text, with equal threads, the language given and no word times. Each rival
first tries its settings on validation clips, and keeps the fastest; for faster-whisper, of those whose WER is within
a point of its best. Then the sides take turns on stretches of the test set, with pauses for spinning threads.
"""

import json
import random
import time
from functools import cached_property, partial

import jiwer
import numpy as np
import torch
import transformers
from harness import ratio

import haltwise
import haltwise_runtime
from haltwise.evaluation.flops import Flops
from haltwise.evaluation.scoring import run_depth
from haltwise.inference.datasets import split_store
from haltwise_runtime.decoding.speech.spoken import as_scored
from haltwise_runtime.preprocessing.sound.decoding import open_audio
from haltwise_runtime.preprocessing.sound.resampling import resampled
from speechless import RATE_HZ, speechless

SOURCE, POINT, WINDOW = "openai/whisper-base", 0.01, 30 * RATE_HZ


def wave(path):
    return resampled(*open_audio(path), RATE_HZ)


def librispeech(folder):
    lines = [
        (each, *line.split(" ", 1))
        for each in sorted(folder.rglob("*.trans.txt"))
        for line in each.read_text().splitlines()
    ]
    return [(path, text) for each, name, text in lines for path in each.parent.glob(f"{name}.*")]


def manifest(path):
    rows = map(json.loads, path.read_text().splitlines())
    return [(path.parent / each["audio_filepath"], each["text"]) for each in rows]


def decoded(rows, most=None):
    return [(wave(path), text) for path, text in (random.Random(0).sample(rows, most) if most else rows)]


def wer(clips, texts):
    return jiwer.wer(*([as_scored(each, is_english=True) for each in side] for side in ([t for _, t in clips], texts)))


class Sides:
    """Each method takes waves to texts."""

    def __init__(self, harness):
        self.harness, self.threads = harness, torch.get_num_threads()
        transformers.logging.set_verbosity_error()

    @cached_property
    def in_torch(self):
        return self.harness.load(self.harness.made("whisper", haltwise.convert, SOURCE))

    @cached_property
    def in_int8(self):
        export = self.harness.made("whisper-int8", haltwise.export, self.in_torch, int8=True)
        return haltwise_runtime.load(export, threads=self.threads)

    @cached_property
    def source(self):
        dtype = self.in_torch._loaded.autocast or torch.float32
        model = transformers.WhisperForConditionalGeneration.from_pretrained(SOURCE, dtype=dtype)
        return model.to(self.harness.device), transformers.AutoProcessor.from_pretrained(SOURCE)

    @cached_property
    def peer(self):
        import ctranslate2
        import faster_whisper

        if not (path := self.harness.folder / "faster-whisper").exists():
            converter = ctranslate2.converters.TransformersConverter(SOURCE, copy_files=["tokenizer.json"])
            converter.convert(str(path), quantization="int8")
        plain = faster_whisper.WhisperModel(str(path), "cpu", compute_type="int8", cpu_threads=self.threads)
        return plain, faster_whisper.BatchedInferencePipeline(plain)

    def ours(self, model, waves, **options):
        found = model.predict([(each, RATE_HZ) for each in waves], language="en", word_times=False, **options)
        return [each.text for each in found]

    def transformers(self, waves, batch_size):
        (model, processor), texts = self.source, {}
        order = sorted(range(len(waves)), key=lambda index: len(waves[index]))
        for batch in (order[start : start + batch_size] for start in range(0, len(order), batch_size)):
            frames = processor([waves[index] for index in batch], sampling_rate=RATE_HZ, return_tensors="pt")
            written = model.generate(
                frames.input_features.to(model.device, model.dtype), language="en", task="transcribe"
            )
            texts |= zip(batch, processor.batch_decode(written, skip_special_tokens=True), strict=True)
        return [texts[index].strip() for index in range(len(waves))]

    def faster_whisper(self, waves, batch_size=0, **options):
        options |= {"language": "en", "beam_size": 1, "temperature": 0}
        run = partial(self.peer[1].transcribe, batch_size=batch_size) if batch_size else self.peer[0].transcribe
        if batch_size and not options["vad_filter"]:  # It batches stretches of one recording, so all become one.
            windows = [
                (n, each[at : at + WINDOW]) for n, each in enumerate(waves) for at in range(0, len(each), WINDOW)
            ]
            whole = np.concatenate([np.pad(each, (0, WINDOW - len(each))) for _, each in windows])
            spans = [{"start": 30 * n, "end": 30 * n + len(each) / RATE_HZ} for n, (_, each) in enumerate(windows)]
            found = list(run(whole, clip_timestamps=spans, **options)[0])
            return ["".join(e.text for e in found if windows[int(e.start // 30)][0] == n) for n in range(len(waves))]
        return ["".join(segment.text for segment in run(each, **options)[0]) for each in waves]


def timed(run, clips):
    time.sleep(0.2)
    started = time.perf_counter()
    texts = run([each for each, _ in clips])
    return time.perf_counter() - started, texts


def best(run, settings, clips, *, weighs_wer=False):
    run([clips[0][0][: 3 * RATE_HZ]], **settings[0])
    tries = [(*timed(partial(run, **each), clips), each) for each in settings]
    tries = [(seconds, wer(clips, texts), each) for seconds, texts, each in tries]
    bar = min(rate for _, rate, _ in tries) + POINT if weighs_wer else np.inf
    return partial(run, **min((each for each in tries if each[1] <= bar), key=lambda each: each[0])[2])


def race(runs, clips, stretch):
    seconds, texts = {name: [] for name in runs}, {name: [] for name in runs}
    for start in range(0, len(clips), stretch):
        for name, run in runs.items():
            took, found = timed(run, clips[start : start + stretch])
            seconds[name].append(took)
            texts[name] += found
    ms = {name: 1000 * sum(each) / len(clips) for name, each in seconds.items()}
    against = {name: ratio(each, seconds["halting"]) for name, each in seconds.items() if name != "halting"}
    return {
        "metric": "wer",
        "examples": len(clips),
        "rows": {name: {"quality": wer_interval(clips, texts[name]), "settings": runs[name].keywords} for name in runs},
        "speeds": {"best": {"ms": ms, "against": against}},
    }


def wer_interval(clips, texts):
    """With a 95% bootstrap interval over the clips."""
    words = np.array([len(as_scored(text, is_english=True).split()) for _, text in clips])
    errors = words * [wer([clip], [text]) for clip, text in zip(clips, texts, strict=True)]
    return ratio(errors, words)


def peer_settings(*batch_sizes):
    plain = [{"vad_filter": False, "without_timestamps": True}, {"vad_filter": True, "without_timestamps": True}]
    return plain + [{"vad_filter": vad, "batch_size": size} for size in batch_sizes for vad in (False, True)]


def our_rows(sides, model, **options):
    (ours := partial(sides.ours, model, **options))([np.zeros(RATE_HZ, np.float32)])
    return {"halting": ours, "full": partial(ours, threshold=1.0)}


def whisper(harness):
    sides, data = Sides(harness), harness.data / "librispeech"
    tried, clips = decoded(librispeech(data / "train-clean-5"), 32), decoded(librispeech(data / "test-other"))
    source = best(sides.transformers, [{"batch_size": each} for each in (1, 8, 32)], tried)
    found = race({"source": source} | our_rows(sides, sides.in_torch, batch_size=32), clips, 34)
    share, speeds = flops_share(sides.in_torch, data / "test-other"), found["speeds"]["best"]
    speeds |= {"flops_share": share, "efficiency": speeds["against"]["full"]["value"] * share}
    noises = [each for each, _ in speechless(50, seed=0)]  # The guards were set on the clips of other seeds.
    invented = {"source": source(noises), "halting": sides.ours(sides.in_torch, noises)}
    return found | {"words_from_50_noises": {name: len(" ".join(each).split()) for name, each in invented.items()}}


def flops_share(model, data):
    loaded, store = model._loaded.asking(language="en"), split_store(model, data, None)
    flops, policies = Flops(loaded, store), (loaded.policy, loaded.policy_for(1.0, None))
    ours, full = (flops.under(each, run_depth(loaded, store, each, 32, "Counting")) for each in policies)
    return ours / full


def whisper_int8(harness):
    sides, data = Sides(harness), harness.data
    read, peer = librispeech(data / "librispeech/train-clean-5"), partial(best, sides.faster_whisper, weighs_wer=True)
    some = decoded(read[:12])
    joined = [(np.concatenate([each for each, _ in some]), " ".join(text for _, text in some))]
    peers = {
        "librispeech": peer([each for each in peer_settings(8, 32) if not each["vad_filter"]], decoded(read, 32)),
        "an4": best(sides.faster_whisper, peer_settings(), decoded(manifest(data / "an4/train.jsonl"), 8)),
        "longform": peer([{"vad_filter": False}, {"vad_filter": True}, *peer_settings(8)[2:]], joined),
    }
    works = {
        "librispeech": (librispeech(data / "librispeech/test-other"), 34, {}),
        "an4": (manifest(data / "an4/test.jsonl"), 26, {"batch_size": 1}),
        "longform": (manifest(data / "longform/test.jsonl"), 1, {}),
    }
    return {
        name: race({"peer": peers[name]} | our_rows(sides, sides.in_int8, **options), decoded(rows), stretch)
        for name, (rows, stretch, options) in works.items()
    }
