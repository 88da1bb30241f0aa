"""Finding the scans among the files and folders that a user names."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from common.data.folders import ANY_SUFFIX, describe_others, list_entries, walk
from common.errors import UsageError
from tensorflow_vnet.imaging.files import (
    case_files,
    dicom,
    dicom_tree,
    image_files,
    reading,
    signatures,
    studies,
    volumes,
)
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.files.volumes import BadFileError
from tensorflow_vnet.imaging.sequences import Channel

_MAX_LISTED = 5
_GIVE = "Give NIfTI, NRRD or MHA files, DICOM series, images, or folders of them."


@dataclass
class _Findings:
    scans: dict[Path, Source] = field(default_factory=dict)
    unused: list[Path] = field(default_factory=list)  # files and series that are no channel
    errors: list[BadFileError] = field(default_factory=list)


def _list_candidates(folder: Path, others: Counter[str]) -> list[Path]:
    """Return the volumes and the DICOM files below a folder, and count the rest in `others`.

    Images count only in a folder without those, since beside them they are previews.
    """
    scans = []
    images = []
    for name in walk(folder, ANY_SUFFIX, others):
        path = folder / name
        is_volume = name.lower().endswith(volumes.SUFFIXES)
        if (is_volume or image_files.is_image(path)) and signatures.is_predicted_mask(path):
            others["predicted masks"] += 1
        elif is_volume or dicom.is_dicom(path):
            scans.append(path)
        elif image_files.is_image(path):
            images.append(path)
        else:
            others[path.suffix.lower() or "no extension"] += 1
    if scans:
        others.update(path.suffix.lower() for path in images)
    return scans or images


def _has_channels(file: Path) -> bool:
    """Return whether a file holds several channels by itself."""
    try:
        # The voxels are (x, y, z, channel). `is_literal` skips the checks of the geometry.
        return bool(volumes.read(file, is_literal=True).voxels.shape[3] > 1)
    except BadFileError:
        return False  # reading its scan reports it


def _drop_later_channels(files: Sequence[Path], channels: int) -> list[Path]:
    """Leave out files such as CASE_0001, which are read with their CASE_0000."""
    later = {path for file in files for path in reading.find_channel_files(file, channels)[1:]}
    if later and _has_channels(min(later)):  # then they are scans of their own
        return list(files)
    return [file for file in files if file not in later]


def _drop_masks(files: Sequence[Path], named: set[Path]) -> list[Path]:
    """Leave out the files that are called masks and lie beside a scan, unless they were `named`."""
    scans = {file for file in files if file in named or not case_files.is_mask(file)}
    folders = {file.parent for file in scans}
    return [file for file in files if file in scans or file.parent not in folders]


def _add_single_files(
    findings: _Findings, files: Sequence[Path], channel: Channel, named: set[Path]
) -> None:
    """Add a folder's files as scans, but for a case's other sequences beside the wanted one."""
    groups = [list(files)] if channel.patterns else case_files.group_by_name(files)
    unused = set()
    for group in groups:
        (candidates,) = case_files.list_candidates(group, [channel])
        if candidates:
            others = set(group) - set(candidates) - named
            unused |= {one for one in others if channel.patterns or case_files.describe(one).kind}
    findings.unused += sorted(unused)
    findings.scans |= {file: Source(file) for file in files if file not in unused}


def _add_channel_files(
    findings: _Findings, files: Sequence[Path], channels: Sequence[Channel]
) -> None:
    """Add the scans of a folder, which may have a file named after each channel, as in BraTS."""
    groups = case_files.group_by_name(files)
    has_whole_group = any(case_files.has_channels(group, channels) for group in groups)
    for group in groups if has_whole_group else [list(files)]:
        matches = [file for some in case_files.list_candidates(group, channels) for file in some]
        is_numbered = any(len(reading.find_channel_files(one, len(channels))) > 1 for one in group)
        if not matches and has_whole_group and not (is_numbered or _has_channels(group[0])):
            findings.unused += group
        elif not matches or is_numbered or _has_channels(matches[0]):
            findings.scans |= {file: Source(file) for file in group}
        else:
            try:
                first, *later = case_files.choose_files(group, channels)
            except BadFileError as error:
                findings.errors.append(error)
                continue
            names = tuple(channel.name for channel in channels)
            findings.scans[first] = Source(first, tuple(later), channel_names=names)
            findings.unused += [file for file in group if file not in (first, *later)]


def _add_files(
    findings: _Findings, files: Sequence[Path], channels: Sequence[Channel], named: set[Path]
) -> None:
    """Add the scans among volume files. The user has `named` some, and the others' folders."""
    scan_files = _drop_masks(files, named)
    findings.unused += sorted(set(files).difference(scan_files))
    names = [channel.name for channel in channels]
    takes_photos = image_files.are_photo_channels(names)
    for in_folder in case_files.group_by_folder(scan_files).values():
        if takes_photos:  # their names do not tell of channels
            findings.scans |= {file: Source(file) for file in in_folder}
        elif len(channels) == 1:
            _add_single_files(findings, in_folder, channels[0], named)
        else:
            _add_channel_files(findings, in_folder, channels)
    # The scans keep the order in which they were given, which main.py's pickle relies on.
    findings.scans = {file: findings.scans[file] for file in files if file in findings.scans}


def _add_series(
    findings: _Findings,
    all_series: Sequence[dicom_tree.Series],
    channels: Sequence[Channel],
    places: Sequence[Path],
) -> None:
    """Add the scans among the series. Those whose folder or slice is in `places` were named."""
    given = {*places, *(place.absolute() for place in places)}
    named = {one.place for one in all_series if not given.isdisjoint((one.place, *one.files))}
    choice = studies.choose_scans(all_series, channels, named)
    findings.errors += choice.errors
    findings.scans |= {
        scan[0].place: studies.create_source(scan, channels) for scan in choice.scans
    }
    used = {series.place for scan in choice.scans for series in scan}
    findings.unused += [series.place for series in all_series if series.place not in used]


def _describe_unused(unused: Sequence[Path]) -> list[str]:
    if not unused:
        return []
    names = [f"{path.parent.name}/{path.name}" for path in unused[:_MAX_LISTED]]
    return [
        f"{len(unused)} series or files are no channel of the network and get no mask, such as "
        f"{', '.join(names)}. --modality chooses others."
    ]


def find_scans(
    places: Sequence[Path], channels: Sequence[Channel]
) -> tuple[dict[Path, Source], list[str], list[BadFileError]]:
    """Return the scans at `places`, notes on the files left out, and errors of unusable ones.

    The scans are keyed by the file or folder that names them. The files or series of the
    network's `channels` count as one scan, and a patient's others as none.
    """
    files: list[Path] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. {_GIVE}")
        files += _list_candidates(place, others) if place.is_dir() else [place]
    slices = dict.fromkeys(filter(dicom.is_dicom, files))  # an ordered set
    volume_files = [file for file in files if file not in slices]
    findings = _Findings()
    _add_files(findings, _drop_later_channels(volume_files, len(channels)), channels, set(places))

    # A slice that is named stands for its series, so the files beside it are sorted too.
    neighbours: list[Path] = []
    for folder in dict.fromkeys(place.parent for place in places if place in slices):
        neighbours += filter(dicom.is_dicom, map(Path, list_entries(folder)))
    tree = dicom_tree.sort_out([*slices, *neighbours])
    given_series = [one for one in tree.series if any(file in slices for file in one.files)]
    _add_series(findings, given_series, channels, places)

    others += tree.others
    attached = sum(len(series.structure_sets) for series in tree.series)
    others["RTSTRUCT or SEG"] = attached + len(tree.orphans) + len(tree.ambiguous)
    notes = describe_others(+others, "scans")  # the plus drops counts of 0
    notes += _describe_unused(findings.unused)
    errors = tree.damaged + findings.errors
    if not (findings.scans or errors):
        raise UsageError(" ".join([*notes, f"predict found no scans. {_GIVE}"]))
    return findings.scans, notes, errors
