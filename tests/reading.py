"""Data as the readers give it, with no model built."""

import functools
import warnings
from dataclasses import replace

from haltwise import Notice
from haltwise.config.schema import Data
from haltwise.data.discovery import find_examples, iter_examples, read_request
from haltwise.registry.registry import Registry

registry = functools.cache(Registry)


def request(task="classification", modality="text", **options):
    classes = registry().find("task", task).load(), [registry().find("modality", modality).load()]
    return read_request(Data(**options), *classes)


def read(data, task="classification", modality="text", **options):
    """The examples, and the notices."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", Notice)
        examples = find_examples(data, request(task, modality, **options), registry(), Data(**options))
    return examples, [str(each.message) for each in caught if each.category is Notice]


def pairs(data, *kinds, **options):
    """Of data that must read with no notice."""
    examples, notices = read(data, *kinds, **options)
    assert notices == []
    return [(each.source, each.target) for each in examples]


def inputs(data, task="classification", modality="text"):
    """As `predict --from` reads them."""
    asked = replace(request(task, modality), needs_targets=False, is_training=False, keeps_empty_rows=True)
    return iter_examples(data, asked, registry(), Data())
