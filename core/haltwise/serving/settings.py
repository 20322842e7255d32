"""The server's settings. Apart from it, so that `--help` can show the defaults without importing anything."""

import math
from dataclasses import dataclass
from typing import Literal, final

from haltwise.errors import HaltwiseError


@final
@dataclass(frozen=True, kw_only=True)
class Settings:
    host: str = "127.0.0.1"
    port: int = 8000
    batch_size: int = 32
    batching: Literal["depth", "whole"] = "depth"
    max_queue: int = 256
    max_mb: float = 16
    latency_ms: float | None = None
    min_threshold: float | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "max_queue", "max_mb", "latency_ms"):
            if (value := getattr(self, name)) is not None and not 0 < value < math.inf:
                raise HaltwiseError(f"--{name.replace('_', '-')} is {value:g}; it must be above 0.")
        if not 0 <= self.port < 2**16:
            raise HaltwiseError(f"--port is {self.port}; it must be from 0 to 65535.")
        if self.min_threshold is not None and self.latency_ms is None:
            raise HaltwiseError("--min-threshold is the floor for --latency-ms. Give that too.")
