"""Examples from a torch Dataset, which keeps its inputs until they are asked for."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, final

from torch.utils.data import IterableDataset

from haltwise.data.examples import Example
from haltwise.data.seeding import borrowed_generators, reseed
from haltwise.errors import HaltwiseError
from haltwise.progress import tracked

_TARGET_KEYS = ("label", "target")


@final
@dataclass(frozen=True, slots=True)
class _Item:
    dataset: Any
    index: int

    def pair(self) -> tuple[Any, Any]:
        # Seeded, so that a dataset with random transforms is the same data each time it is given.
        with borrowed_generators():
            reseed("item", self.index)
            return _pair(self.dataset[self.index], self.index)


def source_of(example: Example) -> Any:
    """What the modality reads for this example."""
    return example.source.pair()[0] if isinstance(example.source, _Item) else example.source


def dataset_examples(dataset: Any) -> list[Example]:
    """Integer targets are named by the dataset's `classes`, where it has them, as torchvision's do."""
    if isinstance(dataset, IterableDataset):
        dataset = list(dataset)  # Splits and shuffling need to reach any item.
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or len(dataset) == 0:
        raise HaltwiseError(
            f"data must be a path, or a Dataset with at least one (input, target) item; got {type(dataset).__name__}."
        )
    classes = _classes(dataset)
    examples = []
    for index in tracked(range(len(dataset)), "Listing the dataset"):
        item = _Item(dataset, index)
        target = item.pair()[1]
        target = target.tolist() if hasattr(target, "tolist") else target
        if isinstance(target, int) and 0 <= target < len(classes):
            target = classes[target]
        examples.append(Example(item, target, f"item {index} of the dataset"))
    return examples


def _classes(dataset: Any) -> Sequence[Any]:
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # Look through a Subset.
        dataset = dataset.dataset
    return list(getattr(dataset, "classes", ()))


def _pair(item: object, index: int) -> tuple[Any, Any]:
    if isinstance(item, Mapping) and len(item) == 2:
        for key in _TARGET_KEYS:
            if key in item:
                return next(value for name, value in item.items() if name != key), item[key]
    if isinstance(item, tuple | list) and len(item) == 2:
        return item[0], item[1]
    raise HaltwiseError(
        f"item {index} of the dataset is a {type(item).__name__}; it must be an (input, target) pair, "
        "or a dict of an input and a 'label'."
    )
