"""Video, and with it places in space and time."""

import numpy as np
import pytest

import haltwise
import haltwise_runtime
import toys
from clips import clip, write_video
from haltwise_runtime.preprocessing.video import VideoPreprocessor

SMALL = {"modality": "video", "modality.size": 32, "modality.segment_px": 8}


def read(source, **options):
    return VideoPreprocessor(
        VideoPreprocessor.Options(**{"size": 16, "frames": 4, "segment_frames": 2} | options)
    ).read(source)


def fading(count=20):
    """Frame n has the level 10 n."""
    return (10 * np.arange(count, dtype=np.uint8))[:, None, None, None] * np.ones((32, 48, 3), np.uint8)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".avi"])
def test_frames_are_spread_over_a_clip_and_places_are_in_its_pixels_and_seconds(tmp_path, suffix):
    sample = read(write_video(tmp_path / f"a{suffix}", fading()), segment_px=8)
    assert sample.values.mean(axis=(1, 2, 3)) == pytest.approx([20, 70, 120, 170], abs=4)
    assert sample.segments.places[sample.segments.ids[2, 0, 8]].tolist() == pytest.approx([24, 0, 1, 48, 16, 2])


def test_a_phones_video_is_upright(tmp_path):
    (frames := fading())[:, :, :8] = 255  # The left edge, which a quarter turn anticlockwise brings to the bottom.
    sample = read(write_video(tmp_path / "a.mp4", frames, rotation=90))
    assert (sample.segments.bounds[1][:2], sample.values[0, -1].min() > 200) == ([32, 48], True)


def test_a_file_that_cannot_be_used_is_named(tmp_path):
    (cut := tmp_path / "cut.mp4").write_bytes((whole := write_video(tmp_path / "a.mp4", fading())).read_bytes()[:300])
    sound = toys.ROOT / "tests/released/format-1/inputs/0.wav"
    for source, cause in (
        (cut, "corrupt"),
        (sound, "no video track"),
        (tmp_path / "no.mp4", "cannot be read"),
        (whole, "longer"),
    ):
        with pytest.raises(haltwise.HaltwiseError, match=cause):
            read(source, max_seconds=1)


def test_a_stride_for_each_axis():
    batch = haltwise.Batch.of(
        [haltwise.Sample(values := haltwise.tubes(2, 8, 8, 1, 4).ids, haltwise.tubes(2, 8, 8, 1, 4))]
    )
    tokens = batch.tokens(values[None, :, ::4, ::4, None].float(), stride=(1, 4, 4))
    assert tokens.segment.tolist() == [list(range(8))]
    with pytest.raises(haltwise.HaltwiseError, match="have 3 axes"):
        batch.is_padding((4, 4))


@pytest.mark.slow
def test_still_tiles_halt_sooner_than_moving_ones(tmp_path):
    rows = [("input", "region", "x0", "y0", "x1", "y1")]
    for seed in range(240):
        frames, label, box = clip(seed)
        write_video(tmp_path / f"data/{label}/{seed}.mp4", frames)
        rows.append((f"{label}/{seed}.mp4", "moving", *box))
    model = toys.train(tmp_path / "data", tmp_path / "model", SMALL)
    frame = haltwise.trace(model, tmp_path / "data", regions=toys.write_csv(tmp_path / "r.csv", rows), budget=0.5)
    assert frame[["start", "end", "x0", "y1"]].iloc[-1].tolist() == pytest.approx([0.4, 0.8, 24, 32])
    assert ({each.partition("/")[0] for each in frame.input}, frame.correct.mean() > 0.9) == ({"across", "down"}, True)
    (found,) = haltwise.compare(frame, tmp_path / "r.html", track=False)["sources"]
    assert found["regions"]["moving"]["difference"]["low"] > 0

    haltwise.export(model, tmp_path / "export")
    ours, theirs = (
        each.predict([tmp_path / "data/down/0.mp4"])[0] for each in (model, haltwise_runtime.load(tmp_path / "export"))
    )
    assert (ours.label, ours.steps, ours.score) == (theirs.label, theirs.steps, pytest.approx(theirs.score, abs=1e-4))
