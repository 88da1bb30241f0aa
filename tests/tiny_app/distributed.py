"""The ranks of a run: starting them, and their sums, which rank 0 adds up over TCP."""

import os
import socket
import sys
import time
from multiprocessing.connection import Client, Listener

import numpy as np

from common.distributed import accelerators, loopback, supervisor
from common.errors import RunError, UsageError
from common.logging import Log
from tests.tiny_app import FOLDER

BUILD = accelerators.Build("NumPy", None, "it computes on the CPU alone")
_RETRY_SECONDS = 0.02


def is_launched():
    return "TINY_RANK" in os.environ


def read_rank():
    return int(os.environ.get("TINY_RANK", 0))


def check_device(config):
    if config.device == "cuda":
        raise UsageError(f"--device cuda: {accelerators.explain_missing_gpu(BUILD)}")
    if config.device == "npu":
        raise UsageError(f"--device npu: {accelerators.explain_missing_npu(BUILD)}")


def _find_free_address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


def launch(config, cluster, argv):
    """Run the command again in each of this machine's ranks, under the supervisor."""
    master = cluster.master or _find_free_address()
    environment = os.environ | {"TINY_MASTER": master, "TINY_SIZE": str(cluster.size)}
    first_rank = cluster.node_rank * cluster.nproc
    launcher = [sys.executable, FOLDER / "launcher.py", str(first_rank), str(cluster.nproc)]
    command = [*launcher, sys.executable, FOLDER / "__main__.py", *argv]
    supervisor.supervise(lambda _: command, environment, cluster, config.rank_timeout, config.out)


def _connect_to_main(address):
    """Wait for rank 0 without a limit, since the supervisor has one."""
    while True:
        try:
            return Client(address)
        except ConnectionRefusedError:
            time.sleep(_RETRY_SECONDS)


class ProcessGroup:
    device_name = "cpu"

    def __init__(self, config):
        self.rank = read_rank()
        self.size = int(os.environ.get("TINY_SIZE", 1))
        self.is_main = self.rank == 0
        self.warnings = accelerators.warn_if_unused(config.device, BUILD)
        self._peers = []  # on rank 0 all other ranks, and on those rank 0
        if self.size > 1:
            self._join()

    def _join(self):
        host, port = os.environ["TINY_MASTER"].split(":")
        address = (host, int(port))
        if self.is_main:
            self._listener = Listener(address, backlog=self.size)
            self._peers = [self._listener.accept() for _ in range(self.size - 1)]
        else:
            self._peers = [_connect_to_main(address)]
        loopback.confine_this_process()

    def all_reduce_sum(self, values):
        values = np.array(values, np.float64)
        try:
            return self._exchange(values.ravel()).reshape(values.shape)
        except (EOFError, ConnectionError) as error:
            raise RunError("lost contact with another rank; see its machine.") from error

    def _exchange(self, values):
        if not self.is_main:
            (main,) = self._peers
            main.send_bytes(values)
            return np.frombuffer(main.recv_bytes()).copy()
        total = values + sum(np.frombuffer(peer.recv_bytes()) for peer in self._peers)
        for peer in self._peers:
            peer.send_bytes(total)
        return total

    def barrier(self):
        self.all_reduce_sum([0])

    def info(self, text):
        Log(active=self.is_main).info(text)
