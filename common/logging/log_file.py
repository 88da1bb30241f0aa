"""A log file in the format of NVIDIA's DLLogger: on each line, a prefix and a JSON record.

Several commands may share a file. Each opens its part with records of its settings.
"""

import json
import math
import os
import time
import zlib
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.files import write_bytes

PARAMETER = "PARAMETER"  # the step of a record of settings
SUMMARY_STEP: list[int] = []  # the step of a record about the whole run, as in DLLogger
_LINE_PREFIX = "DLLL "

LogPosition = Mapping[str, Any]  # the file's name, and the count and checksum of its bytes so far


class LogFile:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._start_time = time.time()
        self._is_resumed = False
        _prepare_to_append(path)

    def append(self, step: Sequence[int] | str, data: Mapping[str, Any], now: float) -> None:
        """Write a record. A resumed run's settings are in the file already, and are left out."""
        if self._is_resumed and step == PARAMETER:
            return
        record = {
            "timestamp": str(now),
            "datetime": str(datetime.fromtimestamp(now)),
            "elapsedtime": str(now - self._start_time),
            "type": "LOG",
            "step": step,
            "data": {name: _to_strict_json(value) for name, value in data.items()},
        }
        with self._path.open("a", encoding="utf-8") as file:
            file.write(_LINE_PREFIX + json.dumps(record) + "\n")

    def get_position(self) -> LogPosition:
        """Return where the file now ends, with a checksum by which `rewind` notices an edit."""
        content = self._path.read_bytes() if self._path.is_file() else b""
        return {"file": self._path.name, "bytes": len(content), "crc32": zlib.crc32(content)}

    def rewind(self, position: LogPosition, seconds: float, *, is_start: bool) -> None:
        """Remove the run's records after `position`, at which it had run for that many `seconds`.

        Later records of other commands stay. So does all of a file that someone has changed.
        `is_start` says that `position` is the run's start, and not a checkpoint.
        """
        if not self._path.is_file() or position["file"] != self._path.name:
            return
        self._start_time -= seconds
        content = self._path.read_bytes()
        head = content[: position["bytes"]]
        if zlib.crc32(head) != position["crc32"]:
            return
        later_lines = content[position["bytes"] :].splitlines(keepends=True)
        later_commands_lines = _drop_lines_of_run(later_lines, has_settings=is_start)
        if later_commands_lines:
            write_bytes(self._path, head + later_commands_lines)
        else:
            os.truncate(self._path, len(head))
        self._is_resumed = not is_start


def _prepare_to_append(path: Path) -> None:
    """Refuse a file that is not a log, and cut off a line that a killed run left unfinished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_file():
        return
    content = path.read_bytes()
    opening = content[: len(_LINE_PREFIX)]  # it is shorter if the first line was cut off
    if not _LINE_PREFIX.encode().startswith(opening):
        raise UsageError(f"{path} exists and is not a log. Move it, or log somewhere else.")
    # Keep all up to the last line feed, or nothing if there is none.
    os.truncate(path, content.rfind(b"\n") + 1)


def _drop_lines_of_run(lines: list[bytes], *, has_settings: bool) -> bytes:
    """Drop this run's lines from the front of `lines`, and return those of later commands.

    A later command's part begins with its records of settings. `has_settings` says that `lines`
    begin with this run's own such records, which are dropped too.
    """
    settings_step = f'"step": "{PARAMETER}"'.encode()
    start = 0
    if has_settings:
        while start < len(lines) and settings_step in lines[start]:
            start += 1
    while start < len(lines) and settings_step not in lines[start]:
        start += 1
    return b"".join(lines[start:])


def _to_strict_json(value: Any) -> Any:
    """Return NaN and infinities as text, since JSON has no such numbers."""
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value
