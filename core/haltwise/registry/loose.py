"""Imports a lone .py file under a name that holds its path.

A data-loader worker that is spawned, not forked, unpickles classes by their module's name. Importing that name first
imports this module, whose finder then knows where the file is.
"""

import importlib
import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from types import CodeType, ModuleType

__path__: list[str] = []  # Makes this a package, so that the files can be its modules.


class _Loader(SourceFileLoader):
    """Keeps no bytecode, which would hide an edit made within the same second."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return self.source_to_code(self.source, self.path)


class _Finder:
    @staticmethod
    def find_spec(fullname: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, name = fullname.rpartition(".")
        if parent != __name__:
            return None
        file = os.fsdecode(bytes.fromhex(name))
        return spec_from_file_location(fullname, file, loader=_Loader(fullname, file))


sys.meta_path.append(_Finder)


def import_file(path: Path) -> ModuleType:
    """The file as it is now. It is run again only if it has changed."""
    name = f"{__name__}.{bytes(path).hex()}"
    if getattr(getattr(sys.modules.get(name), "__loader__", None), "source", None) != path.read_bytes():
        sys.modules.pop(name, None)
    return importlib.import_module(name)
