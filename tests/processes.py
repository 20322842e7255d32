"""Runs haltwise in processes of its own, to be killed, signalled or joined."""

import functools
import io
import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager

import torch

HALTWISE = [sys.executable, "-P", "-m", "haltwise"]


def flags(overrides):
    return [f"{key}={'null' if value is None else value}" for key, value in overrides.items()]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def running(command, environment=(), **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True, **options}
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **dict(environment)}
    with subprocess.Popen(list(map(str, command)), env=environment, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            if process.poll() is None:
                os.killpg(process.pid, 9)


def finished(process, status=0):
    out, errors = process.communicate(timeout=280)
    assert process.returncode == status, errors
    return out, errors


def wait_for(condition, process=None, seconds=180):
    deadline = time.monotonic() + seconds
    while not condition():
        assert process is None or process.poll() is None, process.communicate()[1]
        assert time.monotonic() < deadline
        time.sleep(0.1)


def saved_updates(folder):
    """How far the checkpoint in a folder has come; -1 without one."""
    try:
        return _updates_in((folder / "checkpoint.pt").read_bytes())
    except FileNotFoundError:
        return -1


@functools.lru_cache(maxsize=1)  # It is polled, and loading would take a core from the process that is watched.
def _updates_in(checkpoint):
    return torch.load(io.BytesIO(checkpoint), weights_only=True)["position"]["updates"]
