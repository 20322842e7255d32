"""Runs what `haltwise export` wrote, with NumPy and ONNX Runtime, and without torch.

Only the names in `__init__.pyi` are public. Each is imported on first use.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
