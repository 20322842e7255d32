"""The runtime's errors, under the names by which a filter of warnings may know them."""

from haltwise_runtime.errors import HaltwiseError, Notice, notice

__all__ = ["HaltwiseError", "Notice", "notice"]
