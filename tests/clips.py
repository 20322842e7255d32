"""Videos in which one square moves over a still background."""

import av
import numpy as np

SIDE, FRAMES = 32, 8


def clip(seed):
    """Its frames, whether the square goes across or down, and the box of its path."""
    generator = np.random.default_rng(seed)
    frames = generator.integers(0, 90, (1, SIDE, SIDE, 3), np.uint8).repeat(FRAMES, axis=0)
    (x, y), is_across = generator.integers(0, SIDE - 5 - FRAMES, 2), seed % 2
    for step, frame in enumerate(frames):
        left, top = x + step * is_across, y + step * (1 - is_across)
        frame[top : top + 5, left : left + 5] = 255
    return frames, "across" if is_across else "down", (x, y, left + 5, top + 5)


def write_video(path, frames, *, rate=10, rotation=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(path, "w") as container:
        stream = container.add_stream("mpeg4", rate, bit_rate=4_000_000)
        stream.height, stream.width = frames.shape[1:3]
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, "rgb24")))
        container.mux(stream.encode())
    return path
