"""A task with a folder for each case, which holds its scan or channels and its mask.

KiTS has case_00000/imaging.nii.gz and segmentation.nii.gz. BraTS has CASE/CASE_flair.nii.gz, three
more sequences, and CASE_seg.nii.gz. A file's *role* is what its name adds to that of its folder.
"""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from common.data.folders import walk
from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.task import Case, Task, parse_labels
from tensorflow_vnet.imaging import sequences
from tensorflow_vnet.imaging.files import case_files, reading, volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.sequences import Channel


class CaseFolder(NamedTuple):
    path: Path
    scans: list[Path]
    masks: list[Path]

    @property
    def has_masks_named_after_scans(self) -> bool:
        """Whether a mask's name is a scan's with an ending, as in a.nii and a_seg.nii."""
        scan_stems = tuple(volumes.strip_extension(scan.name) for scan in self.scans)
        return any(mask.name.startswith(scan_stems) for mask in self.masks)


def _sort_files(folder: Path, files: Sequence[Path], mask_name: str | None) -> CaseFolder:
    """Divide a folder's files into scans and masks. `mask_name` has words of the mask's name."""
    masks = [file for file in files if case_files.is_mask(file)]
    scans = [file for file in files if file not in masks]
    if mask_name:
        wanted = Channel("mask", (volumes.strip_extension(mask_name),))
        (masks,) = case_files.list_candidates(files, [wanted])
    return CaseFolder(folder, [scan for scan in scans if scan not in masks], masks)


def find(top: Path, mask_name: str | None = None) -> list[CaseFolder]:
    """Return the folders below `top` with scans, or none if none of them has a mask too.

    What lies below a case, as KiTS's single annotations do, is no case of its own.
    """
    files = (top / name for name in walk(top, volumes.SUFFIXES, others=Counter()))
    by_folder = case_files.group_by_folder(files)
    folders = [_sort_files(folder, inside, mask_name) for folder, inside in by_folder.items()]
    complete = {folder.path for folder in folders if folder.scans and folder.masks}
    if len(complete) > 1:
        complete.discard(top)  # such as a template with its mask, beside the cases
        folders = [folder for folder in folders if folder.path != top]
    if not complete:
        return []
    return [one for one in folders if one.scans and complete.isdisjoint(one.path.parents)]


def _get_mask(folder: CaseFolder) -> Path:
    """Return a case's mask, and refuse a case with several."""
    if len(folder.masks) > 1:
        names = ", ".join(mask.name for mask in folder.masks)
        remedy = "Choose one by words of its name, with --mask-name"
        if folder.has_masks_named_after_scans:
            remedy += ". If each is of another scan, give the top folder as --images and as --masks"
        raise UsageError(f"{folder.path} has several masks: {names}. {remedy}.")
    return folder.masks[0]


def _find_channels(
    folders: Sequence[CaseFolder], network_channels: Sequence[Channel]
) -> list[Channel]:
    """Return the channels of cases with several scans, if nobody has named any.

    They are a network's if the files fit those, or else the kinds of scan that the names state. A
    file of another name might be a second mask, from which the network would learn the answer.
    """
    channels = list(network_channels)
    if channels and any(case_files.has_channels(folder.scans, channels) for folder in folders):
        return channels
    kinds = set()
    for folder in folders:
        kinds_here = [case_files.describe(scan).kind for scan in folder.scans]
        if not all(kinds_here) or len(set(kinds_here)) < len(kinds_here):
            roles = [case_files.get_role(scan) for scan in folder.scans]
            raise UsageError(
                f"{folder.path} holds {', '.join(roles)} beside its mask. Name the channels among "
                f"them with --modality, as in --modality {','.join(roles[:2])}."
            )
        kinds.update(kinds_here)
    return [Channel(kind) for kind in sorted(kinds)]


def _name_only_channel(scans: Sequence[Path]) -> list[str]:
    """Return the kind that the names of all these scans state, or nothing."""
    kinds = {case_files.describe(scan).kind for scan in scans}
    return list(kinds) if len(kinds) == 1 and all(kinds) else []


def read(
    config: Config, all_folders: Sequence[CaseFolder], network_channels: Sequence[Channel]
) -> Task:
    """Return a task with a case for each of the folders that has a mask."""
    top = config.data or config.masks
    assert top
    folders = [folder for folder in all_folders if folder.masks]
    mask_by_folder = {folder.path: _get_mask(folder) for folder in folders}
    channels = sequences.parse_channels(config.channel_entries)
    has_single_files = all(len(folder.scans) == 1 for folder in folders)
    if not (channels or has_single_files):
        channels = _find_channels(folders, network_channels)

    cases = []
    notes: list[str] = []
    case_names = reading.list_relative_names([folder.path for folder in folders])
    for case_name, folder in zip(case_names, folders, strict=True):
        try:
            files = folder.scans
            if not has_single_files:
                files = case_files.choose_files(folder.scans, channels)
        except BadFileError as error:
            volumes.skip_or_raise(config, error, notes.append)
            continue
        cases.append(Case(case_name, files[0], mask_by_folder[folder.path], tuple(files[1:])))
    if not cases:
        raise UsageError("\n".join([f"no case in {top} has all its channels.", *notes]))

    words = {}
    if has_single_files:  # the names then only say what that file holds
        modalities = config.channel_names or _name_only_channel([case.image for case in cases])
    else:
        files_by_channel = zip(*((case.image, *case.channels) for case in cases), strict=True)
        modalities = []
        for channel, channel_files in zip(channels, files_by_channel, strict=True):
            by_folder = {str(file.parent): case_files.describe(file) for file in channel_files}
            name = channel.name_for(list(by_folder.values()))
            modalities.append(name)
            words[name] = channel.list_shared_words(list(by_folder.items()))
            notes.append(f"Channel {name}: files such as {channel_files[0].name}")
    if unmasked := [folder.path.name for folder in all_folders if not folder.masks]:
        notes.append(f"Folders with no mask, left out ({len(unmasked)}): {', '.join(unmasked)}")
    labels = parse_labels(config.labels)
    return Task(top.name, labels, modalities, cases, notes=notes, channel_words=words)
