"""Compares JSON whose numbers may differ by rounding."""

import pytest


def approximately(value, tolerance=2e-3, relative=2e-3):
    if isinstance(value, dict):
        return {key: approximately(each, tolerance, relative) for key, each in value.items()}
    if isinstance(value, list):
        return [approximately(each, tolerance, relative) for each in value]
    return pytest.approx(value, abs=tolerance, rel=relative) if isinstance(value, float) else value
