"""How the ranks find one another, whether torchrun started them or the user did by hand."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, NamedTuple

import torch.distributed as dist

from common import watchdog
from common.distributed.cluster import find_route
from common.errors import RunError, UsageError
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.distributed import launch

_DEFAULT_PORT = "29688"  # as in the reference
_LARGEST_PORT = 65535
_USUAL_RANKS_PER_MACHINE = 8  # assumed for ranks that are started by hand on several machines
_POLL_SECONDS = 0.1


class Position(NamedTuple):
    """Where a process stands among the ranks."""

    rank: int
    world_size: int
    local_rank: int  # the index of its device
    ranks_on_machine: int


def find_position(config: Config) -> Position:
    """Read this process's position from the launcher's variables, or else from the flags."""
    if launch.is_launched():
        world_size = int(os.environ["WORLD_SIZE"])
        if config.num_tasks not in (None, world_size):
            raise UsageError(
                f"--num-tasks is {config.num_tasks}, but {world_size} ranks were launched."
            )
        return Position(
            rank=int(os.environ["RANK"]),
            world_size=world_size,
            local_rank=int(os.environ.get("LOCAL_RANK", config.local_rank)),
            ranks_on_machine=int(os.environ.get("LOCAL_WORLD_SIZE", 1)),
        )
    if config.global_rank and not config.num_tasks:
        raise UsageError("--global-rank needs --num-tasks, the number of ranks.")
    world_size = config.num_tasks or 1
    # Without --global-rank, a rank has the number of its device.
    rank = (config.global_rank or config.local_rank) if world_size > 1 else 0
    host, _port = _read_main_address(config)
    if host in ("127.0.0.1", "localhost"):
        ranks_on_machine = world_size
    else:
        ranks_on_machine = min(world_size, _USUAL_RANKS_PER_MACHINE)
    return Position(rank, world_size, config.local_rank, ranks_on_machine)


def meet(config: Config, position: Position) -> dict[str, Any]:
    """Open the store that the ranks share, and return the options of `init_process_group`."""
    # Under our own launcher the timeout is long, since its supervisor notices a rank that hangs.
    seconds = watchdog.PATIENCE_SECONDS if watchdog.is_supervised() else config.rank_timeout
    options: dict[str, Any] = {
        "rank": position.rank,
        "world_size": position.world_size,
        "timeout": timedelta(seconds=seconds),
    }
    # Ranks that were started by hand meet over TCP. Launched ones use a file if the launcher names
    # one, and otherwise torchrun's own store.
    if not launch.is_launched():
        store = _open_tcp_store(config, position.rank)
        _wait_for_all_ranks(config, position, store)
        options["store"] = store
    elif store_file := os.environ.get(launch.STORE):
        options["store"] = dist.FileStore(store_file, position.world_size)
    return options


def _read_main_address(config: Config) -> tuple[str, int]:
    """Return rank 0's host and port, from --addr or else from MASTER_ADDR and MASTER_PORT."""
    address = config.addr or os.environ.get("MASTER_ADDR", "127.0.0.1")
    host, _, port = address.partition(":")
    if not port:
        port = os.environ.get("MASTER_PORT", _DEFAULT_PORT)
    if not (port.isdecimal() and 0 < int(port) <= _LARGEST_PORT):
        raise UsageError(f"--addr is HOST or HOST:PORT, not {host}:{port}.")
    return host, int(port)


def _wait_until(is_ready: Callable[[], bool], config: Config, failure: str) -> None:
    """Poll until `is_ready`, and raise an error that says `failure` after --rank-timeout.

    torch's own waiting would not hear Ctrl-C.
    """
    deadline = time.monotonic() + config.rank_timeout
    while not is_ready():
        if time.monotonic() > deadline:
            raise RunError(
                f"{failure} within {config.rank_timeout:g} s (--rank-timeout). Start each of the "
                f"{config.num_tasks} ranks once, with its own --global-rank and the same --addr."
            )
        time.sleep(_POLL_SECONDS)


def _open_tcp_store(config: Config, rank: int) -> dist.Store:
    """Serve the store on rank 0. On another rank, wait until it is served and connect to it."""
    host, port = _read_main_address(config)
    is_main = rank == 0
    options: dict[str, Any] = {"timeout": timedelta(seconds=config.rank_timeout)}
    try:
        host = socket.gethostbyname(host)
        if is_main:  # bound here, since the store would listen on every interface
            options["master_listen_fd"] = socket.create_server((host, port)).detach()
    except OSError as error:
        raise UsageError(
            f"rank {rank} cannot use {host}:{port} ({error.strerror}). Check --addr, and "
            "that no other process has --global-rank 0."
        ) from error
    _address, interface = find_route(host)
    os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)

    def is_main_listening() -> bool:
        with socket.socket() as connection:
            connection.settimeout(1)
            return connection.connect_ex((host, port)) == 0

    if not is_main:
        _wait_until(is_main_listening, config, f"rank 0 did not listen at {host}:{port}")
    return dist.TCPStore(host, port, is_master=is_main, wait_for_workers=False, **options)


def _wait_for_all_ranks(config: Config, position: Position, store: dist.Store) -> None:
    """Count this rank in the store, and wait until all the others have been counted.

    If two processes have the same rank, every rank raises an error. `store.add` returns a counter's
    new value, so adding 0 reads it.
    """
    rank = position.rank
    size = position.world_size
    if store.add(f"rank {rank}", 1) > 1:
        store.add("doubled", 1)
        raise UsageError(f"rank {rank} was started twice. Give each its own --global-rank.")
    store.add("arrived", 1)

    def has_everyone_arrived() -> bool:
        if store.add("doubled", 0):
            raise UsageError("a rank was started twice. Give each its own --global-rank.")
        return store.add("arrived", 0) >= size

    Log(active=rank == 0).info(
        f"Waiting for {size} ranks, each started with its own --global-rank. To start them "
        f"all from one command, give --nproc {size} in the place of --num-tasks."
    )
    _wait_until(has_everyone_arrived, config, "not every rank arrived")
