"""Accuracy and depth against length and difficulty, over the seeds."""

from collections.abc import Sequence
from typing import Any

import pandas as pd

from haltwise.analysis.tracefile import defused
from haltwise.lab.cells import Record
from haltwise.lab.plan import Cell


def summarise(cells: Sequence[Cell], records: Sequence[Record]) -> dict[str, Any]:
    points: dict[str, list[tuple[Cell, Record]]] = {}
    for cell, record in zip(cells, records, strict=True):
        points.setdefault(cell.name, []).append((cell, record))
    return {"points": list(map(_point, points.values()))}


def _point(seeds: Sequence[tuple[Cell, Record]]) -> dict[str, Any]:
    (cell, record), tested = seeds[0], [pd.DataFrame(each["tested"]) for _, each in seeds]
    cases = pd.concat(tested, keys=range(len(tested)), names=["seed", None]).reset_index("seed")
    return {
        "name": cell.name,
        "grid": dict(cell.point),
        "problem": cell.problem_name,
        "train_length": cell.probe.train_length,
        "weights": record["weights"],
        "block_weights": record["block_weights"],
        "seeds": [each.seed for each, _ in seeds],
        "seconds": [each["seconds"] for _, each in seeds],
        "spearman": list(map(_spearman, tested)),
        **{
            f"by_{by}": [{by: int(value), **_scores(group)} for value, group in cases.groupby(by)]
            for by in ("length", "difficulty")
        },
    }


def _scores(cases: pd.DataFrame) -> dict[str, Any]:
    return {
        "examples": len(cases),
        "accuracy": float(cases["solved"].mean()),
        "accuracy_by_seed": cases.groupby("seed")["solved"].mean().tolist(),
        "steps": float(cases["steps"].mean()),
        "written": float(cases["written"].mean()),
    }


def _spearman(cases: pd.DataFrame) -> float | None:
    """Of depth with difficulty at the greatest length alone: across lengths, a growing cap would earn it for free."""
    longest = cases[cases["length"] == cases["length"].max()]
    if min(longest["steps"].nunique(), longest["difficulty"].nunique()) < 2:
        return None
    return float(longest["steps"].corr(longest["difficulty"], method="spearman"))


def table(cells: Sequence[Cell], records: Sequence[Record]) -> bytes:
    """A CSV file with a row for each cell, length and difficulty."""
    frames = []
    means = {"accuracy": ("solved", "mean"), "steps": ("steps", "mean"), "written": ("written", "mean")}
    for cell, record in zip(cells, records, strict=True):
        rows = (
            pd.DataFrame(record["tested"]).groupby(["length", "difficulty"]).agg(examples=("solved", "size"), **means)
        )
        own = {"name": defused(cell.name), "problem": defused(cell.problem_name), "seed": cell.seed}
        frames.append(pd.DataFrame(own | {"weights": record["weights"], **rows.reset_index().to_dict("list")}))
    text: str = pd.concat(frames).to_csv(index=False, lineterminator="\n", float_format="%.6g")
    return text.encode(errors="replace")
