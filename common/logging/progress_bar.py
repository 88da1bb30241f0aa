"""A terminal's progress bar over samples."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tqdm import tqdm


class ProgressBar:
    def __init__(self, unit: str, *, active: bool) -> None:
        self._unit = unit
        self._active = active
        self._bar: tqdm[Any] | None = None

    @contextmanager
    def show(self, title: str, total: int, done: int) -> Iterator[None]:
        """Show the bar during the block. One that opens inside another stays hidden."""
        outer_bar = self._bar
        is_visible = outer_bar is None and self._active and sys.stdout.isatty()
        with tqdm(
            desc=title,
            total=total,
            initial=done,
            unit=self._unit,
            file=sys.stdout,
            disable=not is_visible,
            leave=False,
            dynamic_ncols=True,
        ) as bar:
            self._bar = bar
            try:
                yield
            finally:
                self._bar = outer_bar

    def advance(self, samples: int, loss: float | None) -> None:
        """Move the bar on by that many samples, if it is open, and show the loss beside it."""
        if self._bar is None:
            return
        if loss is not None:
            self._bar.set_postfix_str(f"loss {loss:.3f}", refresh=False)
        self._bar.update(samples)
