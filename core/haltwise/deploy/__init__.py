"""Holds the one module that stored MLflow models name."""
