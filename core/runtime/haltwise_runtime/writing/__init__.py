"""A second stack, which writes an answer token by token while it attends to the core's read-out."""
