"""Volume files. In memory, axes run left to right, back to front and down to up (RAS)."""

import gzip
import io
import itertools
import logging
import math
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.dataloading import itk_files

NIFTI = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI, *itk_files.SUFFIXES)
MAX_VOXELS = 1 << 30  # over all channels
MAX_FILE_BYTES = 8 << 30
MAX_HEADER_BYTES = 64 << 20  # with its extensions
_MARK = b"reprise V-Net mask"  # in the header of each mask that this app writes
_RAS = orientations.axcodes2ornt("RAS")
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron, by NIfTI's codes
_ROUNDING = 0.1  # of a voxel: how far two grids may be apart and still be the same

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # it reports each header it mends


class BadFileError(UsageError):
    def __init__(self, path: Path, cause: str) -> None:
        self.path, self.cause = path, cause
        super().__init__(f"{path}: {cause}. Mend or remove it, or pass --skip-bad-files.")


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: NDArray[np.float32]  # x, y, z, channel
    header: Any  # as in the file, or NIfTI's for the same grid
    turn: NDArray[Any]  # from the file's axes to those of `voxels`

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.voxels.shape[:3])

    @property
    def affine(self) -> NDArray[np.float64]:
        """From indices into `voxels` to millimetres."""
        scale = _MILLIMETRES.get(int(self.header["xyzt_units"]) & 7, 1.0)
        return np.diag([scale, scale, scale, 1]) @ self.in_own_units(self.header.get_best_affine())

    def in_own_units(self, stored_affine: NDArray[Any]) -> NDArray[np.float64]:
        """Make an affine of the file's axes one of the axes of `voxels`."""
        stored = (*self.header.get_data_shape(), 1, 1)[:3]
        return np.asarray(stored_affine @ orientations.inv_ornt_aff(self.turn, stored))

    @property
    def spacing(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def turned(self, turn: NDArray[Any]) -> "Volume":
        """The same volume, with another `turn` from the file's axes."""
        return replace(self, voxels=turn_between(self.voxels, self.turn, turn), turn=turn)


def turn_between(values: NDArray[Any], old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    stored = orientations.apply_orientation(values, orientations.ornt_transform(_RAS, old))
    return np.asarray(orientations.apply_orientation(stored, new))


def slice_axis(spacing: Any) -> int | None:
    """The axis along which a scan's slices were taken, if its spacing shows it."""
    return int(np.argmax(spacing)) if max(spacing) > 1.5 * sorted(spacing)[1] else None


def with_slices_along(scan: Volume, axis: int | None) -> Volume:
    """Turn a scan's slices onto `axis`. The nearest axis of RAS changes with a slight tilt."""
    own = slice_axis(scan.spacing)
    if axis is None or own in (None, axis):
        return scan
    directions = scan.affine[:3, :3] / scan.spacing
    orders = [order for order in itertools.permutations(range(3)) if order[own] == axis]
    order = max(orders, key=lambda order: np.abs(directions[order, range(3)]).sum())
    signs = np.where(directions[order, range(3)] < 0, -1, 1)
    if np.linalg.det(np.eye(3)[list(order)] * signs) < 0:  # a turn, not a mirror image
        signs[np.abs(directions[order, range(3)]).argmin()] *= -1
    return scan.turned(np.array([(order[int(a)], f * signs[int(a)]) for a, f in scan.turn]))


def stem(name: str) -> str:
    return next((name[: -len(s)] for s in SUFFIXES if name.lower().endswith(s)), name)


def is_segmentation(path: Path) -> bool:
    return path.name.lower().endswith(".seg.nrrd")  # 3D Slicer's


def _open(path: Path) -> Any:
    """Open a NIfTI file by its content: compressed or not, version 1 or 2, whatever its name."""
    with path.open("rb") as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
    return gzip.open(path) if is_compressed else path.open("rb")


def _header(file: Any) -> Any:
    start = file.read(540)
    file.seek(0)
    for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
        if kind.may_contain_header(start):
            fixed = kind(start[: kind.sizeof_hdr], check=False)
            if not (size := float(fixed["vox_offset"])) <= MAX_HEADER_BYTES:
                limit = MAX_HEADER_BYTES >> 20
                raise ValueError(f"its header and extensions are over the limit of {limit} MB")
            # From a copy, since an extension may claim any size.
            return kind.from_fileobj(io.BytesIO(file.read(max(int(size), kind.single_vox_offset))))
    raise ValueError("it is not a NIfTI file")


def _check(header: Any) -> None:
    shape, dtype = header.get_data_shape(), header.get_data_dtype()
    if not 0 < math.prod(shape) <= MAX_VOXELS or min(shape) < 1:
        raise ValueError(f"its shape is {shape}, and the limit is {MAX_VOXELS:,} voxels")
    if sum(side > 1 for side in shape[3:]) > 1:
        raise ValueError(f"its shape is {shape}: more than one axis of channels")
    if dtype.kind not in "iuf":
        raise ValueError(f"its voxels are {header.get_value_label('datatype')}, not real numbers")
    affine = header.get_best_affine()
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError("its affine does not span three directions")


def _read_nifti(path: Path) -> tuple[NDArray[np.float32], Any]:
    with _open(path) as file, warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        header = _header(file)
        _check(header)
        voxels = np.asarray(nibabel.arrayproxy.ArrayProxy(file, header, mmap=False), np.float32)
        file.read(1)  # gzip checks its checksum only at the end
    return voxels, header


def read(path: Path) -> Volume:
    """Read a NIfTI, NRRD or MetaImage file, or a folder with one DICOM series."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GB")
        is_itk = path.is_dir() or path.name.lower().endswith(itk_files.SUFFIXES)
        voxels, header = itk_files.read(path, _check) if is_itk else _read_nifti(path)
    except Exception as error:  # nibabel, gzip and zlib share no base class
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
        raise BadFileError(path, f"cannot be read ({cause})") from error
    turn = orientations.io_orientation(header.get_best_affine())
    with_channels = voxels.reshape(*(*voxels.shape, 1, 1)[:3], -1)
    return Volume(path, orientations.apply_orientation(with_channels, turn), header, turn)


def offset(first: NDArray[Any], second: NDArray[Any], shape: tuple[int, ...]) -> float:
    """Return the largest offset between two affines' voxels; 0 if it is only rounding."""
    corners = np.array(list(itertools.product(*((0, side - 1) for side in shape), [1])))
    farthest = float(np.linalg.norm((first - second) @ corners.T, axis=0).max())
    return farthest if farthest > _ROUNDING * np.linalg.norm(first[:3, :3], axis=0).min() else 0.0


def distance(first: Volume, second: Volume) -> float:
    """Return the largest offset between two grids' voxels, in mm; 0 if it is only rounding."""
    return offset(first.affine, second.affine, first.shape)


def encode_mask(mask: NDArray[Any], scan: Volume, compressed: bool) -> bytes:
    """A RAS mask as a file with the axes, NIfTI version, sform and qform of `scan`'s."""
    stored = turn_between(mask, scan.turn, _RAS)
    header = scan.header.copy()
    header.extensions.clear()
    header.set_data_dtype(mask.dtype)
    header.set_intent("label")
    header["descrip"], header["cal_min"], header["cal_max"], header["vox_offset"] = _MARK, 0, 0, 0
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    content = kind(stored.reshape(header.get_data_shape()[:3]), None, header).to_bytes()
    return gzip.compress(content, 6, mtime=0) if compressed else content


def mask_name(scan_name: str) -> str:
    """A mask has its scan's format, but in one file. That of a DICOM series is NIfTI."""
    suffix = scan_name[len(stem(scan_name)) :]
    return stem(scan_name) + {"": ".nii.gz", ".mhd": ".mha", ".nhdr": ".nrrd"}.get(
        suffix.lower(), suffix
    )


def encode_mask_as(name: str, mask: NDArray[Any], scan: Volume) -> bytes:
    if name.lower().endswith(NIFTI):
        return encode_mask(mask, scan, name.lower().endswith(".gz"))
    stored = turn_between(mask, scan.turn, _RAS)
    return itk_files.encode(stored, scan.header, Path(name).suffix.lower(), _MARK.decode())


def is_predicted_mask(path: Path) -> bool:
    try:
        if path.name.lower().endswith(itk_files.SUFFIXES):
            return itk_files.fields(path).get(itk_files.WRITER) == _MARK.decode()
        with _open(path) as file:
            return bool(_header(file)["descrip"].item() == _MARK)
    except Exception:  # whatever it is, this app did not write it
        return False
