"""Keeps decoded samples: a few in memory, and more in a temporary file, so that memory does not grow with the data."""

import io
import os
import pickle
import shutil
import sys
import tempfile
import weakref
from typing import IO, Any, final

import torch
from torch import Tensor

from haltwise.config.schema import Data
from haltwise.interfaces.samples import Sample

CacheEntry = Sample | tuple[int, int]  # The sample itself, or its offset and size in the file.
_SAMPLE_OVERHEAD_BYTES = 1500  # The Python and tensor objects around a sample's numbers.


@final
class SampleCache:
    """An epoch visits everything once, so evicting would gain nothing: what does not fit is not kept."""

    def __init__(self, memory_bytes: int = 0, disk_bytes: int = 0) -> None:
        self._memory_bytes, self._disk_bytes = memory_bytes, disk_bytes if hasattr(os, "pread") else 0
        self._file: IO[bytes] | None = None
        self._written = 0

    @classmethod
    def of(cls, options: Data) -> "SampleCache":
        return cls(options.cache_mb << 20, options.disk_cache_mb << 20)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        """A worker that is spawned, not forked, has no way to the file."""
        return SampleCache, ()

    def put(self, sample: Sample) -> CacheEntry | None:
        held = (
            tensor
            for each in (sample, *sample.parts)
            for tensor in (each.values, each.segments.ids, each.segments.places)
        )
        size = _SAMPLE_OVERHEAD_BYTES + sum(tensor.untyped_storage().nbytes() for tensor in held)
        if wording := sample.segments.wording:
            size += sys.getsizeof(wording.text) + sum(map(sys.getsizeof, wording.pieces or ()))
        if size <= self._memory_bytes:
            self._memory_bytes -= size
            return sample
        try:
            return self._write(sample) if self._written < self._disk_bytes else None
        except OSError:  # A full disk costs only speed.
            self._disk_bytes = 0
            return None

    def get(self, entry: CacheEntry | None) -> Sample | None:
        if not isinstance(entry, tuple):
            return entry
        if self._file is None:
            return None
        # The file has no name, so only this process wrote it. `pread` moves no position that forked workers share.
        sample: Sample = pickle.loads(os.pread(self._file.fileno(), entry[1], entry[0]))
        return sample

    def _write(self, sample: Sample) -> CacheEntry | None:
        if self._file is None:
            self._disk_bytes = min(self._disk_bytes, shutil.disk_usage(tempfile.gettempdir()).free // 4)
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        entry = self._written, len(content := pickled(sample))
        if os.pwrite(self._file.fileno(), content, entry[0]) < entry[1]:
            return None
        self._written += entry[1]
        return entry


def pickled(value: object) -> bytes:
    _Pickler(buffer := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


@final
class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Through NumPy, a small tensor is read many times faster, and a view does not bring its whole storage."""
        if type(value) is Tensor and value.dtype != torch.bfloat16:
            return _tensor, (value.numpy(force=True),)
        return NotImplemented


def _tensor(array: Any) -> Tensor:
    return torch.from_numpy(array)
