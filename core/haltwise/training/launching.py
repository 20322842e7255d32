"""Starts the processes of a run, or joins those that torchrun started.

The caller stays rank 0, so that it gets the model, the notices and the errors, in a notebook too. Lightning would run
its whole program again. torchrun's `elastic_launch` would make it an agent with every rank in a child, and would
listen on every interface even for one machine.
"""

import atexit
import ipaddress
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import cloudpickle
import torch
import torch.distributed as dist
from torch.distributed import FileStore, Store, TCPStore  # type: ignore[attr-defined]

from haltwise.config.schema import Trainer
from haltwise.inference.loaded import choose_device
from haltwise.progress import say, silence
from haltwise.training.process_group import ProcessGroup
from haltwise_runtime.errors import HaltwiseError, describe, diverted_notices

_Result = TypeVar("_Result")
_JOIN_WITHIN = timedelta(minutes=15)
# The others wait while rank 0 checks the data or chooses the threshold. One that dies is noticed at once.
_TIMEOUT = timedelta(hours=24)
_PROCESSES_A_CORE = 4
_LOST_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)|Broken pipe")


def launch(work: Callable[[ProcessGroup], _Result], options: Trainer, device: torch.device | None) -> _Result:
    """Do `work` in every process that the settings ask for, and return this one's result."""
    kind = options.accelerator if device is None else device.type
    is_cuda = kind in ("auto", "gpu", "cuda") and torch.cuda.is_available()
    backend = "cpu:gloo,cuda:nccl" if is_cuda and dist.is_nccl_available() else "gloo"  # Windows has no NCCL.
    count = _count_devices(options, device, is_cuda=is_cuda)
    if {"RANK", "LOCAL_RANK", "WORLD_SIZE"} <= os.environ.keys() and _number("WORLD_SIZE") > 1:
        return _join_torchrun(work, backend, count, options.num_nodes)
    if count * options.num_nodes == 1:
        return work(ProcessGroup())
    node = _node_rank(options.num_nodes)
    group = ProcessGroup(node * count, options.num_nodes * count, count)
    with tempfile.TemporaryDirectory(prefix="haltwise-") as scratch, _share_of_cores(count):
        rendezvous = None if options.num_nodes > 1 else str(Path(scratch, "rendezvous"))
        with _workers(work, group, backend, rendezvous, Path(scratch)) as workers:
            return join_group(work, group, backend, rendezvous, workers)


def own_device(options: Trainer, device: torch.device | None, group: ProcessGroup) -> torch.device:
    """That of this process. Only CUDA has one for each, so elsewhere, as on a Mac, several processes take the CPU."""
    place = device or choose_device("cpu" if options.accelerator == "cpu" else None)
    if place.type != "cuda":
        return place if group.size == 1 or device else torch.device("cpu")
    if place.index is not None:
        return place
    return torch.device("cuda", (listed_devices(options, group) or range(group.node_size))[group.local_rank])


def listed_devices(options: Trainer, group: ProcessGroup) -> list[int] | None:
    """If `trainer.devices` names one for each process of this node."""
    return options.devices if isinstance(options.devices, list) and len(options.devices) == group.node_size else None


def join_group(
    work: Callable[[ProcessGroup], _Result],
    group: ProcessGroup,
    backend: str,
    rendezvous: str | None,
    workers: Sequence[subprocess.Popen[bytes]] = (),
) -> _Result:
    """The processes of one machine meet through a file, and so open no port to the network."""
    _connect(group, backend, rendezvous, workers)
    try:
        return _work_in(group, work)
    finally:
        dist.destroy_process_group()


def _work_in(group: ProcessGroup, work: Callable[[ProcessGroup], _Result]) -> _Result:
    try:
        if group.is_rank_zero:
            return work(group)
        with silence(), diverted_notices():
            return work(group)
    except RuntimeError as error:
        if isinstance(error, dist.DistError) or _LOST_PEER.search(str(error)):
            raise HaltwiseError(
                "another process of this run stopped, or cannot be reached. Continue with --resume."
            ) from error
        raise


def _count_devices(options: Trainer, device: torch.device | None, *, is_cuda: bool) -> int:
    """On this node."""
    devices, cores = options.devices, os.cpu_count() or 1
    if devices in ("auto", -1):
        return torch.cuda.device_count() if is_cuda and (device is None or device.index is None) else 1
    count = devices if isinstance(devices, int) else len(devices)
    if count > 1 and device is not None and device.index is not None:
        raise HaltwiseError(f"--device {device} names one device, but trainer.devices is {devices}.")
    if count > (most := torch.cuda.device_count() if is_cuda else _PROCESSES_A_CORE * cores):
        has = f"{most} GPUs" if is_cuda else f"{cores} cores"
        raise HaltwiseError(f"trainer.devices is {devices}, but this machine has {has}.")
    return count


def _node_rank(nodes: int) -> int:
    if nodes == 1:
        return 0
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT", "NODE_RANK") if not os.environ.get(name)]:
        raise HaltwiseError(f"trainer.num_nodes is {nodes}, so each node must set {', '.join(missing)}.")
    if _number("MASTER_PORT") not in range(1, 2**16) or _number("NODE_RANK") >= nodes:
        raise HaltwiseError(f"MASTER_PORT must lie from 1 to 65535, and NODE_RANK from 0 to {nodes - 1}.")
    return _number("NODE_RANK")


def _number(variable: str) -> int:
    if not os.environ[variable].isdecimal():
        raise HaltwiseError(f"{variable} is {os.environ[variable]!r}; it must be a whole number.")
    return int(os.environ[variable])


def _join_torchrun(work: Callable[[ProcessGroup], _Result], backend: str, count: int, nodes: int) -> _Result:
    node_size = _number("LOCAL_WORLD_SIZE") if "LOCAL_WORLD_SIZE" in os.environ else count
    group = ProcessGroup(_number("RANK"), _number("WORLD_SIZE"), node_size)
    if count not in (1, node_size) or nodes not in (1, group.size // node_size) or group.size % node_size:
        raise HaltwiseError(
            f"{group.size} processes were started, {node_size} of them on this node. "
            "Start as many on each node, and leave trainer.devices and trainer.num_nodes out, or make them agree."
        )
    if not dist.is_initialized():  # The group outlives the run, since torchrun's store serves only one.
        if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
            with _interface(is_local=group.size == node_size):
                dist.init_process_group(backend, timeout=_TIMEOUT)
        else:
            _connect(group, backend, None, ())
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    return _work_in(group, work)


def _connect(
    group: ProcessGroup, backend: str, rendezvous: str | None, workers: Sequence[subprocess.Popen[bytes]]
) -> None:
    address = None if rendezvous else (os.environ["MASTER_ADDR"], _number("MASTER_PORT"))
    is_local, deadline = address is None or _is_loopback(address[0]), time.monotonic() + _JOIN_WITHIN.total_seconds()
    if address is not None:
        say(f"Waiting for {group.size} processes at {address[0]}:{address[1]}.")
    try:
        store = FileStore(rendezvous or "", group.size) if address is None else _tcp_store(group, address, is_local)
        store.set(f"here/{group.rank}", "")
        while not store.check([f"here/{rank}" for rank in range(group.size)]):
            if any(each.poll() is not None for each in workers):
                raise HaltwiseError("a process of this run ended before it began to work.")
            if time.monotonic() > deadline:
                raise HaltwiseError(f"not all {group.size} processes came within {_JOIN_WITHIN}. Check each NODE_RANK.")
            time.sleep(0.05)
        with _interface(is_local=is_local):
            dist.init_process_group(backend, store=store, rank=group.rank, world_size=group.size, timeout=_TIMEOUT)
    except (OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise HaltwiseError(f"the processes cannot meet: {cause}. Check MASTER_ADDR and MASTER_PORT.") from error


def _tcp_store(group: ProcessGroup, address: tuple[str, int], is_local: bool) -> Store:
    """Left to itself, torch listens on every interface."""
    listener = socket.create_server(address).detach() if group.is_rank_zero and is_local else None
    return TCPStore(
        *address, group.size, group.is_rank_zero, _JOIN_WITHIN, wait_for_workers=False, master_listen_fd=listener
    )


def _is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.IPv4Address(host).is_loopback
    return host == "localhost"


@contextmanager
def _interface(*, is_local: bool) -> Iterator[None]:
    """gloo, too, would listen on the network."""
    loopback = [name for _, name in socket.if_nameindex() if name in ("lo", "lo0")] if is_local else []
    if is_ours := bool(loopback) and "GLOO_SOCKET_IFNAME" not in os.environ:
        os.environ["GLOO_SOCKET_IFNAME"] = loopback[0]
    try:
        yield
    finally:
        if is_ours:
            del os.environ["GLOO_SOCKET_IFNAME"]


@contextmanager
def _share_of_cores(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(before if "OMP_NUM_THREADS" in os.environ else max(1, before // count))
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def _workers(
    work: Callable[[ProcessGroup], object], group: ProcessGroup, backend: str, rendezvous: str | None, scratch: Path
) -> Iterator[list[subprocess.Popen[bytes]]]:
    """The other processes of this node. Each ends when its standard input closes, so none outlives this one."""
    workers: list[subprocess.Popen[bytes]] = []
    if group.node_size > 1:
        try:
            (scratch / "work").write_bytes(cloudpickle.dumps((work, group, backend, rendezvous)))
        except Exception as error:
            raise HaltwiseError(
                f"the data or a plugin cannot be sent to other processes: {describe(error)}. "
                "Give the data as files, or start the program with torchrun."
            ) from error
    command = [sys.executable, "-P", "-m", "haltwise.training.worker", str(scratch / "work")]
    environment = {"OMP_NUM_THREADS": str(torch.get_num_threads()), **os.environ}
    environment["PYTHONPATH"] = os.pathsep.join(map(str, sys.path))
    try:
        for rank in map(str, range(group.rank + 1, group.rank + group.node_size)):
            child = subprocess.Popen([*command, rank], stdin=subprocess.PIPE, env=environment, start_new_session=True)
            workers.append(child)
        yield workers
    finally:
        for worker in workers:
            try:
                worker.communicate(timeout=5)
            except subprocess.TimeoutExpired:
                worker.kill()
                worker.wait()
