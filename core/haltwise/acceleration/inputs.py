"""Deals the user's inputs into those that fit the exits, those that choose a policy, and those that certify it."""

import math
import random
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from haltwise.data.splits import Record, fingerprints, seen_in
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example

_Item = TypeVar("_Item")
_FEWEST_FITTED = 32
_MOST_INPUTS = 6000
_BLOCKS = 20


class Dealt(NamedTuple, Generic[_Item]):
    fitted: _Item
    held: _Item
    certifying: _Item


_SHARES = Dealt(0.6, 0.4, 0.2)  # Certifying takes about seven passes.
_USES = Dealt("fit the exits", "choose a policy", "certify it")


class TooFew(HaltwiseError):
    pass


class Inputs:
    """The distinct examples outside any test split. Those that the model has trained on come first."""

    def __init__(self, examples: Sequence[Example], record: Record, *, fits: bool, held: int, certifying: int) -> None:
        """At least so many must be `held` out, and so many be `certifying`."""
        usable = [each for each in examples if each.split != "test"]
        if not usable:
            raise HaltwiseError("this data is all a test split, which is never read here. Give validation or train.")
        has_validation, tests = any(each.split == "validation" for each in usable), set(record.get("test", ()))
        known = seen_in(record) if certifying else {*record["train"], *record.get("inherited", ())}
        sides: dict[bool, list[Example]] = {True: [], False: []}
        for each in usable:
            sides[has_validation and each.split == "train"].append(each)
        most = max(_MOST_INPUTS, 3 * certifying)
        keyed = {
            key: (example, is_train or key in known)
            for is_train, side in sides.items()
            for example, key in fingerprints(_interleaved(evenly(side, most)))
            if key not in tests
        }
        self.keys = sorted((key for key in keyed if fits or not keyed[key][1]), key=lambda key: not keyed[key][1])
        self._given, self._is_thinned = len(usable), max(map(len, sides.values())) > most
        self.examples = [keyed[key][0] for key in self.keys]
        self._trained = sum(keyed[key][1] for key in self.keys)
        self.fewest = Dealt(_FEWEST_FITTED * fits, held, certifying)
        self._owed = max(self.fewest.fitted - self._trained, 0)  # To the fitting, by the fresh inputs.
        self._needed = needed = self._owed + held + certifying
        if (fresh := len(self.keys) - self._trained) < needed:
            uses = [f"{count:,} to {use}" for count, use in zip(self.fewest, _USES, strict=True) if count]
            parts = f" ({', '.join(uses)})" if len(uses) > 1 else ""
            others = f" that are distinct, and new to the model, among {len(usable):,}" if fresh < len(usable) else ""
            raise TooFew(
                f"this needs at least {needed:,} inputs{parts}, and there are {fresh:,}{others}. "
                "Give more: several hundred such inputs choose well."
            )

    def deal(self, most: int) -> Dealt[list[int]]:
        """About `most` of them at the most, by index. Neighbours are often alike, so whole blocks are fitted or not."""
        fewest, generator, fresh = self.fewest, random.Random(0), range(self._trained, len(self.keys))
        size = math.ceil(len(fresh) / _BLOCKS)
        blocks = [fresh[start : start + size] for start in range(0, len(fresh), size)]
        shuffled = [index for block in generator.sample(blocks, len(blocks)) for index in block]
        spare, borrowed = len(fresh) - self._needed, 0
        certifying = fewest.certifying + spare // (3 if self._owed else 2) if fewest.certifying else 0
        if self._owed:
            others = len(fresh) - certifying
            borrowed = min(max(round(_SHARES.fitted * others), self._owed), others - fewest.held)
        rest = generator.sample(shuffled[borrowed:], len(fresh) - borrowed)
        parts = [*range(self._trained), *shuffled[:borrowed]], sorted(rest[certifying:]), sorted(rest[:certifying])
        shares = _SHARES if fewest.fitted else _SHARES._replace(held=0.6)
        limits = (max(least, round(share * most)) for least, share in zip(fewest, shares, strict=True))
        dealt = Dealt(*map(evenly, parts, limits))
        if (used := sum(map(len, dealt))) < (given := self._given if self._is_thinned else len(self.keys)):
            notice(f"{used:,} of the {given:,} inputs are used, to bound the time and the memory.")
        return dealt


def _interleaved(examples: Sequence[Example]) -> list[Example]:
    """Data is often sorted by class. In this order, any stretch has a stretch of every folder or label."""
    strata = defaultdict(list)
    for each in examples:
        label = each.target if isinstance(each.target, str) else None
        strata[label or (each.source.parent if isinstance(each.source, Path) else None)].append(each)
    placed = [((rank + 0.5) / len(some), each) for some in strata.values() for rank, each in enumerate(some)]
    return [each for _, each in sorted(placed, key=lambda pair: pair[0])]


def evenly(items: Sequence[_Item], most: int) -> list[_Item]:
    return list(items) if len(items) <= most else [items[index * len(items) // most] for index in range(most)]
