"""Reading a scan with all its channels, by the rules of a run."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import placement, profiles, volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

FIRST_CHANNEL = "_0000"  # nnU-Net keeps each channel in a numbered file


class Rules(NamedTuple):
    """The settings by which cases are read."""

    mask_geometry: str = "own"
    is_literal: bool = False
    correct_ct: bool = True
    has_basic_dicom: bool = False
    channel_order: tuple[int, ...] = ()  # for each of the network's channels, the scan's

    @property
    def reorders_channels(self) -> bool:
        return self.channel_order != tuple(sorted(self.channel_order))

    @classmethod
    def of(cls, config: Config) -> "Rules":
        return cls(
            mask_geometry=config.mask_geometry,
            is_literal=config.case_rules == "literal",
            correct_ct=config.correct_ct,
            has_basic_dicom=config.dicom_rules == "basic",
        )


class Source(NamedTuple):
    path: Path  # a file, the first channel's file, or a DICOM series' folder or one of its files
    channels: tuple[Path, ...] = ()  # the later channels' files, unless they are numbered
    slices: tuple[Path, ...] = ()  # a DICOM series' files, if they are known

    def read(self, is_literal: bool = False) -> Volume:
        """Read the first file or series as it is."""
        return volumes.read(self.path, is_literal, self.slices)


def relative_names(paths: Sequence[Path]) -> list[str]:
    """Files' names, below the deepest folder that holds them all."""
    plain = [Path(os.path.abspath(path)) for path in paths]
    top = os.path.commonpath([path.parent for path in plain] or [Path()])
    return [str(path.relative_to(top)) for path in plain]


def channel_files(first: Path, channels: int) -> list[Path]:
    """A scan's files: those numbered from `first` on or, if there are none, `first` alone."""
    stem = volumes.stem(first.name)
    start, suffix = stem.removesuffix(FIRST_CHANNEL), first.name[len(stem) :]
    later = [first.with_name(f"{start}_{number:04}{suffix}") for number in range(1, channels)]
    return [first, *later] if start != stem and any(map(Path.exists, later)) else [first]


def read_scan(source: Source, modalities: Sequence[str], rules: Rules = Rules()) -> Volume:
    """Read a scan whose channels lie on a fourth axis, in listed files or in numbered ones."""
    scan = source.read(rules.is_literal)
    files = source.channels or channel_files(source.path, len(modalities))[1:]
    if scan.voxels.shape[3] == 1 and files:
        others = [placement.on_grid(volumes.read(f, rules.is_literal), scan).voxels for f in files]
        scan = replace(scan, voxels=np.concatenate([scan.voxels, *others], axis=3))
    return with_modalities(scan, modalities, rules)


def with_modalities(scan: Volume, modalities: Sequence[str], rules: Rules) -> Volume:
    """Check the number of channels, put them in order, and bring a CT to Hounsfield units."""
    if (count := scan.voxels.shape[3]) != len(modalities):
        expected = f"{len(modalities)} ({', '.join(modalities)})"
        raise BadFileError(scan.path, f"it has {count} channels, not {expected}")
    if rules.reorders_channels:
        scan = replace(scan, voxels=scan.voxels[..., list(rules.channel_order)])
    is_ct = [rules.correct_ct and profiles.is_ct(modality) for modality in modalities]
    offsets = [own and profiles.has_offset(scan.voxels[..., n]) for n, own in enumerate(is_ct)]
    if any(offsets):
        voxels = scan.voxels - np.array(offsets, np.float32) * profiles.OFFSET
        scan = replace(scan, voxels=voxels, mended={"offset": 1})
    return scan
