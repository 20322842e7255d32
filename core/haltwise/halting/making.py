"""An objective by its name, for a training loop of one's own."""

from typing import Any

from haltwise.interfaces.objective import Objective
from haltwise.registry.registry import Registry
from haltwise_runtime.options import parse_options


def make_objective(name: str = "supervised", **options: Any) -> Objective:
    """Any that `halting.objective` can name, with the options that `halting.options` would give it."""
    cls = Registry(()).find("objective", name).load()
    objective: Objective = cls(parse_options(cls.Options, options, name))
    return objective
