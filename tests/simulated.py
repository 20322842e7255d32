"""Calibrations of a made-up model whose risk is known: python tests/simulated.py

An input draws u from 0 to 1, and at threshold t disagrees with full depth if u < 0.3 (1 - t). It takes 1 + 7 t^8 steps.
"""

from itertools import takewhile

import numpy as np

from haltwise.evaluation.selection import FINE_THRESHOLDS, learn_then_test

CAP = 8
RISKS = {
    "yes or no": (lambda generator, count: np.ones(count), 1),
    "graded": (lambda generator, count: generator.random(count), 0.5),
}


def by_the_mean(thresholds, risks_at, tolerance, confidence, full):
    """What picking on validation data does."""
    return [full, *takewhile(lambda each: np.mean(risks_at(each)) <= tolerance, thresholds)][-1]


def calibrations(shape, tolerance, confidence, *, examples, choose=learn_then_test):
    """The true risk and the steps of each of 1,000 choices."""
    generator, (draw, mean) = np.random.default_rng(0), RISKS[shape]

    def once():
        ease, harm = generator.random(examples), draw(generator, examples)
        return choose(
            FINE_THRESHOLDS, lambda each: ((ease < 0.3 * (1 - each)) * harm).tolist(), tolerance, confidence, full=1
        )

    thresholds = np.array([once() for _ in range(1000)])
    return 0.3 * (1 - thresholds) * mean, 1 + (CAP - 1) * thresholds**8


if __name__ == "__main__":
    for shape, tolerance, examples in (("yes or no", 0.01, 3000), ("yes or no", 0.05, 500), ("graded", 0.05, 500)):
        for choose in (learn_then_test, by_the_mean):
            risks, steps = calibrations(shape, tolerance, 0.95, examples=examples, choose=choose)
            print(
                shape,
                tolerance,
                examples,
                choose.__name__,
                f"fails {np.mean(risks > tolerance):.1%}, {steps.mean():.2f} steps",
            )
