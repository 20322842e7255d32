"""Whisper beside transformers and faster-whisper, all in one run.

Run on an idle machine, with the `benchmark` extra:

    python tests/benchmarks/whisper.py DATA FOLDER [--size base tiny small] [--only librispeech an4 ...]

DATA holds `librispeech`, `an4` and `longform`. Models are made in FOLDER, or found there.

All run greedily from decoded samples to text, with equal threads, the language given and no word times. Each side
first tries its settings on validation clips, and keeps the fastest; for faster-whisper, of those whose WER is within
a point of its best. Then the sides take turns on stretches of the test set, with pauses for spinning threads.
"""

import argparse
import json
import os
import random
import sys
import time
from functools import cached_property, partial
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import ctranslate2
import faster_whisper
import jiwer
import numpy as np
import torch
import transformers

import haltwise
import haltwise_runtime
from haltwise_runtime.decoding.speech.spoken import as_scored
from haltwise_runtime.preprocessing.sound.decoding import open_audio
from haltwise_runtime.preprocessing.sound.resampling import resampled

sys.path.insert(0, str(Path(__file__).parents[1]))
from speechless import RATE_HZ, speechless

POINT, WINDOW = 0.01, 30 * RATE_HZ
ROWS = ("librispeech", "an4", "longform", "speechless", "updates")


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

    def __init__(self, size, folder):
        self.name, self.folder, self.threads = f"openai/whisper-{size}", folder / size, torch.get_num_threads()

    @cached_property
    def in_torch(self):
        if not (path := self.folder / "torch").exists():
            haltwise.convert(self.name, path)
        return haltwise.load(path, device="cpu")

    @cached_property
    def in_int8(self):
        if not (path := self.folder / "int8").exists():
            haltwise.export(self.in_torch, path, int8=True)
        return haltwise_runtime.load(path, threads=self.threads)

    @cached_property
    def source(self):
        model = transformers.WhisperForConditionalGeneration.from_pretrained(self.name, dtype=torch.float32)
        return model, transformers.AutoProcessor.from_pretrained(self.name)

    @cached_property
    def peer(self):
        if not (path := self.folder / "peer").exists():
            converter = ctranslate2.converters.TransformersConverter(self.name, copy_files=["tokenizer.json"])
            converter.convert(str(path), quantization="int8")
        return faster_whisper.WhisperModel(str(path), "cpu", compute_type="int8", cpu_threads=self.threads)

    def ours(self, model, waves, **options):
        found = model.predict([(each, RATE_HZ) for each in waves], language="en", word_times=False, **options)
        return [each.text for each in found]

    def transformers(self, waves, batch_size):
        (model, processor), texts = self.source, {}
        order = sorted(range(len(waves)), key=lambda index: len(waves[index]))
        for batch in (order[start : start + batch_size] for start in range(0, len(order), batch_size)):
            frames = processor([waves[index] for index in batch], sampling_rate=RATE_HZ, return_tensors="pt")
            written = model.generate(frames.input_features, language="en", task="transcribe")
            texts |= zip(batch, processor.batch_decode(written, skip_special_tokens=True), strict=True)
        return [texts[index].strip() for index in range(len(waves))]

    def faster_whisper(self, waves, batch_size=0, **options):
        options |= {"language": "en", "beam_size": 1, "temperature": 0}
        run = self.peer.transcribe
        if batch_size:
            run = partial(faster_whisper.BatchedInferencePipeline(self.peer).transcribe, batch_size=batch_size)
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
    for seconds, rate, each in tries:
        print(f"    tried {each}: {seconds:.1f} s, WER {rate:.3f}", file=sys.stderr)
    bar = min(rate for _, rate, _ in tries) + POINT if weighs_wer else np.inf
    return partial(run, **min((each for each in tries if each[1] <= bar), key=lambda each: each[0])[2])


def race(title, runs, rivals, clips, stretch):
    """`rivals` names the row against which each of ours is set."""
    seconds, texts = dict.fromkeys(runs, 0.0), {name: [] for name in runs}
    for start in range(0, len(clips), stretch):
        for name, run in runs.items():
            took, found = timed(run, clips[start : start + stretch])
            seconds[name], texts[name] = seconds[name] + took, texts[name] + found
    print(f"{title}: {len(clips)} inputs, {sum(len(each) for each, _ in clips) / RATE_HZ:.0f} s")
    for name, run in runs.items():
        gain = f"{seconds[rivals[name]] / seconds[name]:.2f}x {rivals[name]}" if name in rivals else ""
        print(
            f"  {name:18} WER {wer(clips, texts[name]):.3f} {seconds[name]:7.1f} s  {gain:22} {run.keywords}",
            flush=True,
        )
    return texts


def peer_settings(*batch_sizes):
    plain = [{"vad_filter": False, "without_timestamps": True}, {"vad_filter": True, "without_timestamps": True}]
    return plain + [{"vad_filter": vad, "batch_size": size} for size in batch_sizes for vad in (False, True)]


def int8_rows(sides, peer, **options):
    ours = partial(sides.ours, sides.in_int8, **options)
    ours([np.zeros(RATE_HZ, np.float32)])
    runs = {"faster-whisper": peer, "int8": ours, "int8, unhalted": partial(ours, threshold=1.0)}
    return runs, dict.fromkeys(("int8", "int8, unhalted"), "faster-whisper")


def on_librispeech(sides, data, every):
    tried = decoded(librispeech(data / "librispeech/train-clean-5"), max(32 // every, 2))
    runs, rivals = int8_rows(
        sides,
        best(sides.faster_whisper, [e for e in peer_settings(8, 32) if not e["vad_filter"]], tried, weighs_wer=True),
    )
    runs["transformers"] = best(sides.transformers, [{"batch_size": each} for each in (1, 8, 32)], tried)
    runs["torch"] = partial(sides.ours, sides.in_torch, batch_size=32)
    timed(runs["torch"], tried[:2])
    clips = decoded(librispeech(data / "librispeech/test-other")[::every])
    texts = race("librispeech", runs, rivals | {"torch": "transformers"}, clips, 34)
    some = [each for each, _ in clips[::5]]
    same = sum(map(str.__eq__, sides.ours(sides.in_torch, some, threshold=1.0), texts["transformers"][::5]))
    print(f"  At threshold 1, torch gives the transcript of transformers for {same} of {len(some)} clips.")


def on_an4(sides, data, every):
    peer = best(sides.faster_whisper, peer_settings(), decoded(manifest(data / "an4/train.jsonl"), 8))
    runs, rivals = int8_rows(sides, peer, batch_size=1)
    race("an4, one at a time", runs, rivals, decoded(manifest(data / "an4/test.jsonl")[::every]), 26)


def on_longform(sides, data, _):
    read = decoded(librispeech(data / "librispeech/train-clean-5")[:12])
    tried = [(np.concatenate([each for each, _ in read]), " ".join(text for _, text in read))]
    settings = [{"vad_filter": False}, {"vad_filter": True}, *peer_settings(8)[2:]]
    runs, rivals = int8_rows(sides, best(sides.faster_whisper, settings, tried, weighs_wer=True))
    race("longform", runs, rivals, decoded(manifest(data / "longform/test.jsonl")), 1)


def on_speechless(sides, *_):
    """The guards were set on the clips of other seeds."""
    waves = [each for each, _ in speechless(50, seed=0)]
    runs = {"transformers": partial(sides.transformers, batch_size=8)}
    runs |= {"torch": partial(sides.ours, sides.in_torch), "int8": partial(sides.ours, sides.in_int8)}
    print("50 clips without speech")
    for name, run in runs.items():
        texts = run(waves)
        print(
            f"  {name:18} text for {sum(map(bool, texts))} clips, {sum(len(e.split()) for e in texts)} words",
            flush=True,
        )


def on_updates(sides, data, _):
    """With AdamW, on the same batches of eight training clips."""
    loaded = haltwise.load(sides.in_torch._folder, device="cpu", overrides={"task.language": "en"})._loaded
    network, seconds = loaded.network.train(), {"halted": 0.0, "padded": 0.0}
    optimizer = torch.optim.AdamW(network.parameters(), 1e-6, fused=True)
    clips = decoded(manifest(data / "an4/train.jsonl"), 32)
    for start in range(0, len(clips), 8):
        batch = haltwise.Batch.of([loaded.read((each, RATE_HZ)) for each, _ in clips[start : start + 8]])
        targets = [loaded.task.encode(text, None) for _, text in clips[start : start + 8]]
        for name in seconds:
            started = time.perf_counter()
            tokens = network.tokens(batch, targets) if name == "halted" else network.encoder(batch)
            network.head.loss(network.head(network.core(tokens)), targets).mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seconds[name] += (time.perf_counter() - started) / 3 * bool(start)  # The first warms up.
    halted, padded = seconds.values()
    print(f"An update on an4: {halted:.2f} s, and padded {padded:.2f} s, {padded / halted:.1f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", nargs="+", default=["base"])
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--every", type=int, default=1, metavar="N", help="take every Nth clip")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    for size in arguments.size:
        print(f"== whisper-{size}, {torch.get_num_threads()} threads", flush=True)
        sides = Sides(size, arguments.folder)
        for row in arguments.only:
            globals()[f"on_{row}"](sides, arguments.data, arguments.every)


if __name__ == "__main__":
    main()
