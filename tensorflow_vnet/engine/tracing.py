"""benchmark --profile, with TensorFlow's profiler."""

from collections.abc import Callable
from pathlib import Path

import tensorflow as tf
from tensorflow.tsl.profiler.protobuf import xplane_pb2


def trace(folder: Path, steps: Callable[[], None]) -> list[tuple[str, float]]:
    """Write a trace for TensorBoard or XProf, and return each operator's seconds."""
    with tf.profiler.experimental.Profile(str(folder)):
        steps()
    planes = xplane_pb2.XSpace.FromString(next(folder.rglob("*.xplane.pb")).read_bytes()).planes
    devices = [plane for plane in planes if plane.name.startswith("/device:")]
    events = [
        (plane.event_metadata[event.metadata_id], event.duration_ps / 1e12)
        for plane in devices or planes
        for line in plane.lines
        for event in line.events
    ]
    # On the host, only operators have a display name: their type.
    named = ((about.name if devices else about.display_name, seconds) for about, seconds in events)
    return [(name, seconds) for name, seconds in named if name]
