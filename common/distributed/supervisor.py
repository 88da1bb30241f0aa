"""Supervising a framework's launcher, so that ranks share one console and all end if one fails.

Each rank on this machine connects to the supervisor over a private socket (see watchdog.py).
"""

import json
import os
import re
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, closing, nullcontext, suppress
from pathlib import Path
from typing import Any

from common import watchdog
from common.distributed import loopback, node_files
from common.distributed.cluster import Cluster, find_route
from common.errors import RunError
from common.scratch import scratch_folder
from common.signals import Stopped, deferring_signals
from common.watchdog import ADDRESS_VARIABLE

_GRACE_SECONDS = 5
LOGS_POINTER = "The error output of the ranks and the launcher is in"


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

    def tell(self, reason: bytes) -> None:
        with suppress(OSError):  # it has gone already, or was let go
            self.connection.send(reason)

    def let_exit(self) -> None:
        with suppress(OSError):  # it has gone already
            self.connection.shutdown(socket.SHUT_WR)

    def kept_output(self) -> bytes:
        ending = f"error: {self.said['error']}\n" if "error" in self.said else ""
        return self.log.read_bytes() + ending.encode(errors="backslashreplace")

    def has_lost_contact(self) -> bool:
        """Gloo aborts a process whose peer goes while one of its own threads is sending."""
        return self.gone and bool(re.search(rb"gloo::(Io|Timeout)Exception", self.log.read_bytes()))

    def failure(self) -> RunError | None:
        if "error" in self.said:
            return RunError(self.said["error"], self.said["status"])
        if self.gone and "status" not in self.said:
            if self.has_lost_contact():
                return RunError("lost contact with another rank; see its output.")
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
    lock = (
        node_files.lock_node_rank(out, where.node_rank) if out and where.master else nullcontext()
    )

    def pass_on(number: int) -> bool:
        """Have ranks that are training save, and then stop."""
        if sum(rank.said.get("saves", False) for rank in ranks) < where.nproc:
            return False
        if number == signal.SIGINT:
            os.write(2, watchdog.SAVING_NOTICE.encode())
        _signal(ranks, signal.SIGTERM if number == signal.SIGINT else number)
        return True

    with lock, scratch_folder() as scratch, deferring_signals(pass_on) as pending:
        failure = None
        try:
            _run(launcher(scratch), environment, scratch, ranks, where, timeout, out)
        except RunError as error:
            failure = error
        except Stopped as stop:
            pending.append(stop.number)  # after the supervisor's own signal, if it had one
        finally:
            # A refusal says all, and may be about a folder that is someone else's.
            is_refused = failure is not None and failure.status == 2
            logs = {f"rank-{rank.said.get('rank', 'x')}.log": rank.kept_output() for rank in ranks}
            logs[f"launcher-{where.node_rank}.log"] = node_files.launcher_output(scratch)
            kept = node_files.keep_logs(out, logs) if out and not is_refused else None
    if failure:
        pointer = f"\n{LOGS_POINTER} {kept}" if kept else ""
        raise RunError(f"{failure}{pointer}", failure.status)
    if pending:
        raise Stopped(pending[0])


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
        environment = {
            "NCCL_SOCKET_IFNAME": find_route(None)[1],
            loopback.VARIABLE: "1",
            **environment,
        }

    def have_joined() -> bool:
        return sum("joined" in rank.said for rank in ranks) >= where.nproc

    shared = node_files.SharedProgress(out if where.nnodes > 1 else None, timeout / 4)
    with (
        socket.socket(socket.AF_UNIX) as server,
        open(scratch / "launcher.log", "w+", errors="replace") as output,
        closing(shared),
    ):
        with chdir(scratch):  # a socket's path is limited to about 100 bytes
            server.bind("socket")
        server.listen()
        process = subprocess.Popen(
            command,
            env={**environment, ADDRESS_VARIABLE: f"{scratch}/socket"},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,  # Ctrl-C reaches the supervisor alone
            preexec_fn=watchdog.shield_launcher,
        )
        try:
            confining = loopback.confine_launcher(process.pid, have_joined)
            with confining if where.nnodes == 1 else nullcontext():
                has_ended = _watch(server, scratch, process, ranks, where, timeout, shared)
            if not has_ended:
                output.seek(0)
                ending = "".join(output.readlines()[-3:]).strip()
                raise RunError(f"the launcher ended before its ranks. {_advice(where)}\n{ending}")
        finally:
            _end(process, ranks, is_stop=isinstance(sys.exception(), Stopped))


def _watch(
    server: socket.socket,
    scratch: Path,
    launcher: subprocess.Popen[bytes],
    ranks: list[_Rank],
    where: Cluster,
    timeout: float,
    shared: node_files.SharedProgress,
) -> bool:
    """Returns False if the launcher ends before its ranks."""
    warned = set[str]()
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
                watchdog.print_warnings(new)
                warned.update(new)
            _raise_if_stopped(ranks)
            # A silent death or bad input comes first: the other ranks' errors follow from it.
            for rank in sorted(ranks, key=_is_consequence):
                if failure := rank.failure():
                    raise failure
            if sum("status" in rank.said for rank in ranks) >= where.nproc:
                for rank in ranks:
                    rank.let_exit()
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


def _raise_if_stopped(ranks: list[_Rank]) -> None:
    """Stop once the ranks have saved and stopped. The signal may have come on another machine."""
    numbers = [rank.said["stopped_by"] for rank in ranks if "stopped_by" in rank.said]
    have_ended = all("status" in rank.said for rank in ranks)
    if numbers and (have_ended or any(rank.failure() for rank in ranks)):
        raise Stopped(numbers[0])


def _is_consequence(rank: _Rank) -> bool:
    return rank.said.get("status", 2) != 2 or rank.has_lost_contact()


def _advice(where: Cluster) -> str:
    if where.nnodes == 1:
        return "Run the same command again to resume."
    return (
        f"Each of the {where.nnodes} machines must run this command with its own --node-rank, "
        f"none of them twice, and reach {where.master}."
    )


def _signal(ranks: list[_Rank], number: int) -> None:
    for rank in ranks:
        if not rank.gone and "pid" in rank.said:
            with suppress(ProcessLookupError):
                os.kill(rank.said["pid"], number)


def _end(launcher: subprocess.Popen[bytes], ranks: list[_Rank], *, is_stop: bool) -> None:
    for rank in ranks:
        rank.tell(watchdog.RUN_STOPPED if is_stop else watchdog.RUN_FAILED)
    for number in (signal.SIGINT, signal.SIGKILL):
        _signal(ranks, number)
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
