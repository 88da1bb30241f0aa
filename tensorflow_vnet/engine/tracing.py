"""benchmark --profile, with TensorFlow's profiler."""

from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2

_PICOSECONDS_PER_SECOND = 1e12


def trace(folder: Path, run_steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for TensorBoard or XProf, and return each operator call's name and seconds.

    A trace has a plane for each device and the host, a line for each thread or stream, and
    events on the lines. The host counts only where there is no device.
    """
    with tf.profiler.experimental.Profile(str(folder)):
        run_steps()
    trace_file = next(folder.rglob("*.xplane.pb"))
    planes = xplane_pb2.XSpace.FromString(trace_file.read_bytes()).planes
    device_planes = [plane for plane in planes if plane.name.startswith("/device:")]
    calls = []
    for plane in device_planes or planes:
        for line in plane.lines:
            for event in line.events:
                metadata = plane.event_metadata[event.metadata_id]
                # On the host, only operators have a display name: their type.
                name = metadata.name if device_planes else metadata.display_name
                if name:
                    calls.append((name, event.duration_ps / _PICOSECONDS_PER_SECOND))
    return calls
