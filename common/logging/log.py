"""The one object through which a command reports, to whichever places it has."""

import sys
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import datetime
from pathlib import Path
from typing import Any

from tqdm import tqdm

from common.errors import escape_control_characters
from common.logging.log_file import LogFile, LogPosition
from common.logging.progress_bar import ProgressBar
from common.logging.tensorboard import EventWriter


class Log:
    """Writes to the console, to a log `file`, and to TensorBoard's `events` folder.

    Only the main rank's is `active`; the others write nothing.
    """

    def __init__(
        self,
        file: Path | None = None,
        events: Path | None = None,
        *,
        active: bool = True,
        step_text: Callable[[Sequence[int]], str] | None = None,
        unit: str = "img",
    ) -> None:
        """Open the outputs, if this log is `active`.

        `step_text` formats a record's step, such as (epoch, iteration), for the console. `unit` is
        the progress bar's word for a sample.
        """
        self._active = active
        self._format_step = step_text or _format_epoch_and_iteration
        self._file = LogFile(file) if file and active else None
        self._events = EventWriter(events) if events and active else None
        self._bar = ProgressBar(unit, active=active)

    def info(self, text: str) -> None:
        """Print a message, on a terminal and on a pipe."""
        if self._active:
            tqdm.write(escape_control_characters(text))
            sys.stdout.flush()

    def info_on_pipe(self, line: str) -> None:
        """Print a line unless stdout is a terminal, which has the progress bar instead."""
        if not sys.stdout.isatty():
            self.info(line)

    def record(
        self, step: Sequence[int] | str, data: Mapping[str, Any], line: str | None = None
    ) -> None:
        """Append a record to the file, and print `line` on a pipe.

        By default the line is the record in DLLogger's console format. An empty one is not printed.

        `step` is (epoch, iteration) or the start of that, `SUMMARY_STEP` for the run's summary,
        or "PARAMETER" for settings.
        """
        now = time.time()
        if self._file:
            self._file.append(step, data, now)
        if line is None:
            step_text = step if isinstance(step, str) else self._format_step(step)
            pairs = " ".join(f"{key} : {value} " for key, value in data.items())
            line = f"DLL {datetime.fromtimestamp(now)} - {step_text} {pairs}"
        if line:
            self.info_on_pipe(line)

    def get_position(self) -> LogPosition | None:
        """Return the place where the file now ends, for `rewind`."""
        return self._file.get_position() if self._file else None

    def rewind(self, position: LogPosition | None, seconds: float, *, is_start: bool) -> None:
        """Drop what an interrupted run logged after `position`, a result of `get_position`.

        The run had taken `seconds` by then. `is_start` says that the position is the run's start,
        and not a checkpoint.
        """
        if self._file and position:
            self._file.rewind(position, seconds, is_start=is_start)
        if self._events:
            # A killed writer loses what it had queued, so the caller writes all events anew.
            self._events.delete_earlier_files()

    def add_events(self, values: Mapping[str, float]) -> None:
        """Write scalars to TensorBoard. One of them, `epoch` or `step`, gives the x value."""
        if self._events:
            self._events.add(values)

    def report_epoch(self, scores: Mapping[str, float], epochs: int) -> None:
        """Write an epoch's scores to TensorBoard and to a terminal."""
        self.add_events(scores)
        if sys.stdout.isatty():
            pairs = [f"{name} {value:.4g}" for name, value in scores.items() if name != "epoch"]
            # Epochs are stored from 0, and shown from 1.
            self.info(f"epoch {int(scores['epoch']) + 1}/{epochs}  {'  '.join(pairs)}")

    def progress(self, title: str, total: int, done: int = 0) -> AbstractContextManager[None]:
        """Show a progress bar over `total` samples during a `with` block.

        `done` of them are done already.
        """
        return self._bar.show(title, total, done)

    def advance(self, samples: int, loss: float | None = None) -> None:
        """Move the progress bar on, if one is open."""
        self._bar.advance(samples, loss)

    def close(self) -> None:
        if self._events:
            self._events.close()


def _format_epoch_and_iteration(step: Sequence[int]) -> str:
    """Format a step: (epoch, iteration), (epoch,), or an empty one for the run's summary."""
    if not step:
        return "Summary:"
    parts = zip(("Epoch", "Iteration"), step, strict=False)
    return "".join(f"{name}: {number} " for name, number in parts)
