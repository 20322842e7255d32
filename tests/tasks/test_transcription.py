"""Speech, from files to words."""

import json
import tracemalloc

import jiwer
import numpy as np
import pytest
import soundfile
from mlflow import MlflowClient

import haltwise
import toys
from haltwise.demo.files import SAMPLE_RATE_HZ, make_utterance


def utterances(count, words=3, seed=7):
    generator = np.random.default_rng(seed)
    return [make_utterance(generator, words) for _ in range(count)]


def write_clips(folder, count=12, suffix="wav"):
    folder.mkdir(parents=True, exist_ok=True)
    made = utterances(count)
    for index, (samples, _) in enumerate(made):
        soundfile.write(folder / f"{index}.{suffix}", samples, SAMPLE_RATE_HZ)
    return [(f"{index}.{suffix}", text) for index, (_, text) in enumerate(made)]


def test_it_learns_and_eval_gives_jiwers_wer_of_predicts_transcripts(trained, tmp_path):
    rows, model = write_clips(tmp_path, 30), trained("speech").model
    heard = [each.text for each in model.predict([tmp_path / name for name, _ in rows])]
    table = toys.write_csv(tmp_path / "new.csv", [("path", "text"), *((n, f"{text.upper()}!") for n, text in rows)])
    wer = haltwise.evaluate(model, table)["metrics"]["wer"]
    assert wer == pytest.approx(jiwer.wer([text for _, text in rows], heard))
    assert wer < 0.15


def test_answers_and_depths_do_not_depend_on_the_batch(trained):
    clips = [(samples, SAMPLE_RATE_HZ) for words in (1, 4) for samples, _ in utterances(3, words)]
    alone, together = (trained("speech").model.predict(clips, batch_size=size, threshold=0.8) for size in (1, 6))
    assert alone == together
    assert len({depth for each in alone for depth in each.steps}) > 1


def test_a_word_is_timed_where_it_sounds(trained):
    ((samples, _),) = utterances(1, words=1)
    hiss = np.random.default_rng(0).normal(scale=0.01, size=SAMPLE_RATE_HZ)
    early, late = trained("speech").model.predict(
        [(np.r_[a, b], SAMPLE_RATE_HZ) for a, b in ((samples, hiss), (hiss, samples))]
    )
    assert early.words[0]["start"] < early.words[0]["end"] <= len(samples) / SAMPLE_RATE_HZ
    assert late.words[0]["start"] - early.words[0]["start"] == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize(
    ("length", "level"), [(0, 0), (1, 0.5), (300, 0.5), (16_000, 0), (16_000, 0.1), (400_000, 0.01)]
)
def test_silence_hiss_and_tiny_clips_give_no_words(trained, length, level):
    samples = np.random.default_rng(0).uniform(-level, level, length)
    (result,) = trained("speech").model.predict([(samples, SAMPLE_RATE_HZ)])
    assert (result.text, result.words) == ("", [])


def test_a_long_recording_is_as_good_as_its_parts_and_is_never_held_whole(trained, tmp_path):
    made, model = utterances(400), trained("speech").model
    said = " ".join(text for _, text in made)
    samples = np.concatenate([samples for samples, _ in made])
    soundfile.write(tmp_path / "long.flac", samples, SAMPLE_RATE_HZ)
    parts = " ".join(each.text for each in model.predict([(samples, SAMPLE_RATE_HZ) for samples, _ in made]))
    tracemalloc.start()
    (whole,) = model.predict([tmp_path / "long.flac"])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 * len(samples) / 2  # Half of the recording in float32. A batch of windows' frames counts too.
    assert jiwer.wer(said, whole.text) <= jiwer.wer(said, parts) + 0.04
    starts = [word["start"] for word in whole.words]
    assert starts == sorted(starts)
    assert starts[-1] == pytest.approx(len(samples) / SAMPLE_RATE_HZ, abs=1)


def test_eval_and_bench_take_long_recordings_too(trained, tmp_path):
    made, model = utterances(12), trained("speech").model
    clip = (np.concatenate([samples for samples, _ in made]), SAMPLE_RATE_HZ)
    data = [(clip, " ".join(text for _, text in made)), ((made[0][0], SAMPLE_RATE_HZ), made[0][1])]
    rows = {row["name"]: row for row in haltwise.bench(model, data)["rows"]}
    expected = jiwer.wer([text for _, text in data], [each.text for each in model.predict([clip for clip, _ in data])])
    assert rows["adaptive"]["metrics"]["wer"] == pytest.approx(expected)
    assert rows["shuffled"]["mean_steps"] == pytest.approx(rows["adaptive"]["mean_steps"], abs=0.05)


def test_decoding_can_be_set_after_training_and_nothing_else_can(trained):
    folder, clips = trained("speech").folder, [(samples, SAMPLE_RATE_HZ) for samples, _ in utterances(5)]
    (folder.parent / "one.txt").write_text("hill\n")
    model = haltwise.load(folder, overrides={"task.beam": 8, "task.lexicon": str(folder.parent / "one.txt")})
    assert {word for each in model.predict(clips) for word in each.text.split()} == {"hill"}
    with pytest.raises(haltwise.HaltwiseError, match=r"task.lowercase cannot be set after training.*task.beam"):
        haltwise.load(folder, overrides=["task.lowercase=false"])


def test_sample_transcripts_are_in_mlflow(trained, tmp_path):
    client = MlflowClient(trained("speech").store)
    (run,) = client.search_runs([client.get_experiment_by_name("haltwise-demo").experiment_id], "run_name = 'speech'")
    client.download_artifacts(run.info.run_id, "validation_samples.json", tmp_path)
    table = json.loads((tmp_path / "validation_samples.json").read_text())
    assert table["columns"] == ["epoch", "example", "reference", "transcript"]
    assert any(epoch == 10 and said == heard for epoch, _, said, heard in table["data"])


@pytest.mark.slow
def test_eight_clips_in_another_script_are_overfitted(tmp_path):
    spelling = {"up": "вверх", "down": "вниз", "hill": "丘", "dip": "谷", "jump": "कूद", "drop": "ää"}
    data = [((x, SAMPLE_RATE_HZ), " ".join(map(spelling.get, text.split()))) for x, text in utterances(8, words=2)]
    overrides = {"trainer.max_epochs": 60, "trainer.check_val_every_n_epoch": 60, "task.units": "characters"}
    model = haltwise.train("demo-speech", dict.fromkeys(("train", "val", "test"), data), tmp_path, overrides=overrides)
    assert [each.text for each in model.predict([clip for clip, _ in data], steps=4)] == [text for _, text in data]


@pytest.mark.slow
def test_only_blanks_is_named(tmp_path):
    data = [((samples, SAMPLE_RATE_HZ), text) for samples, text in utterances(40)]
    overrides = {"trainer.max_steps": 6, "task.units": "characters", "optimizer.lr": 0.02}
    with pytest.warns(haltwise.Notice, match="CTC emits almost only blanks"):
        haltwise.train("demo-speech", data, tmp_path, overrides=overrides)


def test_a_clip_too_short_for_its_transcript_is_listed_and_left_out(tmp_path):
    rows = write_clips(tmp_path)
    soundfile.write(tmp_path / "short.wav", toys.tone(400, seconds=0.395), SAMPLE_RATE_HZ)  # Ten tokens.
    toys.write_csv(tmp_path / "val.csv", [("path", "text"), *rows[:2]])
    toys.write_csv(
        tmp_path / "train.csv", [("path", "text"), ("short.wav", "uuuuu"), ("short.wav", "uuuuup"), *rows[2:]]
    )
    report = haltwise.check_data("transcribe", tmp_path, overrides={"task.units": "characters", "data.test_share": 0})
    (problem,) = report["problems"]
    assert problem["where"] == f"{tmp_path / 'train.csv'}:3"
    assert "too short for its transcript" in problem["cause"]
    assert (report["is_usable"], report["splits"]["train"]) == (True, 11)


def test_a_silent_clip_with_a_transcript_is_listed_in_validation_too_and_kept():
    data = [((samples, SAMPLE_RATE_HZ), text) for samples, text in utterances(12)]
    report = haltwise.check_data("transcribe", {"train": data, "val": [((np.zeros(8000), SAMPLE_RATE_HZ), "up")]})
    assert [
        "scored all the same: the clip is silence or one steady" in each["cause"] for each in report["problems"]
    ] == [True]
    assert report["splits"]["validation"] == 1


def test_a_training_clip_past_the_limit_is_refused_rather_than_cut(tmp_path):
    table = toys.write_csv(tmp_path / "a.csv", [("path", "text"), *write_clips(tmp_path)])
    with pytest.raises(haltwise.HaltwiseError, match=r"a.csv:\d+: this clip is longer than the 1 s"):
        toys.prepare(table, {"modality.max_seconds": 1}, "transcribe")


def test_common_voice_reads_as_it_is_unpacked(tmp_path):
    rows = write_clips(tmp_path / "clips", suffix="mp3")
    header = "client_id\tpath\tsentence_id\tsentence\tsentence_domain\tup_votes\tdown_votes\tage\tlocale\tsegment\n"
    lines = [
        f"c{n}\t{name}\tid{n}\t{chr(34) * (n % 2)}{text}.\t\t2\t0\t\ten\t\n" for n, (name, text) in enumerate(rows)
    ]
    parts = {"train": lines[:8], "dev": lines[8:10], "test": lines[10:], "validated": lines, "other": []}
    for name, part in parts.items():
        (tmp_path / f"{name}.tsv").write_text(header + "".join(part))
    prepared = toys.prepare(tmp_path, preset="transcribe")
    assert prepared.train.targets + prepared.validation.targets + prepared.test.targets == [text for _, text in rows]


def write_chapter(folder, speaker, lines):
    folder = folder / speaker / "1"
    folder.mkdir(parents=True)
    for index, (samples, _) in enumerate(utterances(2, seed=int(speaker))):
        soundfile.write(folder / f"{speaker}-1-{index}.flac", samples, SAMPLE_RATE_HZ)
    (folder / f"{speaker}-1.trans.txt").write_bytes(lines.format(f"{speaker}-1").encode("utf-8-sig"))


def test_librispeech_folders_give_splits_and_keep_speakers_apart(tmp_path):
    for speaker in "12345":
        write_chapter(tmp_path / "LibriSpeech/train-clean-5", speaker, "{0}-0 UP\r\n\r\n{0}-1 DOWN\r\n")
    write_chapter(tmp_path / "LibriSpeech/test-other", "6", "{0}-0 DOWN UP\n{0}-1 UP")
    prepared = toys.prepare(tmp_path, preset="transcribe")
    assert prepared.test.targets == ["down up", "up"]
    assert (len(prepared.train), len({each.group for each in prepared.validation.examples})) == (8, 1)

    write_chapter(tmp_path / "LibriSpeech/train-clean-5", "7", "{0}-0 UP\n{0}-0 UP\n{0}-9 UP\n")
    found = [
        (each["where"].rpartition("/")[2], each["is_error"])
        for each in haltwise.check_data("transcribe", tmp_path)["problems"]
    ]
    assert found == [("7-1.trans.txt:2", True), ("7-1.trans.txt:3", True), ("7-1-1.flac", False)]
