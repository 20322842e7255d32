"""Is a long recording transcribed as well as its parts, in linear time and bounded memory?

AN4's test clips are laid end to end, again and again, in one FLAC file. Each length runs in a process of its own.
Windows are joined in the middle half of their overlap. If joins lost or doubled words, those stretches would hold
more than their share of the words by which the long transcript differs from that of the clips.
"""

import itertools
import json
import multiprocessing
import resource
import tempfile
import time
from pathlib import Path

import jiwer
import soundfile
from comparison import SPEECH

import haltwise


def transcribe(folder, paths):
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
    return {"odd_words": len(odd), "at_joins": near, "share_of_time_at_joins": overlap / 2 / hop}


def long_recording(harness):
    (model,), found = harness.trained_apart(dict(itertools.islice(SPEECH.items(), 1))), {}
    rows = [json.loads(line) for line in (harness.data / "an4/test.jsonl").read_text().splitlines()]
    paths = [harness.data / "an4" / row["audio_filepath"] for row in rows]
    clips, (rate_hz, *_) = zip(*map(soundfile.read, paths), strict=True)
    apart, window_s = in_new_process(model._folder, paths)[0], model._loaded.states["modality"]["window_seconds"]
    with tempfile.TemporaryDirectory() as folder:
        for minutes in (15, 120):
            starts = write_recording(path := Path(folder, "long.flac"), clips, rate_hz, minutes)
            said = " ".join(row["text"] for row in itertools.islice(itertools.cycle(rows), len(starts)))
            timed = zip(starts, itertools.cycle(apart), strict=False)
            parts = [{**each, "start": start + each["start"]} for start, words in timed for each in words]
            (whole,), seconds, megabytes = in_new_process(model._folder, [path])
            rates = {"wer": jiwer.wer(said, spoken(whole)), "wer_by_clip": jiwer.wer(said, spoken(parts))}
            spent = {"seconds": seconds, "megabytes": megabytes}
            found[f"{minutes} minutes"] = rates | spent | share_at_joins(parts, whole, window_s)
    return found
