"""NRRD, MetaImage and DICOM through SimpleITK, which has (z, y, x) arrays and an LPS world."""

import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
import SimpleITK
from numpy.typing import NDArray

from common.scratch import scratch_folder
from tensorflow_vnet.imaging.files import dicom

SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
WRITER = "written_by"  # a field of the masks that this app writes
FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])  # between LPS and RAS
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)
_UNITS = re.compile(rb'^(?:space )?units: *(?:"" +)*"([^"]+)".*$', re.MULTILINE)
_MILLIMETRES = {"m": 1e3, "cm": 10, "mm": 1, "um": 1e-3, "μm": 1e-3, "nm": 1e-6, "micron": 1e-3}
_PREFIXES = {"centi": "c", "milli": "m", "micro": "u", "nano": "n"}

_GDCM = "GDCMImageIO"
Check = Callable[[Any], None]
Read = tuple[NDArray[np.float32], Any]

SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)  # what matters is checked here


def _reader(path: Path | str, kind: str = "") -> Any:
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(kind)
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


def unit_of(path: Path) -> tuple[float, bytes]:
    """Return the millimetres in an NRRD file's unit, which SimpleITK passes over, and its line."""
    if not path.name.lower().endswith((".nrrd", ".nhdr")):
        return 1, b""
    with path.open("rb") as file:
        found = _UNITS.search(file.read(1 << 20).replace(b"\r", b"").partition(b"\n\n")[0])
    if not found:
        return 1, b""
    name = re.sub("met(er|re)", "m", found[1].decode(errors="replace").casefold().removesuffix("s"))
    name = re.sub(f"^({'|'.join(_PREFIXES)})(?=m$)", lambda start: _PREFIXES[start[0]], name)
    if name not in _MILLIMETRES and name not in ("pixel", "voxel", "unknown", "???"):
        raise ValueError(f"its unit of length, {found[1].decode(errors='replace')}, is unknown")
    return _MILLIMETRES.get(name, 1), found[0]


def _affine(image: Any) -> NDArray[np.float64]:
    affine, axes = np.eye(4), image.GetDimension()
    affine[:3, :3] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return affine


def _header(kind: Any, affine: NDArray[np.float64], shape: tuple[int, ...]) -> Any:
    header = kind()
    header.set_data_shape(shape)
    header.set_xyzt_units("mm")
    header.set_sform(FLIP @ affine, "scanner")
    header.set_qform(FLIP @ affine, "scanner")
    return header


def _execute(reader: Any, first: Any, size: tuple[int, ...], kind: Any, check: Check) -> Read:
    """A fourth axis holds channels, as a vector in each voxel does."""
    if len(size) not in (3, 4):
        raise ValueError(f"it has {len(size)} axes in space, not 3")
    shape = (*size[:3], math.prod(size[3:]) * first.GetNumberOfComponents())
    check(_header(kind, _affine(first), shape))
    if first.GetNumberOfComponents() == 1:  # or a DICOM's rescaled values could be cut short
        reader.SetOutputPixelType(SimpleITK.sitkFloat32)
    image = reader.Execute()
    voxels = np.asarray(SimpleITK.GetArrayFromImage(image), np.float32)
    voxels = np.moveaxis(voxels, 0, 3) if size[3:] else voxels
    return voxels.reshape(*size[2::-1], -1).transpose(2, 1, 0, 3), _header(
        kind, _affine(image), shape
    )


def _read_series(images: dict[Path, Any], check: Check, is_literal: bool) -> Read:
    kind = nibabel.Nifti1Header
    paths, headers = list(images), list(images.values())
    is_enhanced = any(map(dicom.has_frames, headers))
    if len(paths) == 1 and (
        is_literal or (not is_enhanced and "SpacingBetweenSlices" in headers[0])
    ):
        reader = _reader(paths[0], _GDCM)
        return _execute(reader, reader, reader.GetSize(), kind, check)
    order, affine = dicom.stack_of(headers)
    size = (headers[0].Columns, headers[0].Rows, len(order))
    if is_enhanced:
        check(header := _header(kind, affine, (*size, 1)))
        return dicom.read_frames(images, order).T[..., None], header
    reader = SimpleITK.ImageSeriesReader()
    reader.SetFileNames([str(paths[index]) for index in order])
    reader.SetImageIO(_GDCM)
    return _execute(reader, _reader(paths[order[0]], _GDCM), size, kind, check)


def read(path: Path, images: dict[Path, Any], check: Check, is_literal: bool = False) -> Read:
    """Return the voxels (x, y, z, channel) and a NIfTI header, which `check` sees first.

    `images` has the headers of a DICOM series, and is empty for any other file.
    """
    try:
        if images:
            return _read_series(images, check, is_literal)
        reader = _reader(path)  # version 2 keeps the geometry in double precision
        return _execute(reader, reader, reader.GetSize(), nibabel.Nifti2Header, check)
    except RuntimeError as error:  # the cause follows lines about SimpleITK's source
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(re.sub(r".*ERROR: *(\w+\(\w+\): *)?", "", cause)) from error


def encode(
    values: NDArray[Any], header: Any, suffix: str, fields: dict[str, str], units: bytes = b""
) -> bytes:
    """Return a compressed file of `values` (x, y, z[, layer]) on the grid of `read`'s header."""
    affine = FLIP @ header.get_best_affine()
    image = SimpleITK.GetImageFromArray(values.swapaxes(0, 2), isVector=values.ndim == 4)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    for key, text in fields.items():
        image.SetMetaData(key, text)
    with scratch_folder() as scratch:
        SimpleITK.WriteImage(image, str(scratch / f"mask{suffix}"), useCompression=True)
        content = (scratch / f"mask{suffix}").read_bytes()
    return content.replace(b"\nkinds:", b"\n" + units + b"\nkinds:", 1) if units else content
