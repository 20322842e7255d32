"""What a benchmark's rows mean."""

from collections.abc import Mapping, Sequence
from typing import Any

from haltwise.analysis.scoring import drop
from haltwise.extension.task import Task

_CLEAR_SPEEDUP = 1.05  # Below this, timing noise could have made the difference.
_TOLERATED_DROP = 0.02  # Wider than on validation, because test sets are small.


def verdict(task: Task, rows: Sequence[Mapping[str, Any]]) -> str:
    """One sentence for each batch size."""
    sizes = dict.fromkeys(row["batch_size"] for row in rows)
    return " ".join(
        f"At batch {size}, {_advice(task, {row['name']: row for row in rows if row['batch_size'] == size})}."
        for size in sizes
    )


def _advice(task: Task, rows: Mapping[str, Mapping[str, Any]]) -> str:
    full, fixed, adaptive = rows["full"], rows["fixed"], rows.get("adaptive")
    flag = f"--steps {fixed['mean_steps']:.0f}"

    def holds(row: Mapping[str, Any]) -> bool:
        return drop(task, row["metrics"], full["metrics"]) <= _TOLERATED_DROP

    def compared(row: Mapping[str, Any], other: Mapping[str, Any], name: str) -> str:
        ours, theirs = row["metrics"][task.metric], other["metrics"][task.metric]
        speed = other["seconds"] / row["seconds"]
        return f"runs at {speed:.2f}x the speed of {name}, with {task.metric} {ours:.4f} against {theirs:.4f}"

    rival, name = (fixed, f"the best fixed depth ({flag})") if holds(fixed) else (full, "full depth")
    if adaptive is not None and holds(adaptive) and rival["seconds"] >= _CLEAR_SPEEDUP * adaptive["seconds"]:
        return f"ship the adaptive model: it {compared(adaptive, rival, name)}"
    choice = f"the fixed depth ({flag})" if holds(fixed) else f"full depth (--steps {full['mean_steps']:.0f})"
    if adaptive is None:
        return f"ship {choice}: this model has no gate, and {flag} {compared(fixed, full, 'full depth')}"
    return f"ship {choice}: halting {compared(adaptive, rival, 'that depth')}"
