"""What people call their splits, and the groups that a split must keep whole."""

from collections.abc import Mapping
from types import MappingProxyType

from haltwise.errors import HaltwiseError, suggest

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
