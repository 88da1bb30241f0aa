"""A scan or a mask in memory, read from a file of any format and written back to one.

In memory, axes run left to right, back to front and down to up (RAS). A *turn* is an orientation
in nibabel's sense: for each axis of the file, the axis that it becomes and whether it is flipped.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import nibabel
import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from common.data.folders import is_clutter, walk
from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import dicom, image_files, itk_files, nifti, silence
from tensorflow_vnet.imaging.files.image_files import ImageInfo
from tensorflow_vnet.imaging.files.signatures import sign_mask

NIFTI = nifti.SUFFIXES
SUFFIXES = (*NIFTI, *itk_files.SUFFIXES)
MAX_FILE_BYTES = 8 << 30
MM3_PER_ML = 1000
UNEVEN_SLICES = "uneven slices"  # in `mended`, of a series with several slice distances
_RAS = orientations.axcodes2ornt("RAS")
_ROUNDING = 0.1  # of a voxel: how far two grids may be apart and still be the same
_MIN_SLICE_RATIO = 1.5  # of a slice's thickness to the next longest side of a voxel
_MASK_SUFFIXES = {"": ".nii.gz", ".mhd": ".mha", ".nhdr": ".nrrd"}  # where not the scan's


class BadFileError(UsageError):
    def __init__(self, path: Path, cause: str) -> None:
        self.path = path
        self.cause = cause
        super().__init__(f"{path}: {cause}. Mend or remove it, or pass --skip-bad-files.")


def skip_or_raise(config: Config, error: BadFileError, info: Callable[[str], None]) -> None:
    """Print a bad file's error through `info` if --skip-bad-files is given, and else raise it."""
    if not config.skip_bad_files:
        raise error
    info(f"Skipped {error.path}: {error.cause}")


@dataclass(frozen=True)
class Volume:
    path: Path
    voxels: NDArray[np.float32]  # x, y, z, channel
    header: Any  # as in the file, or NIfTI's for the same grid
    # nibabel's orientation. Each axis of the file has a row: the axis of `voxels` that it has
    # become, and -1 if it was reversed or else 1.
    turn: NDArray[Any]
    placement: NDArray[np.float64]  # the affine from the file's indices to its own unit of length
    unit: float = 1.0  # in mm
    mended: Mapping[str, int] = field(default_factory=dict)  # reading's repairs, counted by kind
    images: Mapping[Path, Any] = field(default_factory=dict)  # the headers of a DICOM series
    # For each structure set that was drawn on another series of the study, that series' files.
    drawn_on: Mapping[Path, Sequence[Path]] = field(default_factory=dict)
    image_info: ImageInfo | None = None  # only of an image or a TIFF stack

    @property
    def has_spacing(self) -> bool:
        """Whether its lengths are in millimetres. Otherwise they are in pixels."""
        return self.image_info is None or self.image_info.spacing is not None

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.voxels.shape[:3])

    @property
    def affine(self) -> NDArray[np.float64]:
        """The matrix from indices into `voxels` to RAS coordinates in millimetres."""
        return np.diag([self.unit, self.unit, self.unit, 1]) @ self.reorient_affine(self.placement)

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The sizes of the file's first three axes."""
        # A file with fewer axes gets the size 1 along the missing ones.
        return (*self.header.get_data_shape(), 1, 1)[:3]

    def reorient_affine(self, stored_affine: NDArray[Any]) -> NDArray[np.float64]:
        """Turn an affine from the file's indices into one from the indices of `voxels`."""
        return np.asarray(stored_affine @ orientations.inv_ornt_aff(self.turn, self.stored_shape))

    @property
    def spacing(self) -> NDArray[np.float64]:
        """The sides of a voxel in millimetres."""
        return np.asarray(np.linalg.norm(self.affine[:3, :3], axis=0))

    def as_stored(self, values: NDArray[Any]) -> NDArray[Any]:
        """Turn values on the grid of `voxels` to the file's axes."""
        # As a turn, `_RAS` moves no axis.
        return turn_between(values, self.turn, _RAS)

    def reorient(self, turn: NDArray[Any]) -> "Volume":
        """The same volume, with another `turn` from the file's axes."""
        return replace(self, voxels=turn_between(self.voxels, self.turn, turn), turn=turn)


def turn_between(values: NDArray[Any], old: NDArray[Any], new: NDArray[Any]) -> NDArray[Any]:
    """Turn an array that has the turn `old` from its file's axes, so that it has `new`."""
    stored = orientations.apply_orientation(values, orientations.ornt_transform(_RAS, old))
    return np.asarray(orientations.apply_orientation(stored, new))


def slice_axis(spacing: Any) -> int | None:
    """Return the axis along which a scan's slices were taken, if its spacing shows it."""
    _, middle, longest = sorted(spacing)
    return int(np.argmax(spacing)) if longest > _MIN_SLICE_RATIO * middle else None


def find_slice_axis(shape: Sequence[int], spacing: Any) -> int | None:
    """Return the axis along which a scan has a single slice, or else that of thick slices."""
    single_axes = [axis for axis, size in enumerate(shape) if size == 1]
    return single_axes[-1] if single_axes else slice_axis(spacing)


def turn_slices_along(scan: Volume, axis: int | None) -> Volume:
    """Turn a scan by right angles, so that its slices are stacked along `axis`.

    The nearest axis of RAS changes with a slight tilt, while a network needs thick slices on one.
    Of the turns that do this, the one nearest to RAS is taken, and never a mirror image.
    """
    current_axis = find_slice_axis(scan.shape, scan.spacing)
    if axis is None or current_axis in (None, axis):
        return scan
    directions = scan.affine[:3, :3] / scan.spacing  # a column for each axis of the scan

    def measure_alignments(new_axes: tuple[int, ...]) -> NDArray[np.float64]:
        """Return the cosine between each axis of the scan and the axis of RAS that it becomes."""
        return np.asarray(directions[new_axes, range(3)])

    candidates = [axes for axes in itertools.permutations(range(3)) if axes[current_axis] == axis]
    new_axes = max(candidates, key=lambda axes: np.abs(measure_alignments(axes)).sum())
    alignments = measure_alignments(new_axes)
    signs = np.where(alignments < 0, -1, 1)
    is_mirror_image = np.linalg.det(np.eye(3)[list(new_axes)] * signs) < 0
    if is_mirror_image:
        signs[np.abs(alignments).argmin()] *= -1
    # Compose the scan's present turn with this one.
    turn = [(new_axes[int(old)], flip * signs[int(old)]) for old, flip in scan.turn]
    return scan.reorient(np.array(turn))


def strip_extension(name: str) -> str:
    """Return a file's name without the extension of a volume or an image, if it has one."""
    for suffix in (*SUFFIXES, *image_files.SUFFIXES):
        if name.lower().endswith(suffix):
            return name[: -len(suffix)]
    return name


def list_files(
    folder: Path, others: Counter[str], skips: Callable[[str], bool] = is_clutter
) -> list[str]:
    """Return the relative names of the volumes below a folder or, if it has none, of its images.

    Images beside volumes are previews. `others` and `skips` are as for `walk`.
    """
    has_volumes = any(walk(folder, SUFFIXES, Counter(), skips=skips))
    suffixes = SUFFIXES if has_volumes else image_files.SUFFIXES
    return list(walk(folder, suffixes, others, skips=skips))


def is_segmentation(path: Path) -> bool:
    """Return whether a file's name is that of a segmentation from 3D Slicer."""
    return path.name.lower().endswith(".seg.nrrd")


@contextmanager
def report_unreadable(path: Path) -> Iterator[None]:
    """Refuse a file that is too large, and turn any failure to read it into a BadFileError."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_FILE_BYTES >> 30} GB")
        yield
    except Exception as error:  # nibabel, gzip and zlib share no base class
        stated = getattr(error, "strerror", None) or getattr(error, "cause", None)
        cause = stated or str(error).partition("\n")[0].rstrip(".")
        raise BadFileError(path, f"cannot be read ({cause})") from error


@silence.silence_libraries()
def read(path: Path, *, is_literal: bool = False, slices: Sequence[Path] = ()) -> Volume:
    """Read NIfTI, NRRD, MetaImage or an image, or a DICOM series, whose files `slices` may list.

    With `is_literal`, as for runs of early releases, a header's geometry is taken unchecked.
    """
    with report_unreadable(path):
        if image_files.is_image(path) and not dicom.is_dicom(path):
            return create_from_image(path, *image_files.read(path))
        images = (
            dicom.read_series_headers(path, slices) if path.is_dir() or dicom.is_dicom(path) else {}
        )
        if images or path.name.lower().endswith(itk_files.SUFFIXES):
            voxels, header = itk_files.read(path, images, nifti.check_header, is_literal=is_literal)
        else:
            voxels, header = nifti.read(path)
        unit = nifti.get_unit_mm(header)
        if is_literal:
            placement = header.get_best_affine()
        else:
            placement = nifti.choose_affine(header)
            nrrd_unit, _ = itk_files.read_unit(path)
            unit *= nrrd_unit
    mended = {UNEVEN_SLICES: 1} if dicom.has_uneven_slices(list(images.values())) else {}
    volume = _turn_to_ras(path, voxels, header, placement)
    return replace(volume, unit=unit, images=images, mended=mended)


def _turn_to_ras(path: Path, voxels: NDArray[np.float32], header: Any, placement: Any) -> Volume:
    """Return a file's voxels as a volume with three axes near RAS, and one of channels."""
    turn = orientations.io_orientation(placement)
    spatial_shape = (*voxels.shape, 1, 1)[:3]
    turned = orientations.apply_orientation(voxels.reshape(*spatial_shape, -1), turn)
    return Volume(path, turned, header, turn, placement)


def create_from_image(path: Path, pixels: NDArray[Any], info: ImageInfo) -> Volume:
    """Return a volume of an image (column, row, page, channel), whose y runs up the page."""
    x, y, z = info.spacing or (1, 1, 1)
    header = nibabel.Nifti2Header()
    header.set_data_shape(pixels.shape)
    header.set_sform(np.diag([x, -y, z, 1]), "scanner")
    nifti.check_header(header)
    volume = _turn_to_ras(path, np.asarray(pixels, np.float32), header, header.get_sform())
    return replace(volume, image_info=info)


def create_from_image_array(pixels: NDArray[Any], channels: int) -> Volume:
    """Return a volume of an array (row, column[, channel]), for a network of `channels`."""
    if pixels.ndim not in (2, 3) or not pixels.size or pixels.dtype.kind not in "biuf":
        raise UsageError("give an image as an array of numbers: (row, column[, channel]).")
    pixels = np.atleast_3d(pixels)
    is_colour = pixels.shape[2] == 3 or (pixels.shape[2] == 4 and channels != 4)
    voxels = image_files.stack_pages([image_files.drop_alpha(pixels) if is_colour else pixels])
    return create_from_image(Path("the array"), voxels, ImageInfo(is_colour))


def create_from_array(voxels: NDArray[Any], affine: NDArray[Any]) -> Volume:
    """Return a volume of an array (x, y, z[, channel]), with nibabel's affine to RAS in mm."""
    try:
        if np.ndim(voxels) not in (3, 4) or np.shape(affine) != (4, 4):
            raise ValueError("give an array (x, y, z) or (x, y, z, channel), and a 4 x 4 affine")
        header = nibabel.Nifti2Header()
        header.set_data_shape(voxels.shape)
        header.set_sform(affine, "scanner")
        nifti.check_header(header)
    except ValueError as error:
        raise UsageError(f"the array cannot be segmented: {error}.") from error
    return _turn_to_ras(
        Path("the array"), np.asarray(voxels, np.float32), header, header.get_sform()
    )


def measure_corner_offset(
    first: NDArray[Any], second: NDArray[Any], shape: tuple[int, ...]
) -> float:
    """Return how far apart two affines put any corner of a grid; 0 if it is only rounding."""
    corners = np.array(list(itertools.product(*((0, side - 1) for side in shape), [1])))
    farthest = float(np.linalg.norm((first - second) @ corners.T, axis=0).max())
    return farthest if farthest > _ROUNDING * np.linalg.norm(first[:3, :3], axis=0).min() else 0.0


def measure_grid_distance(first: Volume, second: Volume) -> float:
    """Return the largest offset between two grids' voxels, in mm; 0 if it is only rounding."""
    return measure_corner_offset(first.affine, second.affine, first.shape)


@silence.silence_libraries()
def encode_mask(mask: NDArray[Any], scan: Volume, *, compressed: bool) -> bytes:
    """Return a NIfTI file of a mask on the scan's grid, with the axes of the scan's file."""
    stored = scan.as_stored(mask)
    return nifti.encode_mask(stored, scan.header, sign_mask(stored), compressed=compressed)


def name_mask(scan_name: str, *, is_stack: bool = False) -> str:
    """Return the file name for a scan's mask.

    A mask has its scan's format, but never a detached header. A DICOM series gets NIfTI. An image
    gets PNG, or TIFF if it `is_stack`.
    """
    scan_stem = strip_extension(scan_name)
    suffix = scan_name.removeprefix(scan_stem)
    if suffix.lower() in image_files.SUFFIXES:
        return scan_stem + (".tif" if is_stack else ".png")
    return scan_stem + _MASK_SUFFIXES.get(suffix.lower(), suffix)


@silence.silence_libraries()
def encode_mask_as(
    name: str, mask: NDArray[Any], scan: Volume, fields: Mapping[str, str] | None = None
) -> bytes:
    """Return a mask's file in the format of `name`. NRRD and MetaImage also store `fields`."""
    if name.lower().endswith(NIFTI):
        return encode_mask(mask, scan, compressed=name.lower().endswith(".gz"))
    units_line = b""
    if scan.unit != 1:
        _, units_line = itk_files.read_unit(scan.path)
    stored = scan.as_stored(mask)
    fields = {**(fields or {}), itk_files.WRITER: sign_mask(stored)}
    suffix = Path(name).suffix.lower()
    return itk_files.encode(stored, scan.header, suffix, fields, units_line)


def encode_mask_as_image(
    name: str, mask: NDArray[Any], scan: Volume, colours: Mapping[int, str]
) -> bytes:
    """Return a mask as a PNG or a TIFF. A PNG shows each value in its colour, if it has one."""
    stored = scan.as_stored(mask)
    info = scan.image_info or ImageInfo()
    return image_files.encode_mask(name, stored, info, colours, sign_mask(stored))
