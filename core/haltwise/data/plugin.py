"""Registers the readers of tables and of arrays."""

from haltwise.extension.hooks import Register, hookimpl


@hookimpl
def register_readers(register: Register) -> None:
    register("table", "haltwise.data.manifests:TableReader")
    register("arrays", "haltwise.data.arrays:ArrayReader")
