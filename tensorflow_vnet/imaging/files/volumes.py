"""Volume files. In memory, axes run left to right, back to front and down to up (RAS)."""

import gzip
import io
import itertools
import logging
import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import dicom, itk_files

NIFTI = (".nii.gz", ".nii")
SUFFIXES = (*NIFTI, *itk_files.SUFFIXES)
MAX_VOXELS = 1 << 30  # over all channels
MAX_FILE_BYTES = 8 << 30
MAX_HEADER_BYTES = 64 << 20  # with its extensions
MARK = "reprise V-Net mask"  # in the header of each mask that this app writes
_RAS = orientations.axcodes2ornt("RAS")
_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron, by NIfTI's codes
_ROUNDING = 0.1  # of a voxel: how far two grids may be apart and still be the same
_MAKE_AGREE = "copy the right one over the other, as fslorient -copyqform2sform does"

logging.getLogger("nibabel.global").setLevel(logging.CRITICAL)  # it reports each header it mends


class BadFileError(UsageError):
    def __init__(self, path: Path, cause: str) -> None:
        self.path, self.cause = path, cause
        super().__init__(f"{path}: {cause}. Mend or remove it, or pass --skip-bad-files.")


def skip_or_raise(config: Config, error: BadFileError, info: Callable[[str], None]) -> None:
    if not config.skip_bad_files:
        raise error
    info(f"Skipped {error.path}: {error.cause}")


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: NDArray[np.float32]  # x, y, z, channel
    header: Any  # as in the file, or NIfTI's for the same grid
    turn: NDArray[Any]  # from the file's axes to those of `voxels`
    placement: NDArray[np.float64]  # from the file's indices to its own unit of length
    unit: float = 1.0  # in mm
    mended: Mapping[str, int] = field(default_factory=dict)  # how much of what, for the user
    images: Mapping[Path, Any] = field(default_factory=dict)  # the headers of a DICOM series

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.voxels.shape[:3])

    @property
    def affine(self) -> NDArray[np.float64]:
        """From indices into `voxels` to millimetres."""
        return np.diag([self.unit, self.unit, self.unit, 1]) @ self.reorient_affine(self.placement)

    def reorient_affine(self, stored_affine: NDArray[Any]) -> NDArray[np.float64]:
        """Make an affine of the file's axes one of the axes of `voxels`."""
        stored = (*self.header.get_data_shape(), 1, 1)[:3]
        return np.asarray(stored_affine @ orientations.inv_ornt_aff(self.turn, stored))

    @property
    def spacing(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """Turn values on the grid of `voxels` to the file's axes."""
        return turn_between(values, self.turn, _RAS)

    def reorient(self, turn: NDArray[Any]) -> "Volume":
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
    return scan.reorient(np.array([(order[int(a)], f * signs[int(a)]) for a, f in scan.turn]))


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


def _placement(header: Any) -> NDArray[np.float64]:
    """Return the sform, unless it has lost the voxel size that the qform and pixdim have kept."""
    affine, sizes = header.get_best_affine(), np.abs(header["pixdim"][1:4]).astype(np.float64)
    steps, has_qform = np.linalg.norm(affine[:3, :3], axis=0), bool(header["qform_code"])
    is_unset = np.allclose(sizes, 1) or not (np.isfinite(sizes).all() and sizes.all())
    if not header["sform_code"] or (is_unset and not np.allclose(steps, 1)):
        return np.asarray(affine)
    if not np.allclose(steps, sizes, rtol=0.02) and not is_unset:
        if np.allclose(steps, 1):
            return np.asarray(header.get_qform() if has_qform else affine * [*sizes, 1])
        own, other = (" x ".join(f"{side:.3g}" for side in sides) for sides in (steps, sizes))
        raise ValueError(f"its sform has voxels of {own} and its pixdim of {other}; {_MAKE_AGREE}")
    if has_qform and np.linalg.det(affine) * np.linalg.det(header.get_qform()) < 0:
        raise ValueError(f"its sform and its qform are mirror images of each other; {_MAKE_AGREE}")
    return np.asarray(affine)


def read(path: Path, is_literal: bool = False, slices: Sequence[Path] = ()) -> Volume:
    """Read a NIfTI, NRRD or MetaImage file, or a DICOM series, which `slices` may list."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GB")
        images = dicom.images_in(path, slices) if path.is_dir() or dicom.is_dicom(path) else {}
        if images or path.name.lower().endswith(itk_files.SUFFIXES):
            voxels, header = itk_files.read(path, images, _check, is_literal)
        else:
            voxels, header = _read_nifti(path)
        placement = header.get_best_affine() if is_literal else _placement(header)
        unit = _MILLIMETRES.get(int(header["xyzt_units"]) & 7, 1.0)
        unit *= 1 if is_literal else itk_files.unit_of(path)[0]
    except Exception as error:  # nibabel, gzip and zlib share no base class
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
        raise BadFileError(path, f"cannot be read ({cause})") from error
    return replace(_upright(path, voxels, header, placement), unit=unit, images=images)


def _upright(path: Path, voxels: NDArray[np.float32], header: Any, placement: Any) -> Volume:
    turn = orientations.io_orientation(placement)
    with_channels = voxels.reshape(*(*voxels.shape, 1, 1)[:3], -1)
    return Volume(
        path, orientations.apply_orientation(with_channels, turn), header, turn, placement
    )


def of_array(voxels: NDArray[Any], affine: NDArray[Any]) -> Volume:
    """Return a volume of an array (x, y, z[, channel]), with nibabel's affine to RAS in mm."""
    try:
        if np.ndim(voxels) not in (3, 4) or np.shape(affine) != (4, 4):
            raise ValueError("give an array (x, y, z) or (x, y, z, channel), and a 4 x 4 affine")
        header = nibabel.Nifti2Header()
        header.set_data_shape(voxels.shape)
        header.set_sform(affine, "scanner")
        _check(header)
    except ValueError as error:
        raise UsageError(f"the array cannot be segmented: {error}.") from error
    return _upright(Path("the array"), np.asarray(voxels, np.float32), header, header.get_sform())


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
    stored = scan.as_stored(mask)
    header = scan.header.copy()
    header.extensions.clear()
    header.set_data_dtype(mask.dtype)
    header.set_intent("label")
    header["descrip"], header["cal_min"], header["cal_max"], header["vox_offset"] = MARK, 0, 0, 0
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    content = kind(stored.reshape(header.get_data_shape()[:3]), None, header).to_bytes()
    return gzip.compress(content, 6, mtime=0) if compressed else content


def mask_name(scan_name: str) -> str:
    """A mask has its scan's format, but in one file. That of a DICOM series is NIfTI."""
    suffix = scan_name[len(stem(scan_name)) :]
    return stem(scan_name) + {"": ".nii.gz", ".mhd": ".mha", ".nhdr": ".nrrd"}.get(
        suffix.lower(), suffix
    )


def encode_mask_as(
    name: str, mask: NDArray[Any], scan: Volume, fields: Mapping[str, str] | None = None
) -> bytes:
    """Return a mask's file. `fields` go into the header of an NRRD or MetaImage file."""
    if name.lower().endswith(NIFTI):
        return encode_mask(mask, scan, name.lower().endswith(".gz"))
    stored = scan.as_stored(mask)
    units = itk_files.unit_of(scan.path)[1] if scan.unit != 1 else b""
    fields = {**(fields or {}), itk_files.WRITER: MARK}
    return itk_files.encode(stored, scan.header, Path(name).suffix.lower(), fields, units)


def is_predicted_mask(path: Path) -> bool:
    try:
        if dicom.is_dicom(path):
            return bool(dicom.header_of(path).get("ManufacturerModelName") == MARK)
        if path.name.lower().endswith(itk_files.SUFFIXES):
            return itk_files.fields(path).get(itk_files.WRITER) == MARK
        with _open(path) as file:
            return bool(_header(file)["descrip"].item() == MARK.encode())
    except Exception:  # whatever it is, this app did not write it
        return False
