"""A board game whose difficulty is a number of serial steps, written as words or played as beeps.

A board is a row of squares. Each holds a colour, or a number of squares to jump. The first holds the opening
throw, and the answer is the colour on which the jumps end. In "TWO red one gold blue" the throw lands on "one",
which jumps to "gold". Most games end on the first square they reach; the others take up to six more jumps.
"""

import random

import numpy as np
from numpy.typing import NDArray

JUMPS = ("one", "two", "three")
THROWS = ("ONE", "TWO", "THREE")
COLOURS = ("red", "green", "blue", "gold")
SAMPLE_RATE_HZ = 8000

_SQUARES = 16
_SHARE_BY_JUMPS = (0.55, 0.1, 0.07, 0.07, 0.07, 0.07, 0.07)
_BEEP_SAMPLES = 320  # 40 ms, which is one token.
_PITCH_HZ = {word: 300 * 2 ** (rank / 3) for rank, word in enumerate((*JUMPS, *THROWS, *COLOURS))}


def make_board(generator: random.Random) -> tuple[list[str], str]:
    """The squares, and the answer."""
    squares = [generator.choice(generator.choice((JUMPS, COLOURS))) for _ in range(_SQUARES)]
    (count,) = generator.choices(range(len(_SHARE_BY_JUMPS)), _SHARE_BY_JUMPS)
    while sum(moves := [generator.randint(1, len(JUMPS)) for _ in range(1 + count)]) >= _SQUARES:
        pass  # Draw again until the game stays on the board.
    place = 0
    for move in moves:
        squares[place] = (JUMPS if place else THROWS)[move - 1]
        place += move
    squares[place] = generator.choice(COLOURS)
    return squares, squares[place]


def as_beeps(squares: list[str], generator: np.random.Generator) -> NDArray[np.float64]:
    """A beep for each square, at a pitch for each word, over a little noise."""
    pitches_hz = np.array([_PITCH_HZ[word] for word in squares])[:, None]
    beeps = 0.5 * np.hanning(_BEEP_SAMPLES) * np.sin(2 * np.pi * pitches_hz * np.arange(_BEEP_SAMPLES) / SAMPLE_RATE_HZ)
    samples: NDArray[np.float64] = beeps.ravel()[:-1]  # The last sample would open a frame of its own.
    return samples + generator.normal(scale=0.01, size=len(samples))
