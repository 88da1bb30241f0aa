"""The process group: this rank's device, and its collectives with the other ranks."""

import gc
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.nn  # imported later, its default arguments would keep the group alive
from numpy.typing import NDArray

from common import machine, watchdog
from common.distributed import accelerators, loopback
from common.distributed.cluster import find_route
from common.errors import RunError, UsageError
from common.logging import Log, silence_output
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import device as devices
from pytorch_fixres_npu.distributed import launch
from pytorch_fixres_npu.distributed.device import Device

_DEFAULT_PORT = "29688"  # the port's


@dataclass(frozen=True)
class ProcessGroup:
    device: Device
    rank: int = 0
    size: int = 1
    neighbours: int = 1  # ranks that share this machine's cores
    warnings: tuple[str, ...] = ()

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def device_name(self) -> str:
        return self.device.name

    @property
    def cores(self) -> int:
        return max(1, machine.count_cores() // self.neighbours)

    def all_reduce_sum(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return the sum over all ranks. Every rank must call it."""
        if self.size == 1:
            return values.astype(np.float64)
        kind = torch.float32 if self.device.kind == "npu" else torch.float64  # HCCL has no double
        total = torch.tensor(values, dtype=kind).to(self.device.place)
        dist.all_reduce(total)
        return total.cpu().double().numpy()

    def barrier(self) -> None:
        self.all_reduce_sum(np.zeros(1))

    def info(self, text: str) -> None:
        Log(active=self.is_main).info(text)


def _position(config: Config) -> tuple[int, int, int, int]:
    """Rank, size, local rank, and ranks on this machine."""
    if launch.is_launched():
        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if config.num_tasks not in (None, size):
            raise UsageError(f"--num-tasks is {config.num_tasks}, but {size} ranks were launched.")
        local_rank = int(os.environ.get("LOCAL_RANK", config.local_rank))
        return rank, size, local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    size = config.num_tasks or 1
    if config.global_rank and not config.num_tasks:
        raise UsageError("--global-rank needs --num-tasks, the number of ranks.")
    rank = (config.global_rank or config.local_rank) if size > 1 else 0
    is_one_machine = _address(config)[0] in ("127.0.0.1", "localhost")
    return rank, size, config.local_rank, size if is_one_machine else min(size, 8)


def _address(config: Config) -> tuple[str, int]:
    host, _, port = (config.addr or os.environ.get("MASTER_ADDR", "127.0.0.1")).partition(":")
    port = port or os.environ.get("MASTER_PORT", _DEFAULT_PORT)
    if not (port.isdecimal() and 0 < int(port) < 65536):
        raise UsageError(f"--addr is HOST or HOST:PORT, not {host}:{port}.")
    return host, int(port)


def _wait(condition: Callable[[], object], config: Config, what: str) -> None:
    """Polls in Python, where Ctrl-C is heard."""
    deadline = time.monotonic() + config.rank_timeout
    while not condition():
        if time.monotonic() > deadline:
            raise RunError(
                f"{what} within {config.rank_timeout:g} s (--rank-timeout). Start each of the "
                f"{config.num_tasks} ranks once, with its own --global-rank and the same --addr."
            )
        time.sleep(0.1)


def _rendezvous_by_hand(config: Config, group: ProcessGroup) -> dist.Store:
    host, port = _address(config)
    options: dict[str, Any] = {"timeout": timedelta(seconds=config.rank_timeout)}
    try:
        host = socket.gethostbyname(host)
        if group.is_main:  # bound here, since the store would listen on every interface
            options["master_listen_fd"] = socket.create_server((host, port)).detach()
    except OSError as error:
        raise UsageError(
            f"rank {group.rank} cannot use {host}:{port} ({error.strerror}). Check --addr, and "
            "that no other process has --global-rank 0."
        ) from error
    os.environ.setdefault("GLOO_SOCKET_IFNAME", find_route(host)[1])

    def is_listening() -> bool:
        with socket.socket() as probe:
            probe.settimeout(1)
            return probe.connect_ex((host, port)) == 0

    _wait(
        lambda: group.is_main or is_listening(), config, f"rank 0 did not listen at {host}:{port}"
    )
    store = dist.TCPStore(host, port, None, group.is_main, wait_for_workers=False, **options)
    if store.add(f"rank {group.rank}", 1) > 1:
        store.add("doubled", 1)
        raise UsageError(f"rank {group.rank} was started twice. Give each its own --global-rank.")
    store.add("arrived", 1)

    def all_arrived() -> bool:
        if store.add("doubled", 0):
            raise UsageError("a rank was started twice. Give each its own --global-rank.")
        return store.add("arrived", 0) >= group.size

    group.info(
        f"Waiting for {group.size} ranks, each started with its own --global-rank. To start them "
        f"all from one command, give --nproc {group.size} in the place of --num-tasks."
    )
    _wait(all_arrived, config, "not every rank arrived")
    return store


def _rendezvous(config: Config, group: ProcessGroup) -> dict[str, Any]:
    limit = watchdog.PATIENCE_SECONDS if watchdog.is_supervised() else config.rank_timeout
    options: dict[str, Any] = {"timeout": timedelta(seconds=limit), "rank": group.rank}
    if not launch.is_launched():
        options["store"] = _rendezvous_by_hand(config, group)
    elif file := os.environ.get(launch.STORE):
        options["store"] = dist.FileStore(file, group.size)
    return options


@contextmanager
def init(config: Config, title: str) -> Iterator[ProcessGroup]:
    """Name the process, select the device and join the process group."""
    if sys.platform == "linux":
        os.environ.setdefault("SPT_NOENV", "1")  # or the title overwrites /proc/<pid>/environ
    from setproctitle import setproctitle

    setproctitle(f"FIXRES - {title}")
    rank, size, local_rank, neighbours = _position(config)
    device = devices.select(config.device, local_rank)
    is_cpu = device.kind == "cpu"
    warnings = accelerators.warn_if_unused(config.device, devices.build()) if is_cpu else ()
    group = ProcessGroup(device, rank, size, neighbours, warnings)
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(min(torch.get_num_threads(), group.cores))
    if config.node is not None:
        group.info("Unused: --node, as in the reference.")
    try:
        if size > 1:
            with silence_output():
                backend = devices.BACKENDS[group.device.kind]
                dist.init_process_group(backend, world_size=size, **_rendezvous(config, group))
        loopback.confine_this_process()
        yield group
    except torch.OutOfMemoryError as error:
        raise UsageError(
            f"{group.device.name} is out of memory. Halve --batch-size and double --replicas."
        ) from error
    except RuntimeError as error:
        if size > 1 and (isinstance(error, dist.DistError) or "gloo" in str(error).lower()):
            cause = " ".join(str(error).split())[:300]
            raise RunError(f"lost contact with another rank; see its output. {cause}") from error
        raise
    if size > 1:
        # Gloo's threads end with the last reference to the group, and DDP's is in a cycle.
        # A thread that is left can abort the process while Python exits.
        gc.collect()
        dist.destroy_process_group()
