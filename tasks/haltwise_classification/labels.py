"""Labels as users write them, and the weights of their classes."""

import ast
import contextlib
import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, final

from pydantic import ConfigDict, Field

import haltwise

_MISSING = ("nan", "null", "<na>", "#n/a", "\\n")  # As pandas, SQL and spreadsheets write an empty cell.
_LONGEST_LIST = 1_000_000
_SHOWN_CLASSES = 3
_HEAVIEST = 100.0  # A class with one example would otherwise swamp the update that it is in.


class Weighted(haltwise.Options):
    model_config = ConfigDict(coerce_numbers_to_str=True)
    class_weights: Literal["balanced"] | dict[str, Annotated[float, Field(gt=0)]] | None = None
    """In training, make rare classes count more: `balanced`, or a weight by class such as `{spam: 5}`."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """On the read-out."""


class Pooled(Weighted):
    hidden: bool | Literal["relu"] = False
    """Put a layer and a tanh before the last one, as BERT's classifiers have. DistilBERT's have `relu` in its place."""
    norm_eps: float | None = Field(default=None, gt=0)
    """If set, a layer norm with this epsilon comes first, as in timm's ViTs that pool by the mean."""


@final
class Classes:
    """The labels of the training split, in a fixed order."""

    def __init__(self, state: Mapping[str, Any]) -> None:
        self.labels: list[str] = state["labels"]
        self.counts: list[int] = state.get("counts", [])
        self._ids = {label: index for index, label in enumerate(self.labels)}

    @staticmethod
    def fit(counts: Mapping[str, int]) -> dict[str, Any]:
        labels = sorted(counts)
        plain = {label: unicodedata.normalize("NFKC", label).casefold().rstrip(".") or label for label in labels}
        folded = {spelling: label for label, spelling in plain.items()}
        if twin := next((label for label in labels if folded[plain[label]] != label), None):
            haltwise.notice(
                f"{twin!r} and {folded[plain[twin]]!r} differ only in case, width or a full stop, and stay two classes."
            )
        numbers: dict[float | str, str] = {}
        for label in labels:
            number = {"true": "1", "false": "0"}.get(label.lower(), label).replace(",", ".")
            is_number = re.fullmatch(r"[+-]?\d{1,15}(\.\d+)?", number)
            if (twin := numbers.setdefault(float(number) if is_number else label, label)) != label:
                haltwise.notice(f"{twin!r} and {label!r} are one number spelt two ways, and stay two classes.")
                break
        is_lone_negative = {"0", "1", "2"} <= counts.keys() and "-2" not in counts  # As -1 marks a row with no label.
        if missing := next((each for each in labels if each.casefold() in (*_MISSING, "-1" * is_lone_negative)), None):
            haltwise.notice(
                f"{missing!r} is a class, with {counts[missing]:,} examples. If it means none, remove them."
            )
        return {"labels": labels, "counts": [counts[label] for label in labels]}

    @staticmethod
    def adopt(ours: Mapping[str, Any], theirs: Mapping[str, Any]) -> dict[str, Any] | None:
        """The same labels in another order."""
        if sorted(theirs["labels"]) != ours["labels"]:
            return None
        counts = dict(zip(ours["labels"], ours["counts"], strict=True))
        return {**ours, "labels": theirs["labels"], "counts": [counts[label] for label in theirs["labels"]]}

    def id(self, label: str) -> int:
        if label not in self._ids:
            shown = sorted(self.labels, key=lambda each: label.casefold() not in each.casefold())[:_SHOWN_CLASSES]
            more = f" and {len(self.labels) - len(shown):,} more" * (len(shown) < len(self.labels))
            raise haltwise.HaltwiseError(
                f"the class {label!r} is not in the training split: the model knows {', '.join(map(repr, shown))}"
                f"{more}. Correct it, or train with examples of it."
            )
        return self._ids[label]

    def weights(self, options: Weighted, balanced: Iterable[float] | None = None) -> list[float] | None:
        """By default `balanced` gives every class the same total. Their mean over the examples stays 1."""
        if options.class_weights is None:
            return None
        if options.class_weights == "balanced":
            even = (sum(self.counts) / len(self.counts) / count for count in self.counts)
            return [min(weight, _HEAVIEST) for weight in balanced or even]
        given = {as_label(label): weight for label, weight in options.class_weights.items()}
        if unknown := sorted(given.keys() - self._ids.keys()):
            raise haltwise.HaltwiseError(
                f"task.class_weights names {unknown[0]!r}, which is no class. Quote names that look like numbers. "
                f"The classes are {', '.join(self.labels[:20])}{' and more' * (len(self.labels) > 20)}."
            )
        return [given.get(label, 1.0) for label in self.labels]


def as_label(target: object) -> str:
    """The user's own string. Only Unicode's two spellings of one letter are made alike."""
    if isinstance(target, str):
        return unicodedata.normalize("NFC", target)
    if isinstance(target, int):
        return str(target)
    if isinstance(target, float) and target.is_integer():
        return str(int(target))
    kinds = {list: "a list", dict: "an object", float: "a fraction or NaN", type(None): "empty"}
    kind = kinds.get(type(target), f"of type {type(target).__name__}")
    raise haltwise.HaltwiseError(f"a label must be one string or whole number, but one is {kind}.")


def as_list(target: Any) -> list[Any] | None:
    """A list, or a cell that spells one as JSON, Python or NumPy does. Else `None`."""
    if isinstance(target, list | tuple | set | frozenset):
        return list(target)
    if isinstance(target, str) and len(target) > _LONGEST_LIST:
        raise haltwise.HaltwiseError(f"this list of labels is over the limit of {_LONGEST_LIST:,} characters.")
    return haltwise.read_list(target) if isinstance(target, str) else None


def as_mapping(target: Any) -> Mapping[Any, Any] | None:
    """A dict, or a cell that spells one as JSON or Python does. Else `None`."""
    if isinstance(target, str) and target.startswith("{") and ":" in target and len(target) <= _LONGEST_LIST:
        for parse in (json.loads, ast.literal_eval):
            with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return parsed if isinstance(parsed := parse(target), dict) else None
    return target if isinstance(target, Mapping) else None


def rarest(labels_of: Callable[[Any], Iterable[str]], targets: Iterable[Any]) -> list[str]:
    """Each example's rarest label. A split that is cut evenly over these leaves every class in training."""
    sets = []
    for target in targets:
        try:
            sets.append(sorted(set(labels_of(target))))
        except haltwise.HaltwiseError:  # It is reported later, with its place.
            sets.append([])
    examples = Counter(label for labels in sets for label in labels)
    return [min(labels, key=examples.__getitem__, default="") for labels in sets]
