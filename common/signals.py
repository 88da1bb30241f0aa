"""Signals that stop a command, at once or after it has saved."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any, NoReturn

# Slurm sends these to every process of a job: before a time limit, and to end it.
FROM_A_SCHEDULER = (signal.SIGUSR1, signal.SIGTERM)
STATUS_BASE = 128  # a shell adds the signal's number to this, for the exit status
_STOPPING = (signal.SIGINT, *FROM_A_SCHEDULER)
_REPEAT_AFTER_SECONDS = 0.05


class Stopped(BaseException):
    """A signal ended the command. Not an `Exception`, so that no library's handler swallows it."""

    def __init__(self, number: int, *, is_saved: bool = False) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name}; the same command resumes")
        self.number = number
        self.status = STATUS_BASE + number
        self.is_saved = is_saved


def _ignore_signals() -> None:
    """Ignore further signals. Launchers repeat them, which would cut the clean-up short."""
    for number in _STOPPING:
        signal.signal(number, signal.SIG_IGN)


def stop(number: int, *, is_saved: bool = False) -> NoReturn:
    """Raise `Stopped` for the signal `number`, and ignore further signals.

    `is_saved` says that a checkpoint was saved in answer to the signal.
    """
    _ignore_signals()
    raise Stopped(number, is_saved=is_saved)


def stop_on_signals() -> None:
    """Make Ctrl-C and a scheduler's signals raise `Stopped` from now on."""
    for number in _STOPPING:
        signal.signal(number, lambda received, _frame: stop(received))


def _is_from_keyboard(number: int) -> bool:
    """Return whether a signal may be Ctrl-C, which MindSpore turns into SIGTERM inside a graph."""
    return number == signal.SIGINT or (number == signal.SIGTERM and os.isatty(0))  # 0: stdin


@contextmanager
def defer_signals(accepts: Callable[[int], bool]) -> Iterator[list[int]]:
    """Hold back a signal to stop during the block, and put its number into the yielded list.

    `accepts` is called with the first signal's number. If it returns False, the command stops at
    once. While a signal is held back, a Ctrl-C stops at once and other signals are ignored.
    """
    pending: list[int] = []

    def defer(number: int, _frame: FrameType | None) -> None:
        if pending:
            if _is_from_keyboard(number):
                stop(number)
        elif accepts(number):
            pending.append(number)
        else:
            stop(number)

    if threading.current_thread() is not threading.main_thread():  # only it can handle signals
        yield pending
        return
    earlier_handlers = {number: signal.signal(number, defer) for number in _STOPPING}
    for number in FROM_A_SCHEDULER:  # the frameworks do not all retry a system call
        signal.siginterrupt(number, False)  # noqa: FBT003
    try:
        yield pending
    finally:
        for number, handler in earlier_handlers.items():
            if signal.getsignal(number) is defer:  # after a stop, they stay ignored
                signal.signal(number, handler)


@contextmanager
def restore_handlers_afterwards() -> Iterator[None]:
    """Give the signals their present handlers again after the block."""
    handlers = {number: signal.getsignal(number) for number in _STOPPING}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            if handler is not None and signal.getsignal(number) is not handler:
                signal.signal(number, handler)


@contextmanager
def stop_block_on_signals() -> Iterator[None]:
    """Make signals raise `Stopped` inside the block, and ignore them after it."""
    earlier_hook = sys.unraisablehook
    timers: list[threading.Timer] = []

    def repeat_signal(dropped: Any) -> None:
        """Send a signal again shortly, if its `Stopped` was raised inside a finaliser.

        Python drops such an exception and passes it to this hook, so the command would go on.
        """
        if not isinstance(dropped.exc_value, Stopped):
            earlier_hook(dropped)
            return
        arguments = (threading.get_ident(), dropped.exc_value.number)
        timer = threading.Timer(_REPEAT_AFTER_SECONDS, signal.pthread_kill, arguments)
        timers.append(timer)
        timer.start()
        stop_on_signals()

    sys.unraisablehook = repeat_signal
    stop_on_signals()
    try:
        yield
    finally:
        _ignore_signals()
        sys.unraisablehook = earlier_hook
        for timer in timers:
            timer.cancel()
            timer.join()
