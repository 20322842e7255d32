"""Is a long recording transcribed as well as its parts, in linear time and bounded memory?

Run on an idle machine: python tests/benchmarks/long_recording.py MODEL_FOLDER MANIFEST.jsonl

The manifest's clips are laid end to end, again and again, in one FLAC file. Each length runs in a process of its own.
Windows are joined in the middle half of their overlap. If joins lost or doubled words, those stretches would hold
more than their share of the words by which the long transcript differs from that of the clips.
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
    words = [each.words for each in model.predict(paths)]
    return words, time.perf_counter() - started, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def in_new_process(*arguments):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(transcribe, arguments)


def write_recording(path, clips, rate_hz, minutes):
    """Returns the second at which each clip starts."""
    starts, endless = [], itertools.cycle(clips)
    with soundfile.SoundFile(path, "w", rate_hz, channels=1) as file:
        while file.frames < minutes * 60 * rate_hz:
            starts.append(file.frames / rate_hz)
            file.write(next(endless))
    return starts


def spoken(words):
    return " ".join(each["word"] for each in words)


def share_at_joins(parts, whole, window_s):
    """Of the words that one transcript has and the other lacks, and of the time."""
    overlap = min(window_s / 3, 4)
    hop, odd = window_s - overlap, []
    for edit in jiwer.process_words(spoken(parts), spoken(whole)).alignments[0]:
        odd += parts[edit.ref_start_idx : edit.ref_end_idx] if edit.type == "delete" else []
        odd += whole[edit.hyp_start_idx : edit.hyp_end_idx] if edit.type == "insert" else []
    near = sum(abs(each["start"] % hop - overlap / 2) < overlap / 4 for each in odd)
    return f"{near} of {len(odd)}, in {overlap / 2 / hop:.0%} of the time"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("manifest", type=Path)
    arguments = parser.parse_args()
    rows = [json.loads(line) for line in arguments.manifest.read_text().splitlines()]
    paths = [arguments.manifest.parent / row["audio_filepath"] for row in rows]
    clips, (rate_hz, *_) = zip(*map(soundfile.read, paths), strict=True)
    apart = in_new_process(arguments.model, paths)[0]
    window_s = json.loads(Path(arguments.model, "model.json").read_text())["modality"]["window_seconds"]
    print("| Minutes | Seconds | Peak MB | WER | WER clip by clip | Lost or added words at joins |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for minutes in (15, 60, 120):
            starts = write_recording(path := Path(folder, "long.flac"), clips, rate_hz, minutes)
            said = " ".join(row["text"] for row in itertools.islice(itertools.cycle(rows), len(starts)))
            timed = zip(starts, itertools.cycle(apart), strict=False)
            parts = [{**each, "start": start + each["start"]} for start, words in timed for each in words]
            (whole,), seconds, megabytes = in_new_process(arguments.model, [path])
            rates = " | ".join(f"{jiwer.wer(said, spoken(words)):.3f}" for words in (whole, parts))
            joins = share_at_joins(parts, whole, window_s)
            print(f"| {minutes} | {seconds:.1f} | {megabytes:.0f} | {rates} | {joins} |", flush=True)


if __name__ == "__main__":
    main()
