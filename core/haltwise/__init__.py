from haltwise.errors import HaltwiseError, Notice, notice

__all__ = ["HaltwiseError", "Notice", "notice"]
