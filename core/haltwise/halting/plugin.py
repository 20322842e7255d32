"""Registers the built-in objectives."""

from haltwise.extension.hooks import Register, hookimpl


@hookimpl
def register_objectives(register: Register) -> None:
    register("supervised", "haltwise.halting.supervised:Supervised")
    register("fixed", "haltwise.halting.fixed:Fixed")
