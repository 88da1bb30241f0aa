"""NIfTI files, and the checks of a NIfTI header, which describes the other formats' grids too."""

import gzip
import io
import math
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import silence

SUFFIXES = (".nii.gz", ".nii")
MAX_VOXELS = 1 << 30  # over all channels
_MAX_HEADER_BYTES = 64 << 20  # with its extensions
_GZIP_MAGIC = b"\x1f\x8b"
_GZIP_LEVEL = 6
_SPACE_UNIT_BITS = 0b111  # of xyzt_units
_TIME_UNIT_BITS = 0b111000
_TIME_UNITS = (8, 16, 24)  # the codes of seconds, milliseconds and microseconds
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron, by their codes
_SIZE_TOLERANCE = 0.02  # between the voxel sizes of the sform and of pixdim, as a share
_MAKE_AGREE = "copy the right one over the other, as fslorient -copyqform2sform does"

silence.wrap_library("nibabel", logger="nibabel.global")  # it reports each header that it mends


def _open(path: Path) -> Any:
    """Open a file as compressed or not by its content, whatever its name."""
    with path.open("rb") as file:
        is_compressed = file.read(len(_GZIP_MAGIC)) == _GZIP_MAGIC
    return gzip.open(path) if is_compressed else path.open("rb")


def _read_header(file: Any) -> Any:
    """Read a header of NIfTI-1 or NIfTI-2, with the extensions between it and the voxels."""
    start = file.read(nibabel.Nifti2Header.sizeof_hdr)  # the longer of the two headers
    file.seek(0)
    for header_class in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if not header_class.may_contain_header(start):
            continue
        unchecked_header = header_class(start[: header_class.sizeof_hdr], check=False)
        bytes_before_voxels = float(unchecked_header["vox_offset"])
        if math.isnan(bytes_before_voxels) or bytes_before_voxels > _MAX_HEADER_BYTES:
            limit = _MAX_HEADER_BYTES >> 20
            raise ValueError(f"its header and extensions are over the limit of {limit} MB")
        bytes_without_extensions = header_class.single_vox_offset
        content = file.read(max(int(bytes_before_voxels), bytes_without_extensions))
        # nibabel gets only these bytes. From the file, it would read all that an extension claims.
        return header_class.from_fileobj(io.BytesIO(content))
    raise ValueError("it is not a NIfTI file")


def check_header(header: Any) -> None:
    """Refuse a volume that is too large, is not of real numbers, or has no sound geometry."""
    shape = header.get_data_shape()
    if not 0 < math.prod(shape) <= MAX_VOXELS or min(shape) < 1:
        raise ValueError(f"its shape is {shape}, and the limit is {MAX_VOXELS:,} voxels")
    channel_axes = [size for size in shape[3:] if size > 1]
    if len(channel_axes) > 1:
        raise ValueError(f"its shape is {shape}: more than one axis of channels")
    if header.get_data_dtype().kind not in "iuf":
        raise ValueError(f"its voxels are {header.get_value_label('datatype')}, not real numbers")
    affine = header.get_best_affine()
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError("its affine does not span three directions")


def read(path: Path) -> tuple[NDArray[np.float32], Any]:
    """Return a file's voxels, on its own axes, and its header."""
    with _open(path) as file, np.errstate(all="ignore"):
        header = _read_header(file)
        check_header(header)
        voxels = np.asarray(nibabel.arrayproxy.ArrayProxy(file, header, mmap=False), np.float32)
        file.read(1)  # gzip checks its checksum only at the end
    return voxels, header


def read_description(path: Path) -> bytes:
    """Return the free text in a file's header."""
    with _open(path) as file:
        return bytes(_read_header(file)["descrip"].item())


def get_unit_mm(header: Any) -> float:
    """Return the millimetres in a header's unit of length."""
    return _MILLIMETRES.get(int(header["xyzt_units"]) & _SPACE_UNIT_BITS, 1.0)


def has_time_axis(header: Any) -> bool:
    """Return whether a header says that its fourth axis is time."""
    is_fourth_axis_used = math.prod(header.get_data_shape()[3:4]) > 1
    return is_fourth_axis_used and int(header["xyzt_units"]) & _TIME_UNIT_BITS in _TIME_UNITS


def format_spacing(spacing: Any) -> str:
    return " x ".join(f"{side:.3g}" for side in spacing)


def choose_affine(header: Any) -> NDArray[np.float64]:
    """Return the sform, unless it has lost the voxel size that the qform and pixdim have kept.

    Many programs write 1 where they know no size. So of two sizes that differ, the one that is not
    1 counts. If neither is 1, or the two forms are mirror images, nothing tells which is right.
    """
    affine = np.asarray(header.get_best_affine())
    # The sform and the qform are NIfTI's two affines, each with a code that is 0 if it is unset.
    # pixdim states the voxel size once more.
    if not header["sform_code"]:
        return affine
    has_qform = bool(header["qform_code"])
    sform_sizes = np.linalg.norm(affine[:3, :3], axis=0)
    pixdim = np.abs(header["pixdim"][1:4]).astype(np.float64)
    is_sform_unit = np.allclose(sform_sizes, 1)
    is_pixdim_unset = np.allclose(pixdim, 1) or not (np.isfinite(pixdim).all() and pixdim.all())

    if is_pixdim_unset:
        if not is_sform_unit:
            return affine
    elif not np.allclose(sform_sizes, pixdim, rtol=_SIZE_TOLERANCE):
        if is_sform_unit:
            return np.asarray(header.get_qform() if has_qform else affine * [*pixdim, 1])
        raise ValueError(
            f"its sform has voxels of {format_spacing(sform_sizes)} and its pixdim of "
            f"{format_spacing(pixdim)}; {_MAKE_AGREE}"
        )
    if has_qform and np.linalg.det(affine) * np.linalg.det(header.get_qform()) < 0:
        raise ValueError(f"its sform and its qform are mirror images of each other; {_MAKE_AGREE}")
    return affine


def copy_in_file_order(values: NDArray[Any]) -> NDArray[Any]:
    """Return a copy with x as its quickest axis, as NIfTI and DICOM store their voxels.

    One plane fits into the CPU's cache, so going by planes is much quicker than a single copy.
    """
    copy = np.empty_like(values, order="F")
    for y in range(values.shape[1]):
        copy[:, y] = values[:, y]
    return copy


def encode_mask(
    mask: NDArray[Any], scan_header: Any, description: str, *, compressed: bool
) -> bytes:
    """Return a NIfTI file of a mask, with the version, the sform and the qform of its scan.

    `description` goes into the header's free text, and `compressed` asks for gzip.
    """
    header = scan_header.copy()
    header.extensions.clear()
    header.set_data_dtype(mask.dtype)
    header.set_intent("none" if mask.dtype.kind == "f" else "label")  # floats are probabilities
    header["descrip"] = description
    for name in ("cal_min", "cal_max", "vox_offset"):
        header[name] = 0
    is_version_2 = isinstance(header, nibabel.Nifti2Header)
    image_class = nibabel.Nifti2Image if is_version_2 else nibabel.Nifti1Image
    shape = header.get_data_shape()[:3] + mask.shape[3:]  # a time series keeps its frames
    voxels = copy_in_file_order(mask).reshape(shape)
    image = image_class(voxels, None, header)
    if not compressed:
        return bytes(image.to_bytes())
    content = io.BytesIO()
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=_GZIP_LEVEL, mtime=0) as stream:
        image.to_stream(stream)
    return content.getvalue()
