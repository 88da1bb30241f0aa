"""Supervising a framework's launcher, so that ranks share its console and its fate.

Each rank on this machine connects to the supervisor over a private socket. It receives the
console's output, a pipe for errors and a log, and sends heartbeats and any failure's reason.
"""

import ctypes
import faulthandler
import ipaddress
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
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import node_files, slurm
from common.errors import RunError, UsageError, escape_unprintable, exit_status, print_error

_ADDRESS = "REPRISE_SUPERVISOR"
_GRACE_SECONDS = 5
# For the frameworks' own time limits under a supervisor, which alone can tell busy from hung.
PATIENCE_SECONDS = 24 * 3600
LOGS_POINTER = "The error output of the ranks and the launcher is in"
_supervisor: socket.socket | None = None
_log: int | None = None
_open_phases = 0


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
    if config.nnodes != 1 and (tasks := slurm.tasks_per_node(environment)) > 1:
        line = slurm.one_task_per_node(environment, getattr(config, "command", ()))
        raise UsageError(
            f"srun started {tasks} tasks on a node, and the app starts a node's ranks itself. "
            f"(For runs that are independent, pass --nnodes 1.) Use:\n{line}"
        )
    nnodes = config.nnodes or slurm.node_count(environment)
    node_rank, master, hosts = config.node_rank, config.master, slurm.hosts(environment)
    if nnodes == 1:
        if master or node_rank:
            raise UsageError("--master and --node-rank need --nnodes 2 or more.")
        return Cluster(config.nproc, 1, 0, None)
    if node_rank is None and "SLURM_NODEID" in environment:
        node_rank = int(environment["SLURM_NODEID"])
    if node_rank is None or node_rank >= nnodes:
        raise UsageError(f"--nnodes {nnodes} needs a --node-rank from 0 to {nnodes - 1}.")
    if master is None and hosts:
        master = f"{hosts[0]}:{slurm.port(environment)}"
    parts = re.fullmatch(r"([^:]+):(\d+)", master or "")
    if not parts or not 0 < int(parts[2]) < 65536:
        raise UsageError(f"--nnodes {nnodes} needs --master HOST:PORT, an address of node 0.")
    peers = [host for host in hosts if host != parts[1]]
    return Cluster(config.nproc, nnodes, node_rank, f"{_reachable(parts[1], peers)}:{parts[2]}")


def _resolve(host: str) -> str:
    try:
        return socket.gethostbyname(host)
    except (OSError, UnicodeError) as error:
        raise UsageError(
            f"the host {host} is unknown. Give node 0's address as --master ADDRESS:PORT."
        ) from error


def _reachable(master: str, peers: Sequence[str]) -> str:
    """The master's address for other machines. Debian maps a machine's own name to loopback."""
    address = _resolve(master)
    if master in (address, "localhost") or not ipaddress.ip_address(address).is_loopback:
        return address
    if not peers:
        raise UsageError(
            f"{master} is {address} here, which no other machine can reach. "
            "Give node 0's address as --master ADDRESS:PORT."
        )
    return route_to(_resolve(peers[0]))[0]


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
    global _supervisor, _log
    if not (address := os.environ.pop(_ADDRESS, None)):
        return exit_status(command, print_error)
    die_with_parent()
    escape_unprintable()  # it seeks in a log file, so it cannot wait until that has become a pipe
    _supervisor = socket.socket(socket.AF_UNIX)
    _supervisor.connect(address)
    *streams, _log = socket.recv_fds(_supervisor, 1, 3)[1]
    for target, descriptor in enumerate(streams, start=1):
        os.dup2(descriptor, target)
        os.close(descriptor)
    faulthandler.enable(_log)  # a crash in native code then leaves its place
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


@contextmanager
def busy() -> Iterator[None]:
    """Work that sends no heartbeat, however long it takes. It must not wait for another rank."""
    global _open_phases
    _open_phases += 1
    _send(busy=True)
    try:
        yield
    finally:
        _open_phases -= 1
        _send(busy=_open_phases > 0)


def warn(warnings: Sequence[str]) -> None:
    """Show warnings once on each machine, even if all of its ranks have them."""
    if _supervisor:
        _send(warnings=list(warnings))
    else:
        _print_warnings(warnings)


def _print_warnings(warnings: Sequence[str]) -> None:
    for text in warnings:
        print(f"warning: {text}", file=sys.stderr, flush=True)


def is_supervised() -> bool:
    return _supervisor is not None


def open_log() -> int:
    """A new descriptor for output that the console is spared: the rank's log, or else nowhere."""
    return os.open(os.devnull, os.O_WRONLY) if _log is None else os.dup(_log)


def _send(**message: Any) -> None:
    if _supervisor:
        _supervisor.sendall(json.dumps(message).encode() + b"\n")


class _Rank:
    def __init__(self, connection: socket.socket, log: Path) -> None:
        self.connection, self.log = connection, log
        self.unread, self.gone = b"", False
        self.said: dict[str, Any] = {}
        self.errors, theirs = os.pipe()
        os.set_blocking(self.errors, False)
        with log.open("ab") as file:
            socket.send_fds(connection, [b"."], [1, theirs, file.fileno()])
        os.close(theirs)

    def listen(self) -> None:
        try:
            received = self.connection.recv(1 << 16)
        except ConnectionError:
            received = b""
        *lines, self.unread = (self.unread + received).split(b"\n")
        for line in lines:
            self.said |= json.loads(line)
        self.gone = not received

    def relay_errors(self) -> None:
        """To the console and to the log."""
        with suppress(OSError):  # nothing to read, a closed console or a full disk
            if content := os.read(self.errors, 1 << 16):
                os.write(2, content)
                with self.log.open("ab") as file:
                    file.write(content)

    def kept_output(self) -> bytes:
        ending = f"error: {self.said['error']}\n" if "error" in self.said else ""
        return self.log.read_bytes() + ending.encode(errors="backslashreplace")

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
    out: Path | None = None,
) -> None:
    """Run `launcher(scratch folder)` until its ranks finish, one fails, or none makes progress.

    The launcher's and the ranks' error output is kept in `out`, the run's folder.
    """
    ranks: list[_Rank] = []
    with tempfile.TemporaryDirectory(prefix="reprise-") as name:
        scratch, failure = Path(name), None
        try:
            _run(launcher(scratch), environment, scratch, ranks, where, timeout, out)
        except RunError as error:
            failure = error
        finally:
            # A refusal says all, and may be about a folder that is someone else's.
            is_refused = failure is not None and failure.status == 2
            logs = {f"rank-{rank.said.get('rank', 'x')}.log": rank.kept_output() for rank in ranks}
            logs[f"launcher-{where.node_rank}.log"] = node_files.launcher_output(scratch)
            kept = node_files.keep_logs(out, logs) if out and not is_refused else None
    if failure:
        pointer = f"\n{LOGS_POINTER} {kept}" if kept else ""
        raise RunError(f"{failure}{pointer}", failure.status)


def _run(
    command: Sequence[str],
    environment: Mapping[str, str],
    scratch: Path,
    ranks: list[_Rank],
    where: Cluster,
    timeout: float,
    out: Path | None,
) -> None:
    if where.nnodes == 1:
        environment = {"NCCL_SOCKET_IFNAME": route_to(None)[1], **environment}
    shared = node_files.SharedProgress(out if where.nnodes > 1 else None, timeout / 4)
    with (
        socket.socket(socket.AF_UNIX) as server,
        open(scratch / "launcher.log", "w+", errors="replace") as output,
        closing(shared),
    ):
        server.bind(f"{scratch}/socket")
        server.listen()
        process = subprocess.Popen(
            command,
            env={**environment, _ADDRESS: server.getsockname()},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone
            preexec_fn=die_with_parent,
        )
        try:
            if not _watch(server, process, ranks, where, timeout, shared):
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
    shared: node_files.SharedProgress,
) -> bool:
    """Returns False if the launcher ends before its ranks."""
    scratch, warned = Path(server.getsockname()).parent, set[str]()
    with selectors.DefaultSelector() as selector:
        selector.register(server, selectors.EVENT_READ)
        deadline = time.monotonic() + timeout
        while len(ranks) < where.nproc or not all(rank.gone for rank in ranks):
            events = selector.select(0.2)
            for key, _ in events:
                if key.data is None:
                    ranks.append(_Rank(server.accept()[0], scratch / f"rank-{len(ranks)}"))
                    selector.register(ranks[-1].connection, selectors.EVENT_READ, ranks[-1])
                    continue
                key.data.listen()
                if key.data.gone:
                    selector.unregister(key.fileobj)
            for rank in ranks:
                rank.relay_errors()
                new = [text for text in rank.said.pop("warnings", ()) if text not in warned]
                _print_warnings(new)
                warned.update(new)
            # A silent death or bad input comes first: the other ranks' errors follow from it.
            for rank in sorted(ranks, key=lambda rank: rank.said.get("status", 2) != 2):
                if failure := rank.failure():
                    raise failure
            if not events and launcher.poll() is not None:
                return False
            here = bool(events) or any(rank.said.get("busy") for rank in ranks)
            if shared.exchange(here) or here:
                deadline = time.monotonic() + timeout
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
        rank.relay_errors()
        rank.connection.close()
        os.close(rank.errors)
