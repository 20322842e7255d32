"""Is a long recording transcribed as well as its parts, in linear time and bounded memory?

Run on an idle machine: python tests/benchmarks/long_recording.py MODEL_FOLDER MANIFEST.jsonl

The manifest's clips are laid end to end, again and again, in one FLAC file. Each length runs in a process of its own.
"""

import argparse
import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import jiwer
import soundfile


def transcribe(folder, paths):
    import haltwise

    model = haltwise.load(folder)
    started = time.perf_counter()
    texts = [each.text for each in model.predict(paths)]
    return texts, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(transcribe, arguments)


def write_recording(path, clips, rate_hz, minutes):
    """Returns how many clips it took."""
    with soundfile.SoundFile(path, "w", rate_hz, channels=1) as file:
        for count, samples in enumerate(itertools.cycle(clips), start=1):
            file.write(samples)
            if file.frames >= minutes * 60 * rate_hz:
                return count


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.manifest.read_text().splitlines()]
    paths = [arguments.manifest.parent / row["audio_filepath"] for row in rows]
    clips, (rate_hz, *_) = zip(*map(soundfile.read, paths), strict=True)
    apart = in_new_process(arguments.model, paths)[0]
    print("| Minutes | Seconds | Peak MB | WER | Deleted, inserted | WER clip by clip | Deleted, inserted |")
    print("|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for minutes in (15, 60, 120):
            count = write_recording(path := Path(folder, "long.flac"), clips, rate_hz, minutes)
            said, parts = (
                " ".join(itertools.islice(itertools.cycle(texts), count))
                for texts in ([row["text"] for row in rows], apart)
            )
            (whole,), seconds, megabytes = in_new_process(arguments.model, [path])
            scores = (jiwer.process_words(said, heard) for heard in (whole, parts))
            errors = " | ".join(f"{each.wer:.3f} | {each.deletions}, {each.insertions}" for each in scores)
            print(f"| {minutes} | {seconds:.1f} | {megabytes:.0f} | {errors} |", flush=True)


if __name__ == "__main__":
    main()
