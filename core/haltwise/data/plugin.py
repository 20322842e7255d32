"""Registers the readers of tables and of arrays."""

from haltwise.registry.hooks import Register, hookimpl


@hookimpl
def register_readers(register: Register) -> None:
    register("table", "haltwise.data.formats.manifests:TableReader")
    register("arrays", "haltwise.data.formats.arrays:ArrayReader")
