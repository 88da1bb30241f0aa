"""Writing scores as TensorBoard events."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FILE_SUFFIX = ".reprise"  # tells our event files from any others in the folder
_FLUSH_SECONDS = 10


class EventWriter:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._writer: Any = None  # opened on first use, so that an idle log leaves no file

    def add(self, values: Mapping[str, float]) -> None:
        """Write scalars. One of the `values`, `epoch` or `step`, places the rest on the x axis."""
        if self._writer is None:
            from tensorboardX import SummaryWriter

            self._writer = SummaryWriter(
                str(self._folder), filename_suffix=_FILE_SUFFIX, flush_secs=_FLUSH_SECONDS
            )
        axis = "epoch" if "epoch" in values else "step"
        for name, value in values.items():
            if name != axis:
                self._writer.add_scalar(name.replace(".", "/"), value, int(values[axis]))

    def delete_earlier_files(self) -> None:
        for file in self._folder.glob(f"events.out.*{_FILE_SUFFIX}"):
            file.unlink()

    def close(self) -> None:
        if self._writer is not None:
            self._writer.close()
