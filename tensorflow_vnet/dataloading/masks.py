"""A mask on its scan's grid: a file of values, a file for each organ, or Slicer's segments."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from common.files import walk
from tensorflow_vnet.dataloading import itk_files, task, volumes
from tensorflow_vnet.dataloading.task import Rules
from tensorflow_vnet.dataloading.volumes import BadFileError, Volume

_TAKE_SCANS = "If it was drawn on the scan's voxels, pass --mask-geometry scan"


def folded(name: str) -> str:
    """A label's name, without what spellings of one name differ in."""
    return re.sub(r"[\s_-]+", " ", name.casefold()).strip()


def whole_values(mask: Volume) -> NDArray[np.uint16]:
    if mask.voxels.shape[3] > 1:
        raise BadFileError(mask.path, f"a mask has one channel, not {mask.voxels.shape[3]}")
    # Scaled integers hit a label only to within their step.
    step = abs(float(mask.header["scl_slope"])) if mask.header.get_data_dtype().kind != "f" else 0
    tolerance = max(0.01, step if step < 0.25 else 0)
    values = np.empty_like(mask.voxels[..., 0], np.uint16)
    for z, plane in enumerate(np.moveaxis(mask.voxels[..., 0], 2, 0)):
        whole = np.rint(plane)
        if not ((np.abs(whole - plane) < tolerance) & (whole >= 0) & (whole < 1 << 16)).all():
            raise BadFileError(mask.path, "its values are not all whole numbers from 0 to 65535")
        values[..., z] = whole
    return values


def _agree_otherwise(mask: Volume, scan: Volume) -> bool:
    """Whether the two headers agree in their numbers, or in the only form that one of them has."""
    headers = (mask.header, scan.header)
    forms = [[mask.placement, scan.placement]]
    if all(h["qform_code"] for h in headers) and not all(h["sform_code"] for h in headers):
        forms.append([header.get_qform() for header in headers])
    return any(
        not volumes.offset(scan.in_own_units(its), mask.in_own_units(own), scan.shape)
        for own, its in forms
    )


def _uncropped(mask: Volume, scan: Volume) -> Volume | None:
    """Put a mask that was cropped to its labels back among zeros, if it lies on the scan's grid."""
    start = np.rint(np.linalg.solve(scan.affine, mask.affine)[:3, 3]).astype(int)
    rest, moved = np.subtract(scan.shape, mask.shape) - start, np.eye(4)
    moved[:3, 3] = start
    if min(*start, *rest) < 0 or volumes.offset(scan.affine @ moved, mask.affine, mask.shape):
        return None
    # A mask of another scan may also start at the same corner, but it would not be cut so close.
    if not (start.any() or all(mask.voxels.take(-1, axis).any() for axis in np.flatnonzero(rest))):
        return None
    margins = [*zip(start, rest, strict=True), (0, 0)]
    return replace(mask, voxels=np.pad(mask.voxels, margins))


def on_grid(mask: Volume, scan: Volume, geometry: str = "own") -> Volume:
    """Turn a mask to its scan's axes, which near 45 degrees need not be its own nearest."""
    relative = np.linalg.solve(scan.affine, mask.placement)
    mask = mask.turned(scan.turn if geometry == "scan" else orientations.io_orientation(relative))
    is_placed = geometry == "scan" or not volumes.distance(scan, mask)
    if mask.shape == scan.shape and (is_placed or _agree_otherwise(mask, scan)):
        return mask
    if mask.shape != scan.shape and geometry == "own" and (whole := _uncropped(mask, scan)):
        return whole
    own, its = ((*one.header.get_data_shape(), 1, 1)[:3] for one in (mask, scan))
    if own != its and mask.shape != scan.shape:
        raise BadFileError(mask.path, f"its shape is {own}, and its scan's {its}")
    cause = f"its geometry is up to {volumes.distance(scan, mask):.3g} mm from its scan's"
    is_unset = not (mask.header["sform_code"] or mask.header["qform_code"])
    if is_unset or np.allclose(np.abs(mask.header.get_best_affine()), np.eye(4)):
        cause = "it has no geometry of its own"
    raise BadFileError(mask.path, f"{cause}. {_TAKE_SCANS}" if own == its else cause)


def organ_files(folder: Path) -> dict[str, Path]:
    names = walk(folder, volumes.SUFFIXES, Counter())
    return {volumes.stem(Path(name).name): folder / name for name in names}


def _segments(path: Path) -> list[tuple[str, int, int]]:
    """The name, layer and value of each segment that 3D Slicer has named in a file."""
    if not path.name.lower().endswith(".nrrd"):
        return []
    try:
        fields = itk_files.fields(path)
    except RuntimeError:
        return []  # reading its voxels says why
    keys = [key.removesuffix("Name") for key in fields if re.fullmatch(r"Segment\d+_Name", key)]
    keys.sort(key=lambda key: int(key[7:-1]))
    # Before Slicer 4.11, each segment had a layer of its own.
    return [
        (
            fields[f"{key}Name"],
            int(fields.get(f"{key}Layer", key[7:-1])),
            int(fields.get(f"{key}LabelValue", 1)),
        )
        for key in keys
    ]


def names_in(path: Path) -> dict[str, int | None]:
    """The labels that a mask itself names, with their values if it has such."""
    if path.is_dir():
        return dict.fromkeys(organ_files(path))
    return {name: None if layer else value for name, layer, value in _segments(path)}


def _placed(path: Path, scan: Volume, rules: Rules) -> Volume:
    return on_grid(volumes.read(path, rules.is_literal), scan, rules.mask_geometry)


def _organ(mask: Volume) -> NDArray[np.bool_]:
    values = whole_values(mask)
    if ((values > 0) & (values < values.max())).any():
        raise BadFileError(mask.path, "it should hold one structure, but holds several labels")
    return values > 0


def _planes(mask: Volume) -> list[NDArray[np.bool_]]:
    """Return the structures of a one-hot mask, without the background's if that comes first."""
    count = mask.voxels.shape[3]
    first, *others = (_organ(replace(mask, voxels=mask.voxels[..., [n]])) for n in range(count))
    is_background = not (first & np.logical_or.reduce(others)).any() and first.mean() > 0.3
    return (
        others
        if is_background and (first | np.logical_or.reduce(others)).all()
        else [first, *others]
    )


def values_in(mask: Volume) -> list[int]:
    if mask.voxels.shape[3] > 1:
        return list(range(len(_planes(mask)) + 1))
    return list(np.unique(whole_values(mask)).tolist())


def _named_parts(
    path: Path, scan: Volume, names: list[str], rules: Rules
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    if path.is_dir():
        files = {folded(name): file for name, file in organ_files(path).items()}
        for index, name in enumerate(names[1:], start=1):
            if name not in files:
                raise BadFileError(path, f"it has no file for {name}; an absent organ's is empty")
            yield index, _organ(_placed(files[name], scan, rules))
        return
    mask = _placed(path, scan, rules)
    segments = _segments(path)
    for index, wanted in enumerate(names[1:], start=1):
        for layer, value in (segment[1:] for segment in segments if folded(segment[0]) == wanted):
            yield index, whole_values(replace(mask, voxels=mask.voxels[..., [layer]])) == value


def _joined(
    parts: Iterable[tuple[int, NDArray[np.bool_]]], scan: Volume, labels: int, rules: Rules
) -> tuple[NDArray[np.uint8], int]:
    """Where structures overlap, the smaller one wins, so that one inside another is kept."""
    indices, is_shared = np.zeros(scan.shape, np.uint8), np.zeros(scan.shape, bool)
    sizes = np.full(labels, np.inf)
    for index, part in parts:
        owners, sizes[index] = indices[part], np.count_nonzero(part)
        is_shared[part] |= (owners > 0) & (owners != index)
        indices[part] = np.where(rules.is_literal | (sizes[owners] >= sizes[index]), index, owners)
    return indices, int(np.count_nonzero(is_shared))


def read(
    path: Path, scan: Volume, labels: Mapping[int, str], rules: Rules = Rules()
) -> tuple[NDArray[np.uint8], int]:
    """Return a mask as indices into `labels`, and how many voxels lie in several structures."""
    names, own = [folded(name) for name in labels.values()], names_in(path)
    if path.is_dir() or set(names[1:]) & set(map(folded, own)):
        return _joined(_named_parts(path, scan, names, rules), scan, len(labels), rules)
    if not (task.is_unnamed(labels) or task.is_unnamed(dict(enumerate(own, start=1)))):
        wanted = ", ".join(list(labels.values())[1:])
        raise BadFileError(path, f"its segments are {', '.join(own)}, and the labels {wanted}")
    if (mask := _placed(path, scan, rules)).voxels.shape[3] > 1:
        if len(planes := _planes(mask)) != len(labels) - 1:
            cause = f"it is one-hot for {len(planes)} structures, and there are {len(labels) - 1}"
            raise BadFileError(path, cause)
        return _joined(enumerate(planes, start=1), scan, len(labels), rules)
    values = whole_values(mask)
    index_of = np.full(1 << 16, -1, np.int16)
    index_of[list(labels)] = range(len(labels))
    found = index_of[values]
    if found.min() < 0:
        strangers = ", ".join(map(str, np.unique(values[found < 0])[:5]))
        raise BadFileError(path, f"it holds {strangers}, which no label declares")
    return found.astype(np.uint8), 0
