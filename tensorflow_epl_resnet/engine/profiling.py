"""benchmark --profile, with TensorFlow's profiler."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

_PICOSECONDS_PER_SECOND = 1e12


def trace(folder: Path, run_steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Profile `run_steps`, and return each operator call's name and seconds.

    The trace, for TensorBoard or XProf, goes into `folder`. It has a plane, which is a set of
    events, for each device and for the host. The host's events are used only if there is no device.
    """
    with tf.profiler.experimental.Profile(str(folder)):
        run_steps()
    trace_file = next(folder.rglob("*.xplane.pb"))
    planes = xplane_pb2.XSpace.FromString(trace_file.read_bytes()).planes
    device_planes = [plane for plane in planes if plane.name.startswith("/device:")]

    calls = []
    for plane in device_planes or planes:
        for metadata, seconds in _list_events(plane):
            # On the host, only operators have a display name, which is their type.
            name = metadata.name if device_planes else metadata.display_name
            if name:
                calls.append((name, seconds))
    return calls


def _list_events(plane: Any) -> Iterator[tuple[Any, float]]:
    """Yield each event's metadata and seconds."""
    for line in plane.lines:
        for event in line.events:
            seconds = event.duration_ps / _PICOSECONDS_PER_SECOND
            yield plane.event_metadata[event.metadata_id], seconds
