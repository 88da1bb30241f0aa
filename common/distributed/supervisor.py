"""Supervising a framework's launcher, so that ranks share one console and all end if one fails.

Each rank on this machine connects to the supervisor over a private socket (see watchdog.py).
"""

import os
import selectors
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir, closing, nullcontext, suppress
from dataclasses import dataclass, field
from pathlib import Path

from common import watchdog
from common.distributed import kernel_cache, loopback, node_files
from common.distributed.cluster import Cluster, find_route
from common.distributed.rank_connection import RankConnection
from common.errors import USAGE_STATUS, RunError
from common.scratch import scratch_folder
from common.signals import Stopped, defer_signals

LOGS_POINTER = "The error output of the ranks and the launcher is in"
_GRACE_SECONDS = 5  # for ranks to end after each signal
_POLL_SECONDS = 0.2
_SHORTEST_WAIT_SECONDS = 0.01  # a timeout of 0 would make a socket non-blocking
_EXCHANGES_PER_TIMEOUT = 4  # how often machines tell each other of their progress
_LAUNCHER_LINES_SHOWN = 3


def supervise(
    launcher: Callable[[Path], Sequence[str]],
    environment: Mapping[str, str],
    cluster: Cluster,
    timeout: float,
    out: Path | None = None,
) -> None:
    """Run a launcher until its ranks finish, one fails, or none makes progress for `timeout` s.

    `launcher` returns the command, given a scratch folder. The error output of the launcher and
    the ranks is saved in `out`, the run's folder.
    """
    supervisor = _Supervisor(cluster, timeout, out)
    needs_lock = cluster.master is not None  # only a run on several machines has a master
    with (
        node_files.lock_node_rank(out, cluster.node_rank) if out and needs_lock else nullcontext(),
        scratch_folder() as scratch,
        defer_signals(supervisor.ask_ranks_to_save) as stop_signals,
    ):
        failure = None
        logs_folder = None
        try:
            supervisor.run(launcher(scratch), environment, scratch)
        except RunError as error:
            failure = error
        except Stopped as stop:
            stop_signals.append(stop.number)  # after the supervisor's own signal, if it had one
        finally:
            # No logs are saved after a usage error. Its message is enough, and it may be that
            # `out` is someone else's folder.
            is_refusal = failure is not None and failure.status == USAGE_STATUS
            if out and not is_refusal:
                logs_folder = node_files.append_logs(out, supervisor.read_logs(scratch))
    if failure:
        pointer = f"\n{LOGS_POINTER} {logs_folder}" if logs_folder else ""
        raise RunError(f"{failure}{pointer}", failure.status)
    if stop_signals:
        raise Stopped(stop_signals[0])


@dataclass
class _Supervisor:
    cluster: Cluster
    timeout: float  # in seconds
    out: Path | None
    ranks: list[RankConnection] = field(default_factory=list)  # those that have connected
    shown_warnings: set[str] = field(default_factory=set)

    def ask_ranks_to_save(self, number: int) -> bool:
        """Pass the signal `number` on to the ranks, so that they save a checkpoint and stop.

        Return False, and send nothing, unless every rank has reported that it is ready to save.
        On False, `defer_signals` stops the command at once.
        """
        # A rank reports "saves" while it would answer a signal by saving a checkpoint.
        saving_ranks = [rank for rank in self.ranks if rank.reports.get("saves")]
        if len(saving_ranks) < self.cluster.nproc:
            return False
        if number == signal.SIGINT:
            os.write(2, watchdog.SAVING_NOTICE.encode())
            number = signal.SIGTERM  # SIGINT would stop a rank at once
        for rank in self.ranks:
            rank.send_signal(number)
        return True

    def read_logs(self, scratch: Path) -> dict[str, bytes]:
        """Return the logs of the ranks and the launcher, by their names in the run's folder."""
        logs = {f"rank-{rank.reports.get('rank', 'x')}.log": rank.read_log() for rank in self.ranks}
        logs[f"launcher-{self.cluster.node_rank}.log"] = node_files.read_launcher_output(scratch)
        return logs

    def run(self, command: Sequence[str], environment: Mapping[str, str], scratch: Path) -> None:
        """Start the launcher and watch its ranks. Whatever happens, no process is left behind."""
        is_one_machine = self.cluster.nnodes == 1
        if is_one_machine:
            # Keep the ranks' traffic on the loopback interface, which is the route to no master.
            _, interface = find_route(None)
            environment = {"NCCL_SOCKET_IFNAME": interface, loopback.VARIABLE: "1", **environment}
        shared_progress = node_files.SharedProgress(
            None if is_one_machine else self.out, self.timeout / _EXCHANGES_PER_TIMEOUT
        )
        with (
            socket.socket(socket.AF_UNIX) as server,
            open(scratch / "launcher.log", "w+", errors="replace") as output,
            closing(shared_progress),
        ):
            with chdir(scratch):  # a socket's path is limited to about 100 bytes
                server.bind("socket")
            server.listen()
            launcher = subprocess.Popen(
                command,
                env={**environment, watchdog.ADDRESS_VARIABLE: f"{scratch}/socket"},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # Ctrl-C reaches the supervisor alone
                preexec_fn=watchdog.shield_launcher,
            )
            try:
                confinement = loopback.confine_launcher(launcher.pid, self._have_all_joined)
                with confinement if is_one_machine else nullcontext():
                    have_ranks_ended = self._watch(server, scratch, launcher, shared_progress)
                if not have_ranks_ended:
                    output.seek(0)
                    last_lines = "".join(output.readlines()[-_LAUNCHER_LINES_SHOWN:]).strip()
                    raise RunError(
                        f"the launcher ended before its ranks. {self._advise()}\n{last_lines}"
                    )
            finally:
                # `sys.exception()` is the exception that is leaving the block, if there is one.
                self._end_all(launcher, is_stop=isinstance(sys.exception(), Stopped))

    def _have_all_joined(self) -> bool:
        """Return whether all of this machine's ranks have met the others in the rendezvous."""
        return sum("joined" in rank.reports for rank in self.ranks) >= self.cluster.nproc

    def _have_all_gone(self) -> bool:
        """Return whether all of this machine's ranks have connected and then disconnected."""
        return len(self.ranks) >= self.cluster.nproc and all(rank.is_gone for rank in self.ranks)

    def _watch(
        self,
        server: socket.socket,
        scratch: Path,
        launcher: subprocess.Popen[bytes],
        shared_progress: node_files.SharedProgress,
    ) -> bool:
        """Serve the ranks, and return True once all have ended, or False if the launcher is first.

        It raises if a rank fails or is stopped, or if no machine makes progress.
        """
        compilation = kernel_cache.CompilationWatch(self.timeout / _EXCHANGES_PER_TIMEOUT)
        with selectors.DefaultSelector() as selector:
            selector.register(server, selectors.EVENT_READ)
            deadline = time.monotonic() + self.timeout
            while not self._have_all_gone():
                has_heard = self._poll(selector, server, scratch)
                self._relay_output()
                self._raise_if_stopped()
                self._raise_first_failure()
                if sum(rank.has_finished for rank in self.ranks) >= self.cluster.nproc:
                    for rank in self.ranks:
                        rank.let_exit()
                if not has_heard and launcher.poll() is not None:
                    return False
                # A rank reports "busy" during long local work, in which it sends no heartbeats.
                is_busy = any(rank.reports.get("busy") for rank in self.ranks)
                has_local_progress = has_heard or is_busy or compilation.has_progress()
                has_other_progress = shared_progress.exchange(has_local_progress=has_local_progress)
                if has_local_progress or has_other_progress:
                    deadline = time.monotonic() + self.timeout
                if time.monotonic() > deadline:
                    what = "a rank hangs or is gone" if self.ranks else "not every rank has arrived"
                    waited = f"no progress for {self.timeout:g} s (--rank-timeout)"
                    raise RunError(f"{what}: {waited}. {self._advise()}")
        return True

    def _poll(self, selector: selectors.BaseSelector, server: socket.socket, scratch: Path) -> bool:
        """Accept new ranks and read the others' messages. Return whether any rank was heard."""
        events = selector.select(_POLL_SECONDS)
        for key, _ in events:
            if key.fileobj is server:
                connection, _ = server.accept()
                rank = RankConnection(connection, log=scratch / f"rank-{len(self.ranks)}")
                self.ranks.append(rank)
                selector.register(connection, selectors.EVENT_READ, data=rank)
            else:
                rank = key.data
                rank.receive()
                if rank.is_gone:
                    selector.unregister(rank.connection)
        return bool(events)

    def _relay_output(self) -> None:
        """Show the ranks' error output, and those of their warnings that no other rank has had."""
        for rank in self.ranks:
            rank.relay_stderr()
            warnings = rank.reports.pop("warnings", ())
            watchdog.print_warnings([text for text in warnings if text not in self.shown_warnings])
            self.shown_warnings.update(warnings)

    def _raise_if_stopped(self) -> None:
        """Raise `Stopped` if a rank was stopped by a signal, once all have finished or one fails.

        The ranks' reports decide, since the signal may have come to another machine.
        """
        stopped = [rank for rank in self.ranks if "stopped_by" in rank.reports]
        if not stopped:
            return
        have_all_finished = all(rank.has_finished for rank in self.ranks)
        if have_all_finished or any(rank.find_failure() for rank in self.ranks):
            raise Stopped(stopped[0].reports["stopped_by"])

    def _raise_first_failure(self) -> None:
        """Raise a failed rank's error, if there is one.

        When one rank fails, others often fail because of it. So ranks whose failure cannot be such
        a consequence are looked at first.
        """
        # False sorts before True.
        for rank in sorted(self.ranks, key=RankConnection.may_be_consequence):
            if failure := rank.find_failure():
                raise failure

    def _advise(self) -> str:
        """Return what the user should do after ranks have hung or have not arrived."""
        if self.cluster.nnodes == 1:
            return "Run the same command again to resume."
        return (
            f"Each of the {self.cluster.nnodes} machines must run this command with its own "
            f"--node-rank, none of them twice, and reach {self.cluster.master}."
        )

    def _end_all(self, launcher: subprocess.Popen[bytes], *, is_stop: bool) -> None:
        """End the ranks, by force if they do not go, and then the launcher's process group.

        `is_stop` says that a signal has stopped the run. Otherwise the ranks are told it failed.
        """
        for rank in self.ranks:
            rank.send_stop_reason(watchdog.RUN_STOPPED if is_stop else watchdog.RUN_FAILED)
        for number in (signal.SIGINT, signal.SIGKILL):
            for rank in self.ranks:
                rank.send_signal(number)
            self._wait_until_gone(deadline=time.monotonic() + _GRACE_SECONDS)
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(launcher.pid, signal.SIGKILL)
        launcher.wait()
        for rank in self.ranks:
            rank.relay_stderr()
            rank.close()

    def _wait_until_gone(self, deadline: float) -> None:
        """Wait until every rank has closed its socket, or `time.monotonic` passes the deadline."""
        for rank in self.ranks:
            with suppress(TimeoutError):
                while not rank.is_gone:
                    seconds_left = deadline - time.monotonic()
                    rank.connection.settimeout(max(seconds_left, _SHORTEST_WAIT_SECONDS))
                    rank.receive()
