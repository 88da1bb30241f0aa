"""Finding the scans among the files and folders that a user names."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from common.data.folders import ANY_SUFFIX, describe_others, list_entries, walk
from common.errors import UsageError
from tensorflow_vnet.imaging.files import dicom, dicom_tree, reading, volumes
from tensorflow_vnet.imaging.files.reading import Source
from tensorflow_vnet.imaging.files.volumes import BadFileError

_GIVE = "Give NIfTI, NRRD or MHA files, DICOM series, or folders of them."


def _list_candidates(folder: Path, others: Counter[str]) -> Iterator[Path]:
    """Yield the volumes and the DICOM files below a folder, and count the rest in `others`."""
    for name in walk(folder, ANY_SUFFIX, others):
        path = folder / name
        if name.lower().endswith(volumes.SUFFIXES):
            if volumes.is_predicted_mask(path):
                others["predicted masks"] += 1
            else:
                yield path
        elif dicom.is_dicom(path):
            yield path
        else:
            others[path.suffix.lower() or "no extension"] += 1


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


def find_scans(
    places: Sequence[Path], channels: int
) -> tuple[dict[Path, Source], list[str], list[BadFileError]]:
    """Return the scans at `places`, notes on the files left out, and errors of damaged files.

    The scans are keyed by the file or folder that names them. `channels` is the number that the
    network takes, so that a scan's numbered channel files count as one scan.
    """
    files: list[Path] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. {_GIVE}")
        files += _list_candidates(place, others) if place.is_dir() else [place]
    slices = dict.fromkeys(filter(dicom.is_dicom, files))  # an ordered set
    volume_files = [file for file in files if file not in slices]
    scans = {file: Source(file) for file in _drop_later_channels(volume_files, channels)}

    # A slice that is named stands for its series, so the files beside it are sorted too.
    neighbours: list[Path] = []
    for folder in dict.fromkeys(place.parent for place in places if place in slices):
        neighbours += filter(dicom.is_dicom, map(Path, list_entries(folder)))
    tree = dicom_tree.sort_out([*slices, *neighbours])
    for series in tree.series:
        if any(file in slices for file in series.files):
            scans[series.place] = series.source

    others += tree.others
    attached = sum(len(series.structure_sets) for series in tree.series)
    others["RTSTRUCT or SEG"] = attached + len(tree.orphans) + len(tree.ambiguous)
    notes = describe_others(+others, "scans")  # the plus drops counts of 0
    if not (scans or tree.damaged):
        raise UsageError(" ".join([*notes, f"predict found no scans. {_GIVE}"]))
    return scans, notes, tree.damaged
