"""How far training has come, under whichever limits are set."""

_TIME_SLACK = 0.05


def training_progress(updates: int, total_updates: float, seconds: float, max_seconds: float | None) -> float:
    """From 0 to 1. `total_updates` is infinite if only time limits the run.

    Under both limits the clock takes over only once it is clearly ahead, so a run that fits its time is repeatable.
    """
    if max_seconds is None:
        return min(updates / total_updates, 1.0)
    slack = _TIME_SLACK if total_updates < float("inf") else 0.0
    return min(max(updates / total_updates, (seconds / max_seconds - slack) / (1 - slack)), 1.0)


def learning_rate_factor(progress: float, warmup: float) -> float:
    """A straight rise over `warmup`, then a straight fall to zero. The first update still moves."""
    if progress < warmup:
        return max(progress / warmup, 0.01)
    return (1 - progress) / (1 - warmup)
