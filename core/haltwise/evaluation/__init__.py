"""Measuring a model: its quality, its depth and its time."""
