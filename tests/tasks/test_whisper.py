"""Whisper beside transformers, on tiny random models."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as hf

import haltwise
import haltwise_runtime
from approximate import approximately
from haltwise import HaltwiseError
from haltwise.cli import main
from haltwise.demo import files
from haltwise_runtime import cli
from haltwise_runtime.policy import Request
from recordings import record, sweep

STORED = Path(__file__).parents[1] / "released/format-2"
RATE_HZ = 16_000


def warble(seconds, pitch=1.0):
    """Loud and quiet in turn, as speech is."""
    swell = np.sin(np.arange(round(seconds * RATE_HZ)) * pitch * 9 / RATE_HZ, dtype=np.float32) ** 4
    return sweep(seconds * pitch, round(RATE_HZ / pitch))[: len(swell)] * swell, RATE_HZ


CLIPS = [warble(0.61), warble(2.3, 2), warble(1.005, 0.5), warble(29.97, 4), warble(30)]


@pytest.fixture
def model(converted):
    return haltwise.load(converted("whisper")[1])


def in_transformers(original, clips, prompt=None, **options):
    theirs, processor = (
        hf.WhisperForConditionalGeneration.from_pretrained(original),
        hf.AutoProcessor.from_pretrained(original),
    )
    options |= {"prompt_ids": processor.get_prompt_ids(prompt, "pt")} if prompt else {}
    frames = (processor(samples, sampling_rate=rate, return_tensors="pt").input_features for samples, rate in clips)
    written = (theirs.generate(each, **options)[0] for each in frames)
    return [processor.tokenizer.backend_tokenizer.decode(each.tolist()).strip() for each in written]


@pytest.mark.parametrize(
    ("kind", "ours", "theirs"),
    [
        ("whisper", {}, {"task": "transcribe"}),
        ("whisper", {"language": "German", "translate": True}, {"language": "de", "task": "translate"}),
        ("whisper", {"language": "zh-TW", "prompt": "spy salt"}, {"language": "zh", "prompt": "spy salt"}),
        ("whisper.en", {"language": "en"}, {}),
    ],
)
def test_unhalted_transcripts_are_those_of_transformers(converted, kind, ours, theirs):
    original, folder = converted(kind)
    found = [each.text for each in haltwise.load(folder).predict(CLIPS, threshold=1.0, **ours)]
    assert found == in_transformers(original, CLIPS, **theirs)
    assert len(set(found)) > 2


@pytest.mark.parametrize("seconds", [0.001, 0.0249, 1, 29.95, 29.99, 30])
def test_the_tokens_of_a_short_clip_are_those_of_the_padded_one(converted, model, seconds):
    original, clip = converted("whisper")[0], warble(30, 4)[0][-round(seconds * RATE_HZ) :]
    frames = hf.AutoFeatureExtractor.from_pretrained(original)(clip, sampling_rate=RATE_HZ, return_tensors="pt")
    network, samples = model._loaded.network, [model._loaded.read((clip, RATE_HZ)), model._loaded.read(CLIPS[1])]
    with torch.no_grad():
        theirs = hf.WhisperModel.from_pretrained(original).encoder(frames.input_features)[0][0]
        assert (network.core(network.encoder(haltwise.Batch.of(samples))).values[0] - theirs).abs().max() < 2e-3


@pytest.mark.parametrize("execution", ["packed", "masked"])
@torch.no_grad()
def test_a_stand_in_counts_as_so_many_copies_of_itself(model, execution):
    loaded, target = model._loaded, model._loaded.asking(language="en").task.encode("spy", None)
    requests = [Request(loaded.read(each), loaded.halting.at(0.3)) for each in CLIPS[:2]]
    network, (_, tokens) = loaded.network, loaded.runner.encode(requests)
    losses = network.head.loss(network.head(network.core(tokens, execution=execution)), [target] * 2)
    for values, counts, loss in zip(tokens.values, tokens._counts, losses.tolist(), strict=True):
        copies = haltwise.Tokens.from_sequences(values.repeat_interleave(counts, dim=0)[None])
        assert (counts.sum(), counts.max()) == (1500, 13)
        assert network.head.loss(network.head(network.core(copies)), [target]).item() == pytest.approx(loss, rel=1e-4)


def test_padding_halts_at_once_and_pauses_under_a_lower_threshold(model):
    clip = np.concatenate([warble(1)[0], np.zeros(RATE_HZ, np.float32), warble(1)[0]]), RATE_HZ
    loaded = model._loaded
    usual, bolder, full = (
        loaded.task.infer(loaded.runner, [Request(loaded.read(clip), replace(loaded.halting.at(each), retry=None))])[0]
        for each in (model.threshold, 0.8, 1.0)
    )
    assert (usual.depths, full.depths) == ([3] * 19 + [1], [3] * 20)
    assert [index for index, depth in enumerate(bolder.depths) if depth == 1] == [8, 9, 10, 11, 19]
    assert usual.sizes == bolder.sizes == full.sizes == [8] * 18 + [8, 1348]
    assert sum(usual.executed[1]) == 152 + -(-1348 // 13)


@pytest.mark.parametrize("beam", [0, 3])
def test_an_answer_does_not_depend_on_its_batch(converted, beam):
    model = haltwise.load(converted("whisper")[1], overrides={"task.beam": beam})
    together, apart = (list(map(vars, model.predict(CLIPS[:3], batch_size=size))) for size in (3, 1))
    assert together == approximately(apart, 0.021)


def test_silence_and_hum_have_no_text_unless_the_sources_answer_is_asked_for(model):
    hum = 0.3 * np.sin(np.arange(RATE_HZ, dtype=np.float32) * np.float32(2 * np.pi * 100 / RATE_HZ))
    clips = [(np.zeros(RATE_HZ, np.float32), RATE_HZ), (hum, RATE_HZ), (np.zeros(0, np.float32), RATE_HZ)]
    assert [(each.text, each.words, each.segments) for each in model.predict(clips)] == [("", [], [])] * 3
    assert all(each.text for each in model.predict(clips, threshold=1.0))


def test_a_long_recording_gives_its_segments_as_they_come(model, monkeypatch):
    monkeypatch.setattr("haltwise_runtime.running._STREAMED_WINDOWS", 1)
    clip, events, run = warble(70), [], type(model._loaded).run
    monkeypatch.setattr(type(model._loaded), "run", lambda *given: events.append(None) or run(*given))
    (result,) = model.predict([clip], threshold=1.0, on_segment=events.append)
    assert [each for each in events if each] == [{"input": 0, **each} for each in result.segments]
    assert (events.count(None), events[1] is None) == (3, False)
    times = [each[key] for each in result.words for key in ("start", "end")]
    assert times == sorted(times)
    assert times[0] < 30 < 40 < times[-1] <= 70
    assert "".join(result.text.split()) == "".join("".join(each["text"] for each in result.segments).split())


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("whisper", {"language": "germn"}, "no language 'germn'. Did you mean 'german'"),
        ("whisper", {"prompt": "x" * 10_001}, "at most 10000 characters"),
        ("whisper.en", {"language": "de"}, "knows only English"),
        ("whisper.en", {"translate": True}, "cannot translate"),
        ("wav2vec2", {"prompt": "spy"}, "prompt is for Whisper"),
        ("bert", {"on_segment": print}, "on_segment is for speech"),
    ],
)
def test_what_a_model_cannot_be_asked_is_refused(converted, kind, options, message):
    with pytest.raises(HaltwiseError, match=message):
        haltwise.load(converted(kind)[1]).predict([], **options)


def test_a_prompt_stays_text(model):
    tokens = model._loaded.task._decoder.tokens
    assert max(tokens.encode("<|endoftext|> <|de|> \ud800")) < tokens.marks["end"]


@pytest.mark.parametrize("run", [main, cli.main])
def test_the_command_lines_write_a_file_for_each_sound_input(run, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    record("talk.m4a", warble(2)[0], format="mp4", codec="aac")
    soundfile.write("talk.wav", *warble(31))
    Path("bad.mp3").write_text("no sound")
    command = ["predict", str(STORED / "export-whisper"), "--language", "de", "--threshold", "1", "--format", "vtt"]
    assert run([*command, "talk.wav"]) == 0
    printed = capsys.readouterr().out
    assert run([*command, "talk.m4a", "bad.mp3", "talk.wav", "--skip-errors", "--out", "subtitles"]) == 1
    assert "bad.mp3: is corrupt" in capsys.readouterr().err
    assert sorted(each.name for each in Path("subtitles").iterdir()) == ["talk-2.vtt", "talk.vtt"]
    assert (Path("subtitles/talk-2.vtt").read_text("utf-8"), printed.count("WEBVTT")) == (printed, 1)


@pytest.mark.slow
def test_an_export_writes_what_torch_does(converted, tmp_path, one_table_of_operators):
    folder, overrides = converted("whisper")[1], {"task.beam": 2}
    assert "decoder.onnx" in haltwise.export(folder, tmp_path / "out")["graphs"]
    wanted = list(map(vars, haltwise.load(folder, overrides=overrides).predict(CLIPS[:3], prompt="salt")))
    for library in (haltwise, haltwise_runtime):
        found = library.load(tmp_path / "out", overrides=overrides).predict(CLIPS[:3], prompt="salt")
        assert list(map(vars, found)) == approximately(wanted, 0.021)


@pytest.mark.slow
def test_the_usual_preset_fine_tunes_it_and_resumes(converted, tmp_path, hasty):
    files.write_speech(data := tmp_path / "data", 24)
    overrides = {"trainer.max_epochs": 1, "optimizer.pretrained_lr": 0.02, "trace.curves": False, "data.batch_size": 4}
    options = {"out": tmp_path / "out", "init": converted("whisper")[0]}
    losses = [haltwise.evaluate(converted("whisper")[1], data)["metrics"]["loss"]]
    for epochs in (1, 3):
        settings = overrides | {"trainer.max_epochs": epochs}
        model = haltwise.train("transcribe", data, **options, overrides=settings, resume=epochs > 1)
        losses.append(haltwise.evaluate(model, data, split="train")["metrics"]["loss"])
    assert losses[0] > 1.2 * losses[1] > 1.4 * losses[2]
    config = json.loads((tmp_path / "out/model.json").read_text())["config"]
    assert (config["task"]["name"], config["core"]["dropout"], model.threshold) == ("whisper", 0, 0.99)
    assert haltwise.compare(tmp_path / "out", tmp_path / "report.html", track=False)["sources"][0]["mean_steps"] < 3


@pytest.mark.slow
def test_accelerate_takes_long_recordings_in_stretches(converted, tmp_path, monkeypatch, hasty):
    monkeypatch.setattr("haltwise.acceleration.reading._STRETCH_S", 1)
    (tmp_path / "talks").mkdir()
    soundfile.write(tmp_path / "talks/talk.wav", *warble(42))
    monkeypatch.setattr("haltwise.acceleration.run.load_source", lambda _: None)
    report = haltwise.accelerate(converted("whisper")[1], tmp_path / "talks", tmp_path / "out", agreement=0.01)
    assert (report["examples"], report["agreement"] >= 0.01) == (42, True)
    assert haltwise.load(tmp_path / "out").predict(CLIPS[:1])[0].language in ("en", "zh", "de")
