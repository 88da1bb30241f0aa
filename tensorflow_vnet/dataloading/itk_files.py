"""NRRD, MetaImage and DICOM through SimpleITK, which has (z, y, x) arrays and an LPS world."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK
from numpy.typing import NDArray

from common.files import entries
from common.scratch import scratch_folder

SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
WRITER = "written_by"  # a field of the masks that this app writes
_FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])  # between LPS and RAS
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)
_POSITION, _ORIENTATION = "0020|0032", "0020|0037"

SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)  # what matters is checked here


def _reader(path: Path | str) -> Any:
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def fields(path: Path) -> dict[str, str]:
    reader = _reader(path)
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def data_files(path: Path) -> list[Path]:
    """The file of voxels that a detached header names."""
    if path.suffix.lower() not in (".mhd", ".nhdr") or not path.is_file():
        return []
    with path.open("rb") as file:
        names = _DATA_FILE.findall(file.read(1 << 20))
    return [path.parent / name.decode(errors="replace") for name in names]


def is_dicom(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(132)[128:] == b"DICM" and path.name.upper() != "DICOMDIR"
    except OSError:
        return False


def is_series(folder: Path) -> bool:
    return folder.is_dir() and any(is_dicom(Path(entry)) for entry in entries(folder))


def _header(kind: Any, image: Any, shape: tuple[int, ...]) -> Any:
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    header = kind()
    header.set_data_shape(shape)
    header.set_xyzt_units("mm")
    header.set_sform(_FLIP @ affine, "scanner")
    header.set_qform(_FLIP @ affine, "scanner")
    return header


def _check_positions(slices: list[Any]) -> None:
    """SimpleITK would lay uneven or tilted slices on an even, upright grid."""

    def numbers(tag: str) -> NDArray[np.float64]:
        if not all(one.HasMetaDataKey(tag) for one in slices):
            raise ValueError("its slices do not say where they lie")
        return np.array([one.GetMetaData(tag).split("\\") for one in slices], np.float64)

    steps, sides = np.diff(numbers(_POSITION), axis=0), numbers(_ORIENTATION)
    if np.ptp(sides, axis=0).max() > 1e-3:
        raise ValueError("its slices are not parallel; remove any localiser image")
    normal = np.cross(sides[0, :3], sides[0, 3:])
    gaps = np.abs(steps @ normal)
    if gaps.min() < 1e-3:
        raise ValueError("two slices lie at one position, as with a duplicate or a time series")
    if np.abs(gaps - np.median(gaps)).max() > 0.1 * np.median(gaps):
        apart = f"{gaps.min():.3g} to {gaps.max():.3g} mm apart"
        raise ValueError(f"its slices are {apart}, as when one is missing")
    tilt = np.degrees(np.arccos(min(1, gaps.sum() / np.linalg.norm(steps.sum(0)))))
    if tilt > 0.5:
        raise ValueError(f"it has a gantry tilt of {tilt:.0f} degrees, which dcm2niix can undo")


def _open_series(folder: Path) -> tuple[Any, Any, tuple[int, ...]]:
    """Return the reader of the whole, that of the first file, and the size."""
    series = SimpleITK.ImageSeriesReader.GetGDCMSeriesIDs(str(folder))
    if len(series) != 1:
        raise ValueError(f"it holds {len(series)} DICOM series; give each series its own folder")
    names = SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(folder), series[0])
    slices = [_reader(name) for name in names]
    if (count := sum(is_dicom(Path(entry)) for entry in entries(folder))) > len(names):
        raise ValueError(f"{count - len(names)} of its DICOM files are damaged or hold no image")
    if len(slices) == 1:
        return slices[0], slices[0], slices[0].GetSize()
    _check_positions(slices)
    reader = SimpleITK.ImageSeriesReader()
    reader.SetFileNames(names)
    return reader, slices[0], (*slices[0].GetSize()[:2], len(slices))


def read(path: Path, check: Callable[[Any], None]) -> tuple[NDArray[np.float32], Any]:
    """Return the voxels (x, y, z, channel) and a NIfTI header, which `check` sees first."""
    try:
        if path.is_dir():
            (reader, first, size), kind = _open_series(path), nibabel.Nifti1Header
        else:  # version 2 keeps the geometry in double precision
            reader = first = _reader(path)
            size, kind = first.GetSize(), nibabel.Nifti2Header
        if len(size) != 3:
            raise ValueError(f"it has {len(size)} axes in space, not 3")
        shape = (*size, first.GetNumberOfComponents())
        check(_header(kind, first, shape))
        if shape[3] == 1:  # or a DICOM's rescaled values could be cut to whole numbers
            reader.SetOutputPixelType(SimpleITK.sitkFloat32)
        image = reader.Execute()
    except RuntimeError as error:  # the cause follows lines about SimpleITK's source
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(re.sub(r".*ERROR: *(\w+\(\w+\): *)?", "", cause)) from error
    voxels = np.asarray(SimpleITK.GetArrayFromImage(image), np.float32)
    header = _header(kind, image, shape)
    return voxels.reshape(*size[::-1], -1).transpose(2, 1, 0, 3), header


def encode(values: NDArray[Any], header: Any, suffix: str, writer: str) -> bytes:
    """Return a compressed file of `values` (x, y, z) on the grid of a header from `read`."""
    affine, image = _FLIP @ header.get_best_affine(), SimpleITK.GetImageFromArray(values.T)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    image.SetMetaData(WRITER, writer)
    with scratch_folder() as scratch:
        SimpleITK.WriteImage(image, str(scratch / f"mask{suffix}"), useCompression=True)
        return (scratch / f"mask{suffix}").read_bytes()
