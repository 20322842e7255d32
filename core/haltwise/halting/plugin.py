"""Registers the built-in objectives, stop rules and block."""

from haltwise.extension.hooks import Register, hookimpl


@hookimpl
def register_objectives(register: Register) -> None:
    register("supervised", "haltwise.halting.supervised:Supervised")
    register("fixed", "haltwise.halting.fixed:Fixed")


@hookimpl
def register_stop_rules(register: Register) -> None:
    register("gate", "haltwise.halting.rules:Gated")


@hookimpl
def register_blocks(register: Register) -> None:
    register("transformer", "haltwise.model.transformer:TransformerBlock")
