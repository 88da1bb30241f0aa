"""Supervising a framework's launcher, so that ranks share its console and its fate.

Each rank on this machine connects to the supervisor over a private socket. It receives the
console's file descriptors and sends heartbeats and, if it fails, the reason.
"""

import ctypes
import json
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from common.errors import RunError, UsageError, escape_unprintable, exit_status, print_error

_ADDRESS = "REPRISE_SUPERVISOR"
_GRACE_SECONDS = 5
_supervisor: socket.socket | None = None


@dataclass(frozen=True)
class Cluster:
    nproc: int
    nnodes: int
    node_rank: int
    master: str | None  # HOST:PORT, for several machines

    @property
    def size(self) -> int:
        return self.nproc * self.nnodes


def cluster(config: Any, environment: Mapping[str, str] = os.environ) -> Cluster:
    """The launch flags, completed from Slurm's variables."""
    nnodes = config.nnodes or int(environment.get("SLURM_NNODES", 1))
    node_rank, master = config.node_rank, config.master
    if nnodes == 1:
        if master or node_rank:
            raise UsageError("--master and --node-rank need --nnodes 2 or more.")
        return Cluster(config.nproc, 1, 0, None)
    if node_rank is None and "SLURM_NODEID" in environment:
        node_rank = int(environment["SLURM_NODEID"])
    if node_rank is None or node_rank >= nnodes:
        raise UsageError(f"--nnodes {nnodes} needs a --node-rank from 0 to {nnodes - 1}.")
    if master is None and (nodes := environment.get("SLURM_JOB_NODELIST")):
        first = re.sub(r"\[(\d+)[^]]*]", r"\1", nodes).split(",")[0]  # gpu[03-05,09],x is gpu03
        master = f"{first}:{20000 + int(environment.get('SLURM_JOB_ID', 0)) % 10000}"
    parts = re.fullmatch(r"([^:]+):(\d+)", master or "")
    if not parts or not 0 < int(parts[2]) < 65536:
        raise UsageError(f"--nnodes {nnodes} needs --master HOST:PORT, an address of node 0.")
    try:
        return Cluster(
            config.nproc, nnodes, node_rank, f"{socket.gethostbyname(parts[1])}:{parts[2]}"
        )
    except OSError as error:
        raise UsageError(f"--master {master}: the host is unknown. Give its address.") from error


def route_to(master: str | None) -> tuple[str, str]:
    """This machine's address and network interface on the way to the master."""
    import psutil

    address = "127.0.0.1"
    if master:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
            probe.connect((master.partition(":")[0], 9))  # chooses a route and sends nothing
            address = probe.getsockname()[0]
    cards = psutil.net_if_addrs().items()
    return address, next(name for name, held in cards if any(a.address == address for a in held))


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def die_with_parent() -> None:
    """Even `kill -9` of the parent then leaves no orphan (Linux only)."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(1, signal.SIGKILL)  # PR_SET_PDEATHSIG


def run_as_rank(command: Callable[[], object], rank: int) -> int:
    """Run a command, under the supervisor if there is one, and give its exit status."""
    global _supervisor
    if not (address := os.environ.pop(_ADDRESS, None)):
        return exit_status(command, print_error)
    die_with_parent()
    escape_unprintable()  # it seeks in a log file, so it cannot wait until that has become a pipe
    _supervisor = socket.socket(socket.AF_UNIX)
    _supervisor.connect(address)
    for target, descriptor in enumerate(socket.recv_fds(_supervisor, 1, 2)[1], start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    _send(rank=rank, pid=os.getpid())
    try:
        status = exit_status(command, lambda error, status: _send(error=error, status=status))
    except Exception:
        status = 1
        _send(error=f"rank {rank} failed:\n{traceback.format_exc()}", status=status)
    if status == 0:
        _send(status=0)
    return status


def heartbeat() -> None:
    """Tell the supervisor that this rank is making progress."""
    _send()


def _send(**message: Any) -> None:
    if _supervisor:
        _supervisor.sendall(json.dumps(message).encode() + b"\n")


@dataclass
class _Rank:
    connection: socket.socket
    unread: bytes = b""
    said: dict[str, Any] = field(default_factory=dict)
    gone: bool = False

    def listen(self) -> None:
        try:
            received = self.connection.recv(1 << 16)
        except ConnectionError:
            received = b""
        *lines, self.unread = (self.unread + received).split(b"\n")
        for line in lines:
            self.said |= json.loads(line)
        self.gone = not received

    def failure(self) -> RunError | None:
        if "error" in self.said:
            return RunError(self.said["error"], self.said["status"])
        if self.gone and "status" not in self.said:
            cause = "it was killed, ran out of memory or crashed"
            return RunError(
                f"rank {self.said.get('rank', '?')} died: {cause}. Run again to resume."
            )
        return None


def supervise(
    launcher: Callable[[Path], Sequence[str]],
    environment: Mapping[str, str],
    where: Cluster,
    timeout: float,
) -> None:
    """Run `launcher(scratch folder)` until its ranks finish, one fails, or none makes progress."""
    ranks: list[_Rank] = []
    with (
        tempfile.TemporaryDirectory(prefix="reprise-") as scratch,
        socket.socket(socket.AF_UNIX) as server,
        open(Path(scratch, "launcher.log"), "w+", errors="replace") as output,
    ):
        server.bind(f"{scratch}/socket")
        server.listen()
        process = subprocess.Popen(
            launcher(Path(scratch)),
            env={**environment, _ADDRESS: server.getsockname()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone
            preexec_fn=die_with_parent,
        )
        try:
            if not _watch(server, process, ranks, where, timeout):
                output.seek(0)
                ending = "".join(output.readlines()[-3:]).strip()
                raise RunError(f"the launcher ended before its ranks. {_advice(where)}\n{ending}")
        finally:
            _end(process, ranks)


def _watch(
    server: socket.socket,
    launcher: subprocess.Popen[bytes],
    ranks: list[_Rank],
    where: Cluster,
    timeout: float,
) -> bool:
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        deadline = time.monotonic() + timeout
        while len(ranks) < where.nproc or not all(rank.gone for rank in ranks):
            events = selector.select(0.2)
            for key, _ in events:
                deadline = time.monotonic() + timeout
                if key.data is None:
                    ranks.append(_Rank(server.accept()[0]))
                    socket.send_fds(ranks[-1].connection, [b"."], [1, 2])
                    selector.register(ranks[-1].connection, selectors.EVENT_READ, ranks[-1])
                    continue
                key.data.listen()
                if key.data.gone:
                    selector.unregister(key.fileobj)
            # A silent death or bad input comes first: the other ranks' errors follow from it.
            for rank in sorted(ranks, key=lambda rank: rank.said.get("status", 2) != 2):
                if failure := rank.failure():
                    raise failure
            if not events and launcher.poll() is not None:
                return False
            if time.monotonic() > deadline:
                what = "a rank hangs or is gone" if ranks else "not every rank has arrived"
                waited = f"no progress for {timeout:g} s (--rank-timeout)"
                raise RunError(f"{what}: {waited}. {_advice(where)}")
    return True


def _advice(where: Cluster) -> str:
    if where.nnodes == 1:
        return "Run the same command again to resume."
    return (
        f"Each of the {where.nnodes} machines must run this command with its own --node-rank, "
        f"none of them twice, and reach {where.master}."
    )


def _end(launcher: subprocess.Popen[bytes], ranks: list[_Rank]) -> None:
    def signal_ranks(number: int) -> None:
        for rank in ranks:
            if not rank.gone and "pid" in rank.said:
                with suppress(ProcessLookupError):
                    os.kill(rank.said["pid"], number)

    for number in (signal.SIGTERM, signal.SIGKILL):
        signal_ranks(number)
        deadline = time.monotonic() + _GRACE_SECONDS
        for rank in ranks:
            with suppress(TimeoutError):
                while not rank.gone:
                    rank.connection.settimeout(max(deadline - time.monotonic(), 0.01))
                    rank.listen()
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(launcher.pid, signal.SIGKILL)
    launcher.wait()
    for rank in ranks:
        rank.connection.close()
