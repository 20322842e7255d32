"""The examples that a threshold is calibrated on."""

from collections.abc import Sequence

from haltwise.data.cache import SampleCache
from haltwise.data.discovery import DataSource
from haltwise.data.problems import first_cause, reporting
from haltwise.data.splitnames import split_name
from haltwise.data.splits import CHANCE_OVERLAP, Record, fingerprints, seen_in, select_split
from haltwise.data.store import SampleStore
from haltwise.evaluation.scoring import FEW_EXAMPLES
from haltwise.inference.datasets import data_examples, unlabelled_examples
from haltwise.inference.folder import read_record
from haltwise.inference.predictor import Model
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example


def calibration_store(
    model: Model, data: DataSource, split: str | None, *, needs_labels: bool, needs_unseen: bool
) -> SampleStore:
    """The validation split, or all of new data that has no splits. It has labels if they are there, and all sound."""
    loaded, record = model._loaded, read_record(model._folder, model._stream)
    name = None if split is None else split_name(split)

    def read(*, is_labelled: bool) -> SampleStore:
        with reporting():
            examples = _select(
                data_examples(model, data) if is_labelled else unlabelled_examples(model, data),
                record,
                name,
                needs_unseen,
            )
            cache = SampleCache.of(loaded.config.data)
            return SampleStore(
                examples, loaded.modality, loaded.task, cache, channels=loaded.channels, is_labelled=is_labelled
            )

    try:
        return read(is_labelled=True)
    except _Seen:
        raise
    except HaltwiseError as error:
        store = read(is_labelled=False)
        cause = first_cause(error)
        if needs_labels:
            raise HaltwiseError(
                f"--max-drop alone needs sound labels; add --confidence 0.95, which needs none. {cause}"
            ) from error
        notice(f"going on without labels, so no quality is reported. {cause}")
        return store


class _Seen(HaltwiseError):
    pass


def _select(examples: Sequence[Example], record: Record, name: str | None, needs_unseen: bool) -> list[Example]:
    if name is None and not any(each.split for each in examples):
        chosen = _without_splits(fingerprints(examples), record, needs_unseen)
    else:
        chosen = select_split(examples, record, name or "validation")
        if name in (None, "validation") and not needs_unseen:
            chosen = _unfitted(chosen, record)
    if name == "test":
        notice("this calibrates on the test split, so figures from that split will no longer be independent.")
    if not needs_unseen:
        if name == "train":
            notice("a model is surer of its training split than of new inputs, so this threshold may not hold.")
        elif len(chosen) < FEW_EXAMPLES:
            notice(f"the threshold rests on only {len(chosen)} examples, so it may not hold.")
        return chosen
    keyed, seen = fingerprints(chosen), seen_in(record)
    if _overlaps(keyed, seen):
        raise _Seen(
            "a guarantee needs examples that neither trained nor tuned this model, but these did. "
            "Give new data, which needs no labels, or --split test."
        )
    unseen = {key: example for example, key in keyed if key not in seen}
    if len(unseen) < len(chosen):
        notice(f"{len(chosen) - len(unseen):,} inputs are repeats, or were seen in training, and are left out.")
    return list(unseen.values())


def _unfitted(validation: list[Example], record: Record) -> list[Example]:
    """`accelerate` fits its exits on a part of a validation split, if there is no train split."""
    keyed, fitted = fingerprints(validation), set(record["train"])
    if not _overlaps(keyed, fitted) or not (others := [example for example, key in keyed if key not in fitted]):
        return validation
    notice(f"{len(keyed) - len(others):,} of these {len(keyed):,} inputs trained this model, and are left out.")
    return others


def _without_splits(keyed: Sequence[tuple[Example, str]], record: Record, needs_unseen: bool) -> list[Example]:
    """All of new data. Of data that the model knows: what has been added since, and what was cut for validation."""
    validation = set(record["validation"])
    if not _overlaps(keyed, {*record["train"], *validation}):
        return [example for example, _ in keyed]
    spent = {*record["train"], *record.get("test", ()), *(validation if needs_unseen else ())}
    chosen = [example for example, key in keyed if key not in spent]
    if needs_unseen and not chosen:
        return [example for example, _ in keyed]  # To be refused.
    if not chosen:
        raise _Seen("the model was trained on these inputs. Give its validation data, or new data.")
    kind = "new" if needs_unseen else "new or in validation"
    notice(f"of these {len(keyed):,} inputs, the {len(chosen):,} that are {kind} are used.")
    return chosen


def _overlaps(keyed: Sequence[tuple[Example, str]], seen: set[str]) -> bool:
    return sum(key in seen for _, key in keyed) > CHANCE_OVERLAP * len(keyed)
