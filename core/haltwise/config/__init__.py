"""Configs: what may be set, and where settings come from."""
