"""Made-up recordings in which nobody speaks."""

import numpy as np

RATE_HZ = 16_000


def noise(generator, times, slope):
    spectrum = np.fft.rfft(generator.normal(size=len(times)))
    return np.fft.irfft(spectrum / np.arange(20, len(spectrum) + 20) ** slope, len(times))


def tone(times, hz, partials=5):
    phase = 2 * np.pi * np.cumsum(hz + 0 * times) / RATE_HZ
    return sum(np.sin(each * phase) / each for each in range(1, partials + 1))


def strikes(generator, times, a_second, decay_s):
    """An envelope."""
    is_struck = generator.random(len(times)) < a_second / RATE_HZ
    return np.exp(-(times - np.maximum.accumulate(np.where(is_struck, times, -1))) / decay_s)


def notes(generator, times, root_hz):
    beat_s = generator.uniform(0.2, 0.6)
    steps = generator.choice([0, 2, 4, 7, 9, 12], 200)[(times / beat_s).astype(int)]
    return tone(times, root_hz * 2 ** (steps / 12)) * np.exp(-3 * (times % beat_s) / beat_s)


def swell(generator, times, hz):
    return np.interp(times * hz, np.arange(500), generator.random(500))


KINDS = {
    "silence": lambda _, t: 0 * t,
    "hiss": lambda g, t: noise(g, t, g.uniform(0, 1)),
    "hum": lambda g, t: tone(t, g.choice([50, 60, 120]), 9) + 0.05 * g.normal(size=len(t)),
    "wind": lambda g, t: noise(g, t, 1) * swell(g, t, 1) ** 2,
    "typing": lambda g, t: noise(g, t, 0.2) * (strikes(g, t, 5, 0.008) + 0.005),
    "applause": lambda g, t: noise(g, t, 0.3) * strikes(g, t, 40, 0.01) * swell(g, t, 0.3),
    "engine": lambda g, t: tone(t, 40 + 90 * swell(g, t, 0.5), 20) + 0.5 * g.normal(size=len(t)),
    "siren": lambda g, t: tone(t, 800 + 250 * np.sin(t * g.uniform(2, 12)), 3),
    "birds": lambda g, t: (
        tone(t, 2500 + 2000 * swell(g, t, 15), 1) * strikes(g, t, 3, 0.08) + 0.01 * g.normal(size=len(t))
    ),
    "music": lambda g, t: notes(g, t, 110) + notes(g, t, 330) + notes(g, t, 440),
}


def speechless(count, seed):
    """Each kind in turn, from 2 to 28 s long, and at peaks from -40 to -3 dB."""
    generator = np.random.default_rng(seed)
    for index in range(count):
        times = np.arange(round(generator.uniform(2, 28) * RATE_HZ)) / RATE_HZ
        wave = list(KINDS.values())[index % len(KINDS)](generator, times)
        peak = 10 ** (generator.uniform(-40, -3) / 20)
        yield (wave * peak / max(abs(wave).max(), 1e-9)).astype(np.float32), RATE_HZ
