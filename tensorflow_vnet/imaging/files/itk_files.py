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
from tensorflow_vnet.imaging.files import dicom, silence, slice_gaps

SUFFIXES = (".seg.nrrd", ".nrrd", ".nhdr", ".mha", ".mhd")
WRITER = "written_by"  # a field of the masks that this app writes
# Turns ITK's world coordinates (LPS: x to the left, y to the back) into NIfTI's (RAS), and back.
FLIP = np.diag([-1.0, -1.0, 1.0, 1.0])
_DATA_FILE = re.compile(rb"^(?:ElementDataFile *=|data ?file:) *(.+?)\s*$", re.MULTILINE)
_UNITS = re.compile(rb'^(?:space )?units: *(?:"" +)*"([^"]+)".*$', re.MULTILINE)
_MILLIMETRES = {"m": 1e3, "cm": 10, "mm": 1, "um": 1e-3, "μm": 1e-3, "nm": 1e-6, "micron": 1e-3}
_PREFIXES = {"centi": "c", "milli": "m", "micro": "u", "nano": "n"}

_NO_UNITS = ("pixel", "voxel", "unknown", "???")
_MAX_HEADER_BYTES = 1 << 20
_GDCM = "GDCMImageIO"
Check = Callable[[Any], None]  # refuses a NIfTI header, before the voxels take any memory
Read = tuple[NDArray[np.float32], Any]  # the voxels (x, y, z, channel), and a NIfTI header


def _open_reader(path: Path | str, image_io: str = "") -> Any:
    """Return a reader that has read the file's header, but not its voxels."""
    reader = SimpleITK.ImageFileReader()
    reader.SetFileName(str(path))
    reader.SetImageIO(image_io)
    reader.ReadImageInformation()
    return reader


@silence.silence_libraries()
def read_header_fields(path: Path) -> dict[str, str]:
    """Return the text fields of a file's header."""
    reader = _open_reader(path)
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def find_data_files(path: Path) -> list[Path]:
    """Return the files of voxels that a detached header names, and none for any other file."""
    if path.suffix.lower() not in (".mhd", ".nhdr") or not path.is_file():
        return []
    with path.open("rb") as file:
        names = _DATA_FILE.findall(file.read(_MAX_HEADER_BYTES))
    return [path.parent / name.decode(errors="replace") for name in names]


def parse_unit(written: str) -> float | None:
    """Return the mm in a unit of length, or None for a word such as pixel. Refuse any other."""
    # Shorten a name such as Millimetres to mm.
    unit = re.sub("met(er|re)", "m", written.casefold().removesuffix("s"))
    for prefix, letter in _PREFIXES.items():
        if unit == f"{prefix}m":
            unit = f"{letter}m"
    if unit not in _MILLIMETRES and unit not in _NO_UNITS:
        raise ValueError(f"its unit of length, {written}, is unknown")
    return _MILLIMETRES.get(unit)


def read_unit(path: Path) -> tuple[float, bytes]:
    """Return an NRRD file's unit of length in mm, and the header line that states it.

    SimpleITK ignores that line. Any other file, or one without a unit, gives 1 and an empty line.
    """
    if not path.name.lower().endswith((".nrrd", ".nhdr")):
        return 1, b""
    with path.open("rb") as file:
        header, _, _ = file.read(_MAX_HEADER_BYTES).replace(b"\r", b"").partition(b"\n\n")
    line = _UNITS.search(header)
    if not line:
        return 1, b""
    return parse_unit(line.group(1).decode(errors="replace")) or 1, line[0]


def _get_affine(image: Any) -> NDArray[np.float64]:
    """Return the matrix from indices to LPS, of an image or of its reader."""
    axes = image.GetDimension()
    affine = np.eye(4)
    affine[:3, :3] = (np.reshape(image.GetDirection(), (axes, axes)) * image.GetSpacing())[:3, :3]
    affine[:3, 3] = image.GetOrigin()[:3]
    return affine


def _make_header(header_class: Any, affine: NDArray[np.float64], shape: tuple[int, ...]) -> Any:
    """Return a NIfTI header for a grid whose `affine` leads to LPS."""
    header = header_class()
    header.set_data_shape(shape)
    header.set_xyzt_units("mm")
    header.set_sform(FLIP @ affine, "scanner")
    header.set_qform(FLIP @ affine, "scanner")
    return header


def _read_voxels(
    reader: Any, first_file: Any, size: tuple[int, ...], header_class: Any, check: Check
) -> Read:
    """Return the voxels (x, y, z, channel) that `reader` reads, and a NIfTI header for them.

    `first_file` is a reader of the first file, which gives the geometry, and `size` is that of the
    whole volume. `check` sees the header before any voxels are read. A fourth axis holds channels,
    as a vector in each voxel does.
    """
    if len(size) not in (3, 4):
        raise ValueError(f"it has {len(size)} axes in space, not 3")
    components = first_file.GetNumberOfComponents()
    x, y, z = size[:3]
    shape = (x, y, z, math.prod(size[3:]) * components)
    check(_make_header(header_class, _get_affine(first_file), shape))
    if components == 1:  # or a DICOM's rescaled values could be cut short
        reader.SetOutputPixelType(SimpleITK.sitkFloat32)
    image = reader.Execute()
    voxels = np.asarray(SimpleITK.GetArrayFromImage(image), np.float32)
    if len(size) == 4:
        voxels = np.moveaxis(voxels, 0, 3)
    # From SimpleITK's (z, y, x, channel) to (x, y, z, channel).
    voxels = voxels.reshape(z, y, x, -1).transpose(2, 1, 0, 3)
    return voxels, _make_header(header_class, _get_affine(image), shape)


def _read_series(images: dict[Path, Any], check: Check, *, is_literal: bool) -> Read:
    """Read DICOM: a volume in one classic file, enhanced multi-frame files, or a file a slice.

    With `is_literal`, as for runs of early releases, any lone file is read as a whole volume.
    """
    header_class = nibabel.Nifti1Header
    paths = list(images)
    headers = list(images.values())
    is_enhanced = any(map(dicom.has_frames, headers))
    is_classic_volume = not is_enhanced and "SpacingBetweenSlices" in headers[0]
    if len(paths) == 1 and (is_literal or is_classic_volume):
        reader = _open_reader(paths[0], _GDCM)
        return _read_voxels(reader, reader, reader.GetSize(), header_class, check)

    stack = dicom.stack_of(headers)
    slice_size = (headers[0].Columns, headers[0].Rows)
    shape = (*slice_size, slice_gaps.count_planes(stack.levels), 1)
    stack_header = _make_header(header_class, stack.affine, shape)
    check(stack_header)
    if is_enhanced:
        voxels = dicom.read_frames(images, stack.order).T[..., None]
        header = stack_header
    else:
        reader = SimpleITK.ImageSeriesReader()
        reader.SetFileNames([str(paths[index]) for index in stack.order])
        reader.SetImageIO(_GDCM)
        first_file = _open_reader(paths[stack.order[0]], _GDCM)
        size = (*slice_size, len(stack.order))
        voxels, header = _read_voxels(reader, first_file, size, header_class, check)
    if stack.is_even:
        return voxels, header
    return slice_gaps.interpolate_planes(voxels, stack.levels), stack_header


def read(path: Path, images: dict[Path, Any], check: Check, *, is_literal: bool = False) -> Read:
    """Return the voxels (x, y, z, channel) and a NIfTI header, which `check` sees first.

    `images` has the headers of a DICOM series, and is empty for any other file. `is_literal` reads
    a lone DICOM file as early releases did.
    """
    try:
        if images:
            return _read_series(images, check, is_literal=is_literal)
        reader = _open_reader(path)  # NIfTI's version 2 keeps the geometry in double precision
        return _read_voxels(reader, reader, reader.GetSize(), nibabel.Nifti2Header, check)
    except RuntimeError as error:  # the cause follows lines about SimpleITK's source
        cause = str(error).strip().splitlines()[-1]
        raise ValueError(re.sub(r".*ERROR: *(\w+\(\w+\): *)?", "", cause)) from error


def encode(
    values: NDArray[Any], header: Any, suffix: str, fields: dict[str, str], units: bytes = b""
) -> bytes:
    """Return a compressed NRRD or MetaImage file of `values` (x, y, z[, layer]).

    `header` is a NIfTI header with the grid, and `suffix` chooses the format. `fields` go into the
    file's header, as does `units`, a line from `read_unit`.
    """
    affine = FLIP @ header.get_best_affine()  # from indices to LPS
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
    if not units:
        return content
    # SimpleITK writes no units, so their line is put into the NRRD header, before its "kinds" line.
    return content.replace(b"\nkinds:", b"\n" + units + b"\nkinds:", 1)
