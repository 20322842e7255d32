"""The server's settings. Apart from it, so that `--help` can show the defaults without importing anything."""

import math
from argparse import ArgumentParser
from dataclasses import dataclass
from typing import Literal, final

from haltwise_runtime.errors import HaltwiseError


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


def add_settings(parser: ArgumentParser) -> None:
    parser.add_argument("--port", type=int, metavar="N", help="0 takes any that is free; default: %(default)s")
    parser.add_argument("--host", metavar="ADDRESS", help="default: %(default)s, for this machine alone")
    parser.add_argument("--latency-ms", type=float, metavar="M", help="lower the threshold while the p95 is above this")
    parser.add_argument(
        "--min-threshold", type=float, metavar="T", help="but not below this; default: half the model's"
    )
    parser.add_argument("--batch-size", type=int, metavar="N", help="default: %(default)s")
    parser.add_argument("--batching", choices=["depth", "whole"], help="whole batches are not refilled; default: depth")
    parser.add_argument("--max-queue", type=int, metavar="N", help="inputs held at once; default: %(default)s")
    parser.add_argument("--max-mb", type=float, metavar="MB", help="the size of a request; default: %(default)s")
    parser.set_defaults(**vars(Settings()))
