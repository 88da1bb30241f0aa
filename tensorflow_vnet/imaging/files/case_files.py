"""The files in one case's folder, as in BraTS and KiTS: which is a mask, and which a channel.

A file's *role* is its name without the extension, and without its folder's name at the start.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from tensorflow_vnet.imaging import sequences
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.sequences import Channel, Description

_MASK_WORD = "(seg|segmentation|masks?|labels?|gt|truth|ground_?truth)"
_MASK_ROLE = re.compile(rf"(^|[ _.-]){_MASK_WORD}$", re.IGNORECASE)
_LAST_WORD = re.compile(r"[^ _.-]*$")


def get_role(file: Path) -> str:
    stem = volumes.strip_extension(file.name)
    return re.sub(rf"^{re.escape(file.absolute().parent.name)}[ _.-]+(?=.)", "", stem)


def describe(file: Path) -> Description:
    return Description.of_file(get_role(file))


def is_mask(file: Path) -> bool:
    """Return whether a file's name ends in a word for a mask."""
    return volumes.is_segmentation(file) or bool(_MASK_ROLE.search(get_role(file)))


def group_by_folder(files: Iterable[Path]) -> dict[Path, list[Path]]:
    by_folder = defaultdict(list)
    for file in files:
        by_folder[file.parent].append(file)
    return by_folder


def group_by_name(files: Iterable[Path]) -> list[list[Path]]:
    """Return the groups of a folder's files whose names differ only in their last word."""
    groups = defaultdict(list)
    for file in files:
        groups[_LAST_WORD.sub("", volumes.strip_extension(file.name))].append(file)
    return list(groups.values())


def list_candidates(files: Sequence[Path], channels: Sequence[Channel]) -> list[list[Path]]:
    """Return, for each channel, the files that may be it.

    A network's words may be those of DICOM series. If they fit no file, its name alone will do.
    """
    candidates_by_channel = []
    for channel in channels:
        namesakes = [file for file in files if channel.is_called(describe(file))]
        matches = [file for file in files if channel.matches(describe(file))]
        name = sequences.fold_channel_name(channel.name)
        by_name = [file for file in files if sequences.fold_channel_name(get_role(file)) == name]
        candidates_by_channel.append(namesakes or matches or by_name)
    return sequences.drop_taken(candidates_by_channel)


def has_channels(files: Sequence[Path], channels: Sequence[Channel]) -> bool:
    """Return whether there is exactly one file for each channel."""
    return all(len(candidates) == 1 for candidates in list_candidates(files, channels))


def choose_files(files: Sequence[Path], channels: Sequence[Channel]) -> list[Path]:
    """Return a case's file for each channel, and refuse a case with none or several for one."""
    chosen = []
    for channel, candidates in zip(channels, list_candidates(files, channels), strict=True):
        if len(candidates) != 1:
            matches = [file.name for file in candidates]
            everything = [file.name for file in files]
            cause = sequences.describe_mismatch(channel, matches, everything, "files")
            raise BadFileError(files[0].parent, cause)
        chosen += candidates
    return chosen
