"""Made-up speech: each word is a tune of three notes, some clear and some nearly lost in noise."""

import numpy as np
from numpy.typing import NDArray

SAMPLE_RATE_HZ = 8000
TUNES = {
    "up": (0, 1, 2),
    "down": (2, 1, 0),
    "hill": (0, 2, 0),
    "dip": (2, 0, 2),
    "jump": (0, 0, 2),
    "drop": (2, 2, 0),
}


def make_utterance(generator: np.random.Generator, word_count: int) -> tuple[NDArray[np.float64], str]:
    """The samples and their transcript. Each utterance has a voice of its own, and pauses of uneven length."""
    words, voice_hz = generator.choice(list(TUNES), word_count), generator.uniform(280, 420)

    def pause() -> NDArray[np.float64]:
        return np.zeros(round(generator.uniform(0.08, 0.5) * SAMPLE_RATE_HZ))

    parts = [pause()]
    for word in words:
        note = round(generator.uniform(0.07, 0.13) * SAMPLE_RATE_HZ)
        phase = np.cumsum(np.repeat(voice_hz * 1.3 ** np.array(TUNES[word]), note)) * 2 * np.pi / SAMPLE_RATE_HZ
        loudness = 0.25 * 10 ** -generator.uniform(0, 1.2)
        parts += [loudness * (np.sin(phase) + np.sin(2 * phase) / 2 + np.sin(3 * phase) / 3), pause()]
    samples = np.concatenate(parts)
    return samples + generator.normal(scale=0.01, size=len(samples)), " ".join(words)
