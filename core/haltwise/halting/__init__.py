"""How a model learns when to stop, and how its threshold is chosen."""
