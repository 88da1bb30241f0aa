"""Keeping the frameworks' chatter off the console."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from common import watchdog


@contextmanager
def silence_output() -> Iterator[None]:
    """Divert what Python and native code print to the rank's log, unless REPRISE_VERBOSE is set.

    The file descriptors themselves are redirected, since native code ignores `sys.stdout`.
    """
    if os.environ.get("REPRISE_VERBOSE"):
        yield
        return
    streams = {1: sys.stdout, 2: sys.stderr}  # by file descriptor
    originals = {descriptor: os.dup(descriptor) for descriptor in streams}
    with open(watchdog.open_log(), "w") as sink:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(sink.fileno(), descriptor)
    try:
        yield
    finally:
        for descriptor, stream in streams.items():
            stream.flush()
            os.dup2(originals[descriptor], descriptor)
            os.close(originals[descriptor])
