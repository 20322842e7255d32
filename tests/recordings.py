"""Writes sound into the containers of phones, browsers and cameras."""

import av
import numpy as np

# MediaRecorder writes as it goes, so its header has no length.
CHROME = {"format": "webm", "codec": "libopus", "rate_hz": 48_000, "options": {"live": "1"}}
SAFARI = {"format": "mp4", "codec": "aac", "options": {"movflags": "empty_moov", "frag_duration": "500000"}}


def sweep(seconds, rate_hz):
    """No two stretches are alike, so a shift shows."""
    time_s = np.arange(round(seconds * rate_hz)) / rate_hz
    return (0.5 * np.sin(2 * np.pi * (200 + 300 * time_s / seconds) * time_s)).astype(np.float32)


def record(path, *tracks, format, codec, rate_hz=16_000, options=None, video_s=0):
    with av.open(str(path), "w", format=format, options=options) as container:
        if video_s:
            video = container.add_stream("mpeg4", rate=5, width=16, height=16)
        streams = [container.add_stream(codec, rate=rate_hz, layout="mono") for _ in tracks]
        for _ in range(5 * video_s):
            container.mux(video.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8))))
        for stream, samples in zip(streams, tracks, strict=True):
            frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.float32)[None], "flt", "mono")
            frame.sample_rate, frame.pts = rate_hz, 0
            container.mux([*stream.encode(frame), *stream.encode(None)])
    return path
