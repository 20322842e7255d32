"""Where a model goes wrong: a page of figures by class, confusions or curves, and the worst examples."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from haltwise.data.store import SampleStore
from haltwise.inference.loaded import LoadedModel
from haltwise.report.exhibits import exhibit, label_panels
from haltwise.report.style import BLUE, as_image, new_chart, render, shortened
from haltwise.report.tracefile import Exhibit
from haltwise_runtime.errors import optional
from haltwise_runtime.policy import Outcome

_WORST = 12
_MATRIX_CLASSES, _CURVES, _LISTED_CONFUSIONS = 20, 24, 15
_LONGEST_LABEL = 1500
_Confusions = Mapping[tuple[str, str], int]


def section(loaded: LoadedModel, store: SampleStore, outcomes: Sequence[Outcome], cap: int) -> dict[str, Any]:
    """What the page shows of one model, or of one of its streams."""
    task, answers = loaded.task, [each.answer for each in outcomes]
    confusions, counts = task.confusion_counts(answers, store.targets), Counter[str]()
    for target in store.targets:
        counts.update(task.count(target))
    by_class = _rates(confusions)
    for key, value in task.metrics(answers, store.targets).items():
        if (parts := key.partition("/"))[1]:
            by_class.setdefault(parts[2], {})[parts[0]] = value
    columns = list(dict.fromkeys(name for figures in by_class.values() for name in figures))
    order = task.metric if task.metric in columns else columns[-1] if columns else ""
    labels = sorted(by_class, key=lambda label: by_class[label].get(order, math.inf))
    curves = task.precision_curves(answers, store.targets)
    mistaken = sorted(((count, *pair) for pair, count in confusions.items() if pair[0] != pair[1]), reverse=True)
    return {
        "counted": "Labelled" if task.counted.startswith("classes") else task.counted.capitalize(),
        "unit": "Pixels" if task._has_masks else "Times",
        "columns": columns,
        "classes": [(label, counts.get(label), by_class[label]) for label in labels],
        "matrix": as_image(_matrix(confusions, labels)) if confusions else None,
        "mistaken": mistaken[:_LISTED_CONFUSIONS],
        "curves": {each: as_image(_curve(each, curves[each])) for each in labels[:_CURVES] if each in curves},
        "worst": _worst(loaded, store, outcomes),
        "cap": cap,
    }


def page(reports: Mapping[str, Mapping[str, Any]], sections: Sequence[Mapping[str, Any]]) -> bytes:
    """`reports` are what `evaluate` returns for each stream."""
    streams = [{"name": name, **report, **each} for (name, report), each in zip(reports.items(), sections, strict=True)]
    return render("errors.html", streams=streams)


def _rates(confusions: _Confusions) -> dict[str, dict[str, float]]:
    true, given = Counter[str](), Counter[str]()
    for (label, answer), count in confusions.items():
        true[label] += count
        given[answer] += count
    rates = {}
    for label in true | given:
        hits, totals = confusions.get((label, label), 0), {"precision": given[label], "recall": true[label]}
        totals["f1"] = given[label] + true[label]
        rates[label] = {name: hits * (1 + (name == "f1")) / total for name, total in totals.items() if total}
    return rates


def _matrix(confusions: _Confusions, worst_first: Sequence[str]) -> Figure:
    """Of many classes, the worst, with a last column for all other answers."""
    totals = Counter[str]()
    for (label, _), count in confusions.items():
        totals[label] += count
    seen = {each for pair in confusions for each in pair}
    labels = sorted([each for each in worst_first if each in seen][:_MATRIX_CLASSES])
    counts = np.array([[confusions.get((row, column), 0) for column in labels] for row in labels])
    sizes, names = np.array([totals[each] for each in labels]), [shortened(each, 22) for each in labels]
    if has_others := len(labels) < len(seen):
        counts = np.c_[counts, sizes - counts.sum(axis=1)]
    side, shares = max(4.0, 2.2 + 0.32 * len(labels)), counts / sizes.clip(min=1)[:, None]
    axes = (figure := Figure(figsize=(side, side), dpi=130, layout="constrained")).subplots()
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(counts.shape[1]), names + ["(others)"] * has_others, rotation=90, parse_math=False)
    axes.set_yticks(range(len(labels)), names, parse_math=False)
    axes.set(xlabel="answer", ylabel="label")
    for row, column in np.argwhere(counts):
        text = f"{shares[row, column]:.0%}" if counts.max() > 999 else str(counts[row, column])
        ink = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, text, ha="center", va="center", color=ink, fontsize=8)
    return figure


def _curve(label: str, precisions: Sequence[float]) -> Figure:
    figure, axes = new_chart(label, "recall", "precision", height=2.6)
    axes.plot(np.linspace(0, 1, len(precisions)), precisions, color=BLUE, drawstyle="steps-pre")
    axes.set(xlim=(0, 1.01), ylim=(0, 1.03))
    return figure


def _worst(
    loaded: LoadedModel,
    store: SampleStore,
    outcomes: Sequence[Outcome],
) -> list[Exhibit]:
    """Of those that are not right, those with the highest loss."""
    task, exhibits = loaded.task, []
    verdicts = list(map(task.is_correct, (each.answer for each in outcomes), store.targets))
    wrong = [index for index, verdict in enumerate(verdicts) if not verdict]
    for index in sorted(wrong, key=lambda index: -(outcomes[index].loss or 0))[:_WORST]:
        example, wanted = store.examples[index], task.as_answer(store.targets[index])
        fields: Any = {"kind": "given", "label": task.caption(wanted)[:_LONGEST_LABEL], "correct": verdicts[index]}
        shown = exhibit(loaded, example, store[index], outcomes[index], **fields)
        with optional("the picture of a label"):
            shown = shown.model_copy(update={"panels": [*shown.panels, *label_panels(loaded, example, wanted)]})
        exhibits.append(shown)
    return exhibits
