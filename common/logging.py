"""DLLogger's format in a file and on a pipe, a progress bar on a terminal, TensorBoard events."""

import itertools
import json
import math
import os
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common import watchdog
from common.errors import UsageError, escape_control_characters
from common.files import write_bytes

_PREFIX = "DLLL "
PARAMETER = "PARAMETER"  # the step of the records of settings, with which a command opens its log
_EVENTS_SUFFIX = ".reprise"

LogPosition = Mapping[str, Any]


class Log:
    """Writes to the console, a log file and TensorBoard. Only the main rank's is `active`."""

    def __init__(
        self,
        file: Path | None = None,
        events: Path | None = None,
        *,
        active: bool = True,
        step_text: Callable[[Sequence[int]], str] | None = None,
        unit: str = "img",
    ) -> None:
        self._step_text, self._unit = step_text or _epoch_and_iteration, unit
        self._active, self._started = active, time.time()
        self._file = file if active else None
        self._events = events if active else None
        self._writer: Any = None
        self._is_continued = False
        self._bar: tqdm[Any] | None = None
        if self._file:
            _prepare_to_append(self._file)

    def info(self, text: str) -> None:
        """Print a message, on a terminal and on a pipe."""
        if self._active:
            tqdm.write(escape_control_characters(text))
            sys.stdout.flush()

    def record(
        self, step: Sequence[int] | str, data: Mapping[str, Any], line: str | None = None
    ) -> None:
        """Append a record to the file.

        A pipe gets `line`, by default in DLLogger's console format.
        """
        now = time.time()
        stamp = str(datetime.fromtimestamp(now))
        if self._file and not (self._is_continued and step == PARAMETER):
            times = {"timestamp": str(now), "datetime": stamp}
            times["elapsedtime"] = str(now - self._started)
            strict = {k: str(v) if _is_not_finite(v) else v for k, v in data.items()}
            entry = {**times, "type": "LOG", "step": step, "data": strict}
            with self._file.open("a", encoding="utf-8") as file:
                file.write(_PREFIX + json.dumps(entry) + "\n")
        if line is None:
            pairs = " ".join(f"{key} : {value} " for key, value in data.items())
            line = (
                f"DLL {stamp} - {step if isinstance(step, str) else self._step_text(step)} {pairs}"
            )
        if line:
            self.info_on_pipe(line)

    def info_on_pipe(self, line: str) -> None:
        """Print a line of the reference's log on a pipe only; a terminal has the progress bar."""
        if not sys.stdout.isatty():
            self.info(line)

    def get_position(self) -> LogPosition | None:
        """Return the place where the file now ends, for `rewind`."""
        if not self._file:
            return None
        content = self._file.read_bytes() if self._file.is_file() else b""
        return {"file": self._file.name, "bytes": len(content), "crc32": zlib.crc32(content)}

    def rewind(self, mark: LogPosition | None, seconds: float, *, is_start: bool) -> None:
        """Go back to a checkpoint, or to the start, as if never interrupted."""
        if self._file and self._file.is_file() and mark and mark["file"] == self._file.name:
            self._is_continued = _cut(self._file, mark, is_start) and not is_start
            self._started -= seconds
        # A killed writer loses what it had queued, so the events are written anew.
        for file in self._events.glob(f"events.out.*{_EVENTS_SUFFIX}") if self._events else ():
            file.unlink()

    def add_events(self, values: Mapping[str, float]) -> None:
        """Write to TensorBoard. The `values` have an `epoch` or a `step`, which places the rest."""
        if not self._events:
            return
        from tensorboardX import SummaryWriter

        options = {"filename_suffix": _EVENTS_SUFFIX, "flush_secs": 10}
        self._writer = self._writer or SummaryWriter(str(self._events), **options)
        axis = "epoch" if "epoch" in values else "step"
        for name in (name for name in values if name != axis):
            self._writer.add_scalar(name.replace(".", "/"), values[name], int(values[axis]))

    def report_epoch(self, scores: Mapping[str, float], epochs: int) -> None:
        """Write an epoch's scores to TensorBoard and to a terminal."""
        self.add_events(scores)
        if sys.stdout.isatty():
            shown = "  ".join(f"{name} {v:.4g}" for name, v in scores.items() if name != "epoch")
            self.info(f"epoch {int(scores['epoch']) + 1}/{epochs}  {shown}")

    @contextmanager
    def progress(self, title: str, total: int, done: int = 0) -> Iterator[None]:
        """Show a progress bar over samples. One that opens inside another stays hidden."""
        outer = self._bar
        hidden = outer is not None or not (self._active and sys.stdout.isatty())
        options: dict[str, Any] = {"unit": self._unit, "leave": False, "dynamic_ncols": True}
        with tqdm(
            desc=title, total=total, initial=done, file=sys.stdout, disable=hidden, **options
        ) as self._bar:
            try:
                yield
            finally:
                self._bar = outer

    def advance(self, samples: int, loss: float | None = None) -> None:
        if self._bar is not None:
            if loss is not None:
                self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
            self._bar.update(samples)

    def close(self) -> None:
        if self._writer:
            self._writer.close()


def _prepare_to_append(path: Path) -> None:
    """Refuse a file that is not a log, and cut off a line that a killed run left unfinished."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if not path.is_file():
        return
    content = path.read_bytes()
    if not _PREFIX.encode().startswith(content[: len(_PREFIX)]):
        raise UsageError(f"{path} exists and is not a log. Move it, or log somewhere else.")
    os.truncate(path, content.rfind(b"\n") + 1)


def _cut(path: Path, mark: LogPosition, is_start: bool) -> bool:
    """Remove the run's records after `mark`, and keep those of other commands that share the file.

    Returns False if the file no longer starts as it did.
    """
    content = path.read_bytes()
    kept, lines = content[: mark["bytes"]], content[mark["bytes"] :].splitlines(keepends=True)
    if zlib.crc32(kept) != mark["crc32"]:
        return False
    opening = f'"step": "{PARAMETER}"'.encode()
    after = list(itertools.dropwhile(lambda line: is_start and opening in line, lines))
    others = b"".join(after[next((i for i, s in enumerate(after) if opening in s), len(after)) :])
    if others:
        write_bytes(path, kept + others)
    else:
        os.truncate(path, len(kept))
    return True


def _is_not_finite(value: Any) -> bool:
    return isinstance(value, float) and not math.isfinite(value)


def _epoch_and_iteration(step: Sequence[int]) -> str:
    parts = zip(("Epoch", "Iteration"), step, strict=False)
    return "".join(f"{name}: {number} " for name, number in parts) or "Summary:"


@contextmanager
def silence_output() -> Iterator[None]:
    """Keep what Python and native code print from the console, unless REPRISE_VERBOSE is set."""
    streams = {} if os.environ.get("REPRISE_VERBOSE") else {1: sys.stdout, 2: sys.stderr}
    saved = {descriptor: os.dup(descriptor) for descriptor in streams}
    with open(watchdog.open_log(), "w") as sink:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(sink.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(saved[descriptor], descriptor)
            os.close(saved[descriptor])
