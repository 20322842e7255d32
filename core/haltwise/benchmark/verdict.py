"""What a benchmark's rows mean."""

from collections.abc import Mapping, Sequence
from typing import Any

from haltwise.analysis.scoring import drop
from haltwise.extension.task import Task

_CLEAR_SPEEDUP = 1.05  # Below this, timing noise could have made the difference.
_TOLERATED_DROP = 0.02  # Wider than on validation, because test sets are small.
_OTHERS = {
    "confidence": "the confidence rule (calibrate --stop-rule confidence)",
    "trained fixed": "the model that was trained at a fixed depth",
    "unshared": "the model with unshared blocks",
}


def verdict(task: Task, rows: Sequence[Mapping[str, Any]]) -> str:
    """What to ship at each batch size."""
    sizes = dict.fromkeys(row["batch_size"] for row in rows)
    named = {size: {row["name"]: row for row in rows if row["batch_size"] == size} for size in sizes}
    sentences = [f"At batch {size}, {_advice(task, each)}." for size, each in named.items()]
    gain = next(iter(named.values()))["fixed"].get("difference")
    if gain and (gain["low"] > 0 if task.higher_is_better else gain["high"] < 0):
        sentences.append("Full depth is clearly worse than fewer steps, so it is a weak reference. Train for longer.")
    return " ".join(sentences)


def _advice(task: Task, rows: Mapping[str, Mapping[str, Any]]) -> str:
    full, fixed, adaptive = rows["full"], rows["fixed"], rows.get("adaptive")
    flag = f"--steps {fixed['mean_steps']:.0f}"

    def holds(row: Mapping[str, Any]) -> bool:
        return drop(task, row["metrics"], full["metrics"]) <= _TOLERATED_DROP

    def compared(row: Mapping[str, Any], other: Mapping[str, Any], name: str) -> str:
        ours, theirs = row["metrics"][task.metric], other["metrics"][task.metric]
        speed = other["seconds"] / row["seconds"]
        return f"runs at {speed:.2f}x the speed of {name}, with {task.metric} {ours:.4f} against {theirs:.4f}"

    def outruns(row: Mapping[str, Any], other: Mapping[str, Any]) -> bool:
        return holds(row) and bool(other["seconds"] >= _CLEAR_SPEEDUP * row["seconds"])

    best, name = (fixed, f"the best fixed depth ({flag})") if holds(fixed) else (full, "full depth")
    choice = f"the fixed depth ({flag})" if holds(fixed) else f"full depth (--steps {full['mean_steps']:.0f})"
    if adaptive is None:
        advice = f"ship {choice}: this model does not halt, and {flag} {compared(fixed, full, 'full depth')}"
    elif outruns(adaptive, best):
        advice, best = f"ship the adaptive model: it {compared(adaptive, best, name)}", adaptive
    else:
        advice = f"ship {choice}: halting {compared(adaptive, best, 'that depth')}"
    if others := [rows[name] for name in _OTHERS if name in rows and outruns(rows[name], best)]:
        fastest = min(others, key=lambda row: row["seconds"])
        advice += f". Better still, {_OTHERS[fastest['name']]} {compared(fastest, best, 'that choice')}"
    if "source" in rows:
        advice += f". That choice runs at {rows['source']['seconds'] / best['seconds']:.2f}x the speed of its source"
    return advice
