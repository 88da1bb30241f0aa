"""Telling a time series from a scan with several channels, and cutting it into its frames.

Both have a fourth axis. A TIFF says which it is. In other formats it can be time only if the
network takes one channel.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import channels
from tensorflow_vnet.imaging.files import nifti, reading, volumes
from tensorflow_vnet.imaging.files.reading import Rules, Source
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

_MAX_SEQUENCES = 4  # of one examination, which a file may hold as its channels


def _split_movie(movie: Volume) -> list[Volume]:
    """Return each page of a movie as an image."""
    assert movie.image_info
    info = replace(movie.image_info, is_movie=False)
    pages = np.split(movie.as_stored(movie.voxels), movie.stored_shape[2], axis=2)
    return [volumes.create_from_image(movie.path, page, info) for page in pages]


def _count_frames(config: Config, scan: Volume, channel_count: int) -> int:
    """Return how many frames lie on a scan's fourth axis, and refuse one that leaves it open."""
    if scan.image_info:
        return scan.image_info.frames
    count = int(scan.voxels.shape[3])
    if channel_count > 1 or count == 1:
        return 1
    if config.time_series:
        return count
    are_named = len(channels.read_names_beside(scan.path)) == count
    if not are_named and (count > _MAX_SEQUENCES or nifti.has_time_axis(scan.header)):
        return count
    cause = f"it has {count} channels, not 1. If they are points in time, pass --time-series"
    raise BadFileError(scan.path, cause)


def _split(config: Config, scan: Volume, channel_count: int) -> list[Volume]:
    """Return the frames of a time series, or else the scan alone.

    `channel_count` is the number of channels that the network takes.
    """
    info = scan.image_info
    is_stack = info and info.frames == 1 and scan.stored_shape[2] > 1
    if info and is_stack and config.flat and (info.is_movie or config.time_series):
        return _split_movie(scan)
    frames = np.split(scan.voxels, _count_frames(config, scan, channel_count), axis=3)
    return [replace(scan, voxels=voxels) for voxels in frames]


def split_frames(
    config: Config, scan: Volume, modalities: Sequence[str], rules: Rules
) -> list[Volume]:
    """Return the frames of a scan in memory, as a network of those `modalities` takes them."""
    frames = _split(config, scan, len(modalities))
    return [reading.conform_to_modalities(frame, modalities, rules) for frame in frames]


def read_frames(
    config: Config, source: Source, modalities: Sequence[str], rules: Rules
) -> list[Volume]:
    """Read the frames of a time series. Any other scan is one frame."""
    return split_frames(config, reading.read_channels(source, modalities, rules), modalities, rules)
