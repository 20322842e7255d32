"""Registers the reader of tables."""

from haltwise.extension.hooks import Register, hookimpl


@hookimpl
def register_readers(register: Register) -> None:
    register("table", "haltwise.data.manifests:TableReader")
