"""Cuts the splits that the data lacks, and finds them again when the same data is given later."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from haltwise.config.schema import Data
from haltwise.data.datasets import source_of
from haltwise.data.fingerprints import fingerprint
from haltwise.data.problems import for_each
from haltwise.data.seeding import derive_seed
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example

Record = Mapping[str, Sequence[str]]
"""The fingerprints of each split, and as "inherited" of what the model that training started from had seen."""

_LARGEST_CUT = 5_000  # Enough to tell half a point; beyond it, examples are worth more in training.
CHANCE_OVERLAP = 0.1  # Independent data may repeat a few training inputs, and is still evaluated whole.


def make_splits(
    examples: Sequence[Example], options: Data, strata_of: Callable[[Sequence[Any]], Sequence[str]]
) -> tuple[dict[str, list[Example]], Record]:
    pairs = fingerprints(examples)
    examples, prints = [example for example, _ in pairs], [key for _, key in pairs]
    members: dict[str, list[int]] = {"train": [], "validation": [], "test": []}
    for index, example in enumerate(examples):
        members[example.split or "train"].append(index)
    if not members["train"]:
        found = " and ".join(name for name in members if members[name])
        raise HaltwiseError(f"the data has a {found} split, but no train split.")

    has_groups = _keeps_groups(examples, options)
    # Copies of one input stay together too, or the model would be tested on what it was trained on.
    units = [(has_groups and example.group) or prints[index] for index, example in enumerate(examples)]
    strata = strata_of([example.target for example in examples])
    total = len(members["train"])
    for name, share in (("test", options.test_share), ("validation", options.validation_share)):
        if members[name] or share == 0:
            continue
        wanted = min(max(1, round(share * total)), _LARGEST_CUT)
        cut = _cut(members["train"], units, strata, wanted, options.split_seed)
        if not cut:
            why = "speakers or subjects. Set data.group_column=none" if has_groups else "distinct examples. Add more"
            raise HaltwiseError(f"cannot cut a {name} split: there are too few {why}, or give that split yourself.")
        members[name] = sorted(cut)
        members["train"] = [index for index in members["train"] if index not in cut]
    splits = {name: [examples[index] for index in indices] for name, indices in members.items()}
    return splits, {name: [prints[index] for index in indices] for name, indices in members.items()}


def select_split(examples: Sequence[Example], record: Record, name: str | None) -> list[Example]:
    """The named split; by default the test split, or all of data that the model has not seen."""
    wanted = name or "test"
    given = {example.split for example in examples}
    if wanted != "train" and wanted in given:
        return [example for example in examples if example.split == wanted]

    pool = [example for example in examples if example.split in (None, "train")]
    pairs = fingerprints(pool)
    seen = {*record["train"], *record["validation"]}
    overlap = sum(key in seen for _, key in pairs)
    if overlap <= CHANCE_OVERLAP * len(pool):
        if wanted not in given and (given != {None} or wanted != "test"):
            has = f"has only {' and '.join(sorted(filter(None, given)))}" if any(given) else "has no splits"
            raise HaltwiseError(f"there is no {wanted} split: this data {has}. Change or leave out --split.")
        if overlap and wanted == "test":
            notice(f"{overlap:,} of these {len(pool):,} inputs were also in the model's training data.")
        return pool

    members = set(record.get(wanted, ())) - (seen if wanted == "test" else set())
    new = {key for _, key in pairs} - seen - members if wanted == "test" else set()
    chosen = [example for example, key in pairs if key in members or key in new]
    if not chosen:
        raise HaltwiseError(
            f"the model was trained or tuned on this data, and none of it is in its {wanted} split. "
            "Give other data, or choose with --split train or --split validation."
        )
    if new:
        notice(f"{overlap:,} of these {len(pool):,} inputs were used in training, and are left out.")
    return chosen


def seen_in(record: Record) -> set[str]:
    """The fingerprints of all that trained or tuned a model."""
    return {*record["train"], *record["validation"], *record.get("inherited", ())}


def fingerprints(examples: Sequence[Example]) -> list[tuple[Example, str]]:
    return for_each(examples, lambda example: fingerprint(source_of(example)), "Finding the inputs")


def _keeps_groups(examples: Sequence[Example], options: Data) -> bool:
    """Groups stay whole, unless they were only guessed and the user's own splits already share them."""
    pairs = {(example.group, example.split) for example in examples if example.group is not None}
    if len(pairs) > len({group for group, _ in pairs}) and options.group_column is None:
        notice("the given splits share speakers or subjects, so those that are cut do too. See data.group_column.")
        return False
    return bool(pairs) and options.group_column != "none"


def _cut(pool: Sequence[int], units: Sequence[str], strata: Sequence[str], wanted: int, seed: int) -> set[int]:
    """About `wanted` of `pool`, in whole units, evenly over the strata, and never the last of a stratum."""
    by_unit = defaultdict(list)
    for index in pool:
        by_unit[units[index]].append(index)
    by_strata = defaultdict(list)
    for unit in sorted(by_unit, key=lambda unit: (derive_seed(seed, unit), unit)):
        held = {strata[index] for index in by_unit[unit]}
        by_strata[held.pop() if len(held) == 1 else None].append(unit)
    # Spread each stratum's units evenly over [0, 1): any stretch from 0 then holds a fair share of all.
    queue = sorted(
        ((rank + derive_seed(seed, key) / 2**32) / len(listed), unit)
        for key, listed in by_strata.items()
        for rank, unit in enumerate(listed)
    )
    left = Counter(strata[index] for index in pool)
    cut: set[int] = set()
    for _, unit in queue:
        if len(cut) >= wanted:
            break
        takes = Counter(strata[index] for index in by_unit[unit])
        if 2 * (len(cut) + takes.total()) <= len(pool) and all(left[key] > count for key, count in takes.items()):
            left.subtract(takes)
            cut.update(by_unit[unit])
    return cut
