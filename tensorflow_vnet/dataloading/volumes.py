"""NIfTI files. In memory, axes run left to right, back to front and down to up (RAS)."""

import gzip
import io
import itertools
import logging
import math
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from common.errors import UsageError

SUFFIXES = (".nii.gz", ".nii")
MAX_VOXELS = 1 << 30  # over all channels
MAX_FILE_BYTES = 8 << 30
MAX_HEADER_BYTES = 64 << 20  # with its extensions
_MARK = b"reprise V-Net mask"  # in the header of each mask that this app writes
_RAS = orientations.axcodes2ornt("RAS")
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
    header: Any  # as in the file
    turn: NDArray[Any]  # from the file's axes to RAS

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.voxels.shape[:3])

    @property
    def affine(self) -> NDArray[np.float64]:
        """From indices into `voxels` to millimetres."""
        stored = (*self.header.get_data_shape(), 1, 1)[:3]
        return np.asarray(
            self.header.get_best_affine() @ orientations.inv_ornt_aff(self.turn, stored)
        )

    @property
    def spacing(self) -> NDArray[np.float64]:
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))


def stem(name: str) -> str:
    return next((name[: -len(s)] for s in SUFFIXES if name.lower().endswith(s)), name)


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


def read(path: Path) -> Volume:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GB")
        with _open(path) as file, warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            header = _header(file)
            _check(header)
            voxels = np.asarray(nibabel.arrayproxy.ArrayProxy(file, header, mmap=False), np.float32)
            file.read(1)  # gzip checks its checksum only at the end
    except Exception as error:  # nibabel, gzip and zlib share no base class
        cause = getattr(error, "strerror", None) or str(error).splitlines()[0].rstrip(".")
        raise BadFileError(path, f"cannot be read ({cause})") from error
    turn = orientations.io_orientation(header.get_best_affine())
    with_channels = voxels.reshape(*(*voxels.shape, 1, 1)[:3], -1)
    return Volume(path, orientations.apply_orientation(with_channels, turn), header, turn)


def distance(first: Volume, second: Volume) -> float:
    """Return the largest offset between two grids' voxels, in mm; 0 if it is only rounding."""
    corners = np.array(list(itertools.product(*((0, side - 1) for side in first.shape), [1])))
    farthest = float(np.linalg.norm((first.affine - second.affine) @ corners.T, axis=0).max())
    return farthest if farthest > _ROUNDING * first.spacing.min() else 0.0


def encode_mask(mask: NDArray[Any], scan: Volume, compressed: bool) -> bytes:
    """A RAS mask as a file with the axes, NIfTI version, sform and qform of `scan`'s."""
    stored = orientations.apply_orientation(mask, orientations.ornt_transform(_RAS, scan.turn))
    header = scan.header.copy()
    header.extensions.clear()
    header.set_data_dtype(mask.dtype)
    header.set_intent("label")
    header["descrip"], header["cal_min"], header["cal_max"], header["vox_offset"] = _MARK, 0, 0, 0
    kind = nibabel.Nifti2Image if isinstance(header, nibabel.Nifti2Header) else nibabel.Nifti1Image
    content = kind(stored.reshape(header.get_data_shape()[:3]), None, header).to_bytes()
    return gzip.compress(content, 6, mtime=0) if compressed else content


def is_predicted_mask(path: Path) -> bool:
    try:
        with _open(path) as file:
            return bool(_header(file)["descrip"].item() == _MARK)
    except Exception:  # whatever it is, this app did not write it
        return False
