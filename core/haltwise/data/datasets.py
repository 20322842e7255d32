"""Examples from a torch Dataset, which keeps its inputs until they are asked for."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

from torch.utils.data import IterableDataset

from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.interfaces.reader import ReadRequest
from haltwise.progress import tracked
from haltwise_runtime.errors import HaltwiseError, notice
from haltwise_runtime.examples import Example

TARGET_KEYS = ("label", "target", "labels", "tags")


@final
@dataclass(frozen=True, slots=True)
class _Item:
    dataset: Any
    index: int
    has_mask: bool

    def parts(self) -> tuple[Any, Any, Any]:
        # Seeded, so that a dataset with random transforms is the same data each time it is given.
        with borrowed_generators():
            reseed("item", self.index)
            return _parts(self.dataset[self.index], self.index, has_mask=self.has_mask)


def source_of(example: Example) -> Any:
    """What the modality reads for this example."""
    return example.source.parts()[0] if isinstance(example.source, _Item) else example.source


class Sources(Sequence[Any]):
    """The examples' sources, each fetched only when it is asked for."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self._examples = examples

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, index: Any) -> Any:
        return Sources(self._examples[index]) if isinstance(index, slice) else source_of(self._examples[index])


def dataset_examples(dataset: Any, request: ReadRequest) -> list[Example]:
    """Integer targets are named by the dataset's `classes`, where it has them, as torchvision's do."""
    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)  # Splits and shuffling need to reach any item.
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or len(dataset) == 0:
        raise HaltwiseError(
            f"data must be a path, or a Dataset with at least one (input, target) item; got {type(dataset).__name__}."
        )
    classes = check_class_names(_classes(dataset))
    examples = []
    for index in tracked(range(len(dataset)), "Listing the dataset"):
        item = _Item(dataset, index, request.target_kind == "pixel_classes")
        _, target, group = item.parts()
        if item.has_mask:  # As a list, it would take eight bytes a pixel.
            target = {"mask": target, "labels": classes}
        target, group = (each.tolist() if hasattr(each, "tolist") else each for each in (target, group))
        group = None if group is None or request.group_column == "none" else str(group)
        where = f"item {index} of the dataset"
        examples.append(Example(item, named_labels(target, classes, request), where, group=group))
    return examples


def named_labels(target: Any, classes: Sequence[Any], request: ReadRequest) -> Any:
    """With the names of `classes` for class numbers, or for the places in a row of flags."""
    if isinstance(target, list) and classes:
        is_flags = len(target) == len(classes) and all(each in (0, 1) for each in target)
        if is_flags and request.takes_flags:
            return dict(zip(classes, target, strict=True))
        if is_flags and sum(target) == 1 and not request.labels_places:
            return classes[target.index(1)]
        return [named_labels(each, classes, request) for each in target]
    if classes and isinstance(target, int | float) and target >= len(classes):
        notice(f"`classes` names the labels 0 to {len(classes) - 1}, and others stay numbers. Do yours count from 1?")
    return classes[int(target)] if isinstance(target, int | float) and target in range(len(classes)) else target


def check_class_names(names: list[Any]) -> list[Any]:
    if twice := [name for name, count in Counter(map(str, names)).items() if count > 1]:
        notice(f"{len(twice)} class name(s), such as {twice[0]!r}, are given twice, which merges classes. Rename them.")
    return names


def _classes(dataset: Any) -> list[Any]:
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # Look through a Subset.
        dataset = dataset.dataset
    return list(getattr(dataset, "classes", ()))


def _parts(item: object, index: int, *, has_mask: bool) -> tuple[Any, Any, Any]:
    """The input, the target and the group."""
    if isinstance(item, Mapping):
        inputs = {name: value for name, value in item.items() if name not in (*TARGET_KEYS, "group")}
        targets = [item[name] for name in TARGET_KEYS if name in item]
        if not targets and has_mask and "mask" in inputs:
            targets = [inputs.pop("mask")]
        if inputs and len(targets) == 1:  # Several inputs are the parts of a fused one.
            return inputs if len(inputs) > 1 else next(iter(inputs.values())), targets[0], item.get("group")
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1], None
    raise HaltwiseError(
        f"item {index} of the dataset is a {type(item).__name__}; it must be an (input, target) pair, "
        "or a dict of an input, a 'label' and perhaps a 'group'."
    )
