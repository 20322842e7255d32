"""Registers the built-in objectives, stop rules and block."""

from haltwise.registry.hooks import Register, hookimpl


@hookimpl
def register_objectives(register: Register) -> None:
    register("supervised", "haltwise.halting.supervised:Supervised")
    register("cascade", "haltwise.halting.cascade:Cascade")
    register("act", "haltwise.halting.act:Act")
    register("ponder", "haltwise.halting.ponder:Ponder")
    register("reinforce", "haltwise.halting.reinforce:Reinforce")
    register("fixed", "haltwise.halting.rollouts:Fixed")


@hookimpl
def register_stop_rules(register: Register) -> None:
    register("gate", "haltwise.interfaces.network:Gated")
    register("cumulative", "haltwise.halting.rules:Cumulative")
    register("summed", "haltwise.halting.rules:Summed")
    register("confidence", "haltwise.halting.rules:Confidence")
    register("margin", "haltwise.halting.rules:Margin")
    register("redundancy", "haltwise.halting.redundancy:Redundancy")
    register("patience", "haltwise.halting.rules:Patience")
    register("change", "haltwise.halting.rules:Change")
    register("idle", "haltwise.halting.rules:Idle")
    register("outranked", "haltwise.halting.relevance:Outranked")
    register("elsewhere", "haltwise.halting.relevance:Elsewhere")


@hookimpl
def register_blocks(register: Register) -> None:
    register("transformer", "haltwise.model.block:TransformerBlock")
