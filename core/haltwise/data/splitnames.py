"""What people call their splits and shards, and the groups that a split must keep whole."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

from haltwise_runtime.errors import HaltwiseError, suggest

SPLIT_COLUMN = "split"
GROUP_NAMES = ("speaker", "speaker_id", "subject_id", "patient", "patient_id", "client_id", "group_id")
SPLIT_NAMES: Mapping[str, str] = MappingProxyType(
    {
        **dict.fromkeys(("train", "training"), "train"),
        **dict.fromkeys(("validation", "valid", "val", "dev"), "validation"),
        **dict.fromkeys(("test", "testing"), "test"),
    }
)


def split_name(name: str) -> str:
    """The usual names of a split, as one of train, validation and test."""
    if name.lower() not in SPLIT_NAMES:
        raise HaltwiseError(f"unknown split {name!r}. {suggest(name, set(SPLIT_NAMES.values()))}")
    return SPLIT_NAMES[name.lower()]


def split_of(path: Path) -> str | None:
    """The split in a name such as `train`, `reviews_train.csv.gz`, `eng.train` or `a-train-00000-of-00002.parquet`."""
    name = re.sub(r"-\d+-of-\d+[-\w]*|(\.(tar|gz|gzip|bz2|xz|zip))+$", "", path.name.lower())
    words = re.split(r"[-_. ]", name if path.is_dir() or Path(name).suffix[1:] in SPLIT_NAMES else Path(name).stem)
    names = {SPLIT_NAMES[word] for word in (words[0], words[-1]) if word in SPLIT_NAMES}
    return names.pop() if len(names) == 1 else None


def are_shards(paths: Sequence[Path]) -> bool:
    """Whether their names differ only in running numbers, or in those and a hash. Sizes and years do not run."""
    number = r"(?<![a-z\d])(?:part|shard|chunk|batch)?(\d+)(?:-of-\d+)?(?:-[\da-f-]{16,})?"
    found = [re.split(number, each.name, maxsplit=1) for each in paths]
    is_alike = len({tuple(each[::2]) for each in found}) == 1
    return is_alike and (len(paths) == 1 or any(int(each[1]) < 2 for each in found if each[1:]))


def visible(folder: Path) -> list[Path]:
    """What a folder holds, in order, without hidden files, the leavings of tools and notes for people."""
    notes = r"\.|_success$|__macosx$|(readme|licen[cs]e|dataset[-_](infos?|dict|metadata))(\.\w+)?$"
    return [each for each in sorted(folder.iterdir()) if not re.match(notes, each.name, re.IGNORECASE)]
