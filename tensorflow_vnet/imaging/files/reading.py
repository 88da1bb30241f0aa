"""Reading a scan with all its channels, by the rules of a run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import (
    alignment,
    image_files,
    placement,
    profiles,
    volumes,
)
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

FIRST_CHANNEL = "_0000"  # nnU-Net keeps each channel in a numbered file


class Rules(NamedTuple):
    """The settings by which cases are read."""

    mask_geometry: str = "own"  # or "scan", to lay a mask on its scan whatever its header says
    is_literal: bool = False  # for runs of early releases: files are taken as they are
    correct_ct: bool = True  # subtract 1024 from a CT that has it added
    has_basic_dicom: bool = False  # for runs of earlier releases: their rules for DICOM
    channel_order: tuple[int, ...] = ()  # for each of the network's channels, the scan's
    assume_aligned: bool = False  # trust the coordinates of channels on other grids

    @property
    def reorders_channels(self) -> bool:
        return self.channel_order != tuple(sorted(self.channel_order))

    @classmethod
    def from_config(cls, config: Config) -> "Rules":
        return cls(
            mask_geometry=config.mask_geometry,
            is_literal=config.case_rules == "literal",
            correct_ct=config.correct_ct,
            has_basic_dicom=config.dicom_rules == "basic",
            assume_aligned=config.assume_aligned,
        )


class Source(NamedTuple):
    path: Path  # a file, the first channel's file, or a DICOM series' folder or one of its files
    channels: tuple[Path, ...] = ()  # the later channels' files, unless they are numbered
    slices: tuple[Path, ...] = ()  # a DICOM series' files, if they are known
    later_series: tuple[tuple[Path, ...], ...] = ()  # the files of each later channel's series
    # Each structure set that was drawn on another series than the first, with that series' files.
    drawn_on: tuple[tuple[Path, tuple[Path, ...]], ...] = ()
    channel_names: tuple[str, ...] = ()  # if the channels were found by their names

    def read(self, *, is_literal: bool = False) -> Volume:
        """Read the first file or series. With `is_literal`, its geometry is taken unchecked."""
        volume = volumes.read(self.path, is_literal=is_literal, slices=self.slices)
        return replace(volume, drawn_on=dict(self.drawn_on))


def list_relative_names(paths: Sequence[Path]) -> list[str]:
    """Return the files' paths below the deepest folder that holds them all."""
    absolute = [Path(os.path.abspath(path)) for path in paths]
    top = os.path.commonpath([path.parent for path in absolute] or [Path()])
    return [str(path.relative_to(top)) for path in absolute]


def find_channel_files(first: Path, channels: int) -> list[Path]:
    """Return the files of a scan with that many `channels`, given its `first` file.

    They are CASE_0000, CASE_0001 and so on. If no later one exists, `first` is the only file.
    """
    stem = volumes.strip_extension(first.name)
    if not stem.endswith(FIRST_CHANNEL):
        return [first]
    case_name = stem.removesuffix(FIRST_CHANNEL)
    suffix = first.name.removeprefix(stem)
    later = [first.with_name(f"{case_name}_{number:04}{suffix}") for number in range(1, channels)]
    return [first, *later] if any(file.exists() for file in later) else [first]


def _list_later_channels(source: Source, channels: int) -> list[Source]:
    """Return the series or the files of a scan's channels after the first."""
    if source.later_series:
        return [Source(files[0], slices=files) for files in source.later_series]
    return list(map(Source, source.channels or find_channel_files(source.path, channels)[1:]))


def _add_channel(scan: Volume, channel: Volume, rules: Rules) -> Volume:
    """Return the scan with one more channel, which is brought onto its grid."""
    if rules.has_basic_dicom:
        channel = placement.place_on_grid(channel, scan)
    else:
        channel = alignment.align(channel, scan, assume_aligned=rules.assume_aligned)
    voxels = np.concatenate([scan.voxels, channel.voxels], axis=3)
    return replace(scan, voxels=voxels, mended={**scan.mended, **channel.mended})


def read_channels(source: Source, modalities: Sequence[str], rules: Rules) -> Volume:
    """Read a scan whose channels lie on a fourth axis, or in several files or series."""
    scan = source.read(is_literal=rules.is_literal)
    if rules.has_basic_dicom and volumes.UNEVEN_SLICES in scan.mended:
        raise BadFileError(scan.path, "it has several slice distances, which only a new run reads")
    if scan.voxels.shape[3] == 1:
        for later in _list_later_channels(source, len(modalities)):
            scan = _add_channel(scan, later.read(is_literal=rules.is_literal), rules)
    return scan


def read_scan(source: Source, modalities: Sequence[str], rules: Rules = Rules()) -> Volume:
    """Read a scan with all its channels, as a network of those `modalities` takes it."""
    return conform_to_modalities(read_channels(source, modalities, rules), modalities, rules)


def _conform_colours(scan: Volume, modalities: Sequence[str]) -> Volume:
    """Return a colour image in grey, or a grey one in colour, if the other is asked for."""
    if not scan.image_info:
        return scan
    count = scan.voxels.shape[3]
    if count == 1 and image_files.are_colours(modalities):
        return replace(scan, voxels=scan.voxels.repeat(len(modalities), axis=3))
    if scan.image_info.is_colour and count == 3 and len(modalities) == 1:
        if not np.ptp(scan.voxels, axis=3).any():
            return replace(scan, voxels=scan.voxels[..., :1])
        grey = image_files.to_grey(scan.voxels)
        return replace(scan, voxels=grey, mended={**scan.mended, "colour": 1})
    return scan


def conform_to_modalities(scan: Volume, modalities: Sequence[str], rules: Rules) -> Volume:
    """Check the number of channels, put them in order, and bring a CT to Hounsfield units."""
    scan = _conform_colours(scan, modalities)
    count = scan.voxels.shape[3]
    if count != len(modalities):
        expected = f"{len(modalities)} ({', '.join(modalities)})"
        raise BadFileError(scan.path, f"it has {count} channels, not {expected}")
    if rules.reorders_channels:
        scan = replace(scan, voxels=scan.voxels[..., list(rules.channel_order)])
    if not rules.correct_ct:
        return scan
    offsets = np.zeros(count, np.float32)
    for channel, modality in enumerate(modalities):
        if profiles.is_ct(modality) and profiles.has_offset(scan.voxels[..., channel]):
            offsets[channel] = profiles.OFFSET
    if offsets.any():
        scan = replace(scan, voxels=scan.voxels - offsets, mended={**scan.mended, "offset": 1})
    return scan
