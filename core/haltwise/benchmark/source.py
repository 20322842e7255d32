"""The row of the pretrained model that ours was converted from, run in its own library."""

from collections.abc import Callable, Sequence
from typing import Any

from haltwise.analysis.scoring import interval, paired_interval
from haltwise.analysis.timing import batches_of
from haltwise.data.datasets import source_of
from haltwise.data.store import SampleStore
from haltwise.deploy.bundle import Bundle
from haltwise.deploy.conversion import original
from haltwise.deploy.depths import Outcome
from haltwise.deploy.predictor import BATCH_SIZE
from haltwise.errors import HaltwiseError, diverted_notices, notice
from haltwise.extension.family import Outputs
from haltwise.progress import tracked

Original = Callable[[Sequence[Any]], Outputs]


def load_source(bundle: Bundle) -> Original | None:
    try:
        return original(bundle) if bundle.source else None
    except HaltwiseError as error:
        notice(f"the row of the source is left out: {error}")
        return None


def source_quality(source: Original, bundle: Bundle, store: SampleStore, full: Sequence[Outcome]) -> dict[str, Any]:
    """It has none unless its own head answers this task. Its time does not depend on its weights."""
    found: dict[int, Outcome] = {}
    unscored: dict[str, Any] = {"metrics": {}, "interval": None, "difference": None}
    if not (bundle.source and bundle.source["has_head"]):
        return unscored
    for batch in tracked(batches_of(store, range(len(store)), BATCH_SIZE), "Scoring the source"):
        with diverted_notices():
            answers = source([store.modality.decode(source_of(store.examples[index])) for index in batch]).answers
        if not answers:
            return unscored
        found |= {index: Outcome(dict(answer), [], [], None) for index, answer in zip(batch, answers, strict=True)}
    task, outcomes = bundle.task, [found[index] for index in range(len(store))]
    return {
        "metrics": task.metrics([each.answer for each in outcomes], store.targets),
        "interval": interval(task, outcomes, store.targets),
        "difference": paired_interval(task, outcomes, full, store.targets),
    }
