"""Probes: grids of small experiments on generated problems."""
