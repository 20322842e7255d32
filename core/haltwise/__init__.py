"""Adaptive-depth Transformers, with halting that saves measured time.

Only the names in `__init__.pyi` are public. Each is imported on first use, so that `import haltwise` costs nothing.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
