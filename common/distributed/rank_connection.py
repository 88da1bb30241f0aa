"""The supervisor's end of one rank's socket. watchdog.py is the rank's end."""

import json
import os
import re
import socket
from contextlib import suppress
from pathlib import Path
from typing import Any

from common.errors import USAGE_STATUS, RunError

_READ_BYTES = 1 << 16
_STDOUT = 1
_STDERR = 2


class RankConnection:
    """Gives a rank its stdout, stderr and log file, and collects what the rank reports."""

    def __init__(self, connection: socket.socket, log: Path) -> None:
        self.connection = connection
        self.is_gone = False
        self.reports: dict[str, Any] = {}  # the latest value of each key that the rank has sent
        self._log = log
        self._partial_line = b""
        self._stderr_reader, stderr_writer = os.pipe()
        os.set_blocking(self._stderr_reader, False)
        with log.open("ab") as file:
            # Descriptors can only be sent along with data, so one byte of no meaning goes too.
            socket.send_fds(connection, [b"."], [_STDOUT, stderr_writer, file.fileno()])
        os.close(stderr_writer)

    @property
    def has_finished(self) -> bool:
        """Whether the rank has reported its exit status, be it a success or a failure."""
        return "status" in self.reports

    def receive(self) -> None:
        """Read the rank's next messages, which are lines of JSON, or notice that it has gone."""
        try:
            received = self.connection.recv(_READ_BYTES)
        except ConnectionError:
            received = b""
        *lines, self._partial_line = (self._partial_line + received).split(b"\n")
        for line in lines:
            self.reports |= json.loads(line)
        self.is_gone = not received

    def relay_stderr(self) -> None:
        """Copy what the rank has written to its stderr to the console and to its log."""
        with suppress(OSError):  # nothing to read, a closed console or a full disk
            if content := os.read(self._stderr_reader, _READ_BYTES):
                os.write(_STDERR, content)
                with self._log.open("ab") as file:
                    file.write(content)

    def send_stop_reason(self, reason: bytes) -> None:
        """Tell the rank why it is about to be ended: `watchdog.RUN_STOPPED` or `RUN_FAILED`."""
        with suppress(OSError):  # it has gone already, or was let go
            self.connection.send(reason)

    def send_signal(self, number: int) -> None:
        if not self.is_gone and "pid" in self.reports:
            with suppress(ProcessLookupError):
                os.kill(self.reports["pid"], number)

    def let_exit(self) -> None:
        """Release a finished rank, which waits on its socket until all others have finished."""
        with suppress(OSError):  # it has gone already
            self.connection.shutdown(socket.SHUT_WR)

    def read_log(self) -> bytes:
        """Return the rank's log, followed by the error that it ended with."""
        ending = f"error: {self.reports['error']}\n" if "error" in self.reports else ""
        return self._log.read_bytes() + ending.encode(errors="backslashreplace")

    def has_lost_contact(self) -> bool:
        """Return whether the rank died because another rank went away during a transfer.

        Gloo, the library through which ranks on CPUs talk, then aborts it and names that in the
        log.
        """
        if not self.is_gone:
            return False
        return bool(re.search(rb"gloo::(Io|Timeout)Exception", self._log.read_bytes()))

    def may_be_consequence(self) -> bool:
        """Return whether this rank's end may only follow from another rank's failure.

        That is so if it reported a status other than a usage error's, or lost contact. A rank that
        died silently, or refused the user's flags or data, is itself the cause.
        """
        if self.has_finished and self.reports["status"] != USAGE_STATUS:
            return True
        return self.has_lost_contact()

    def find_failure(self) -> RunError | None:
        """Return the rank's error: the one that it reported, or one that says it died silently.

        Return None if it still runs, or has ended without an error.
        """
        if "error" in self.reports:
            return RunError(self.reports["error"], self.reports["status"])
        if not self.is_gone or self.has_finished:
            return None
        if self.has_lost_contact():
            return RunError("lost contact with another rank; see its output.")
        return RunError(
            f"rank {self.reports.get('rank', '?')} died: it was killed, ran out of memory or "
            "crashed. Run again to resume."
        )

    def close(self) -> None:
        self.connection.close()
        os.close(self._stderr_reader)
