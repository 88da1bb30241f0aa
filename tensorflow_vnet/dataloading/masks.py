"""A mask on its scan's grid: a file of values, a file for each organ, or Slicer's segments."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np
from nibabel import orientations
from numpy.typing import NDArray

from common.files import walk
from tensorflow_vnet.dataloading import itk_files, task, volumes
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
    forms = [[header.get_best_affine() for header in headers]]
    if all(h["qform_code"] for h in headers) and not all(h["sform_code"] for h in headers):
        forms.append([header.get_qform() for header in headers])
    return any(
        not volumes.offset(scan.in_own_units(its), mask.in_own_units(own), scan.shape)
        for own, its in forms
    )


def on_grid(mask: Volume, scan: Volume, geometry: str = "own") -> Volume:
    """Turn a mask to its scan's axes, which near 45 degrees need not be its own nearest."""
    relative = np.linalg.solve(scan.affine, mask.header.get_best_affine())
    mask = mask.turned(scan.turn if geometry == "scan" else orientations.io_orientation(relative))
    is_placed = geometry == "scan" or not volumes.distance(scan, mask)
    if mask.shape == scan.shape and (is_placed or _agree_otherwise(mask, scan)):
        return mask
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


def _organ(path: Path, scan: Volume, geometry: str) -> NDArray[np.bool_]:
    values = whole_values(on_grid(volumes.read(path), scan, geometry))
    if ((values > 0) & (values < values.max())).any():
        raise BadFileError(path, "it lies among files of one organ each, but holds several labels")
    return values > 0


def _named_parts(
    path: Path, scan: Volume, names: list[str], geometry: str
) -> Iterator[tuple[int, NDArray[np.bool_]]]:
    if path.is_dir():
        files = {folded(name): file for name, file in organ_files(path).items()}
        for index, name in enumerate(names[1:], start=1):
            if name not in files:
                raise BadFileError(path, f"it has no file for {name}; an absent organ's is empty")
            yield index, _organ(files[name], scan, geometry)
        return
    mask = on_grid(volumes.read(path), scan, geometry)
    segments = _segments(path)
    for index, wanted in enumerate(names[1:], start=1):
        for layer, value in (segment[1:] for segment in segments if folded(segment[0]) == wanted):
            yield index, whole_values(replace(mask, voxels=mask.voxels[..., [layer]])) == value


def read(
    path: Path, scan: Volume, labels: Mapping[int, str], geometry: str = "own"
) -> NDArray[np.uint8]:
    """Return a mask as indices into `labels`. Where named parts overlap, the later label wins."""
    names, own = [folded(name) for name in labels.values()], names_in(path)
    if path.is_dir() or set(names[1:]) & set(map(folded, own)):
        indices = np.zeros(scan.shape, np.uint8)
        for index, part in _named_parts(path, scan, names, geometry):
            indices[part] = index
        return indices
    if not (task.is_unnamed(labels) or task.is_unnamed(dict(enumerate(own, start=1)))):
        wanted = ", ".join(list(labels.values())[1:])
        raise BadFileError(path, f"its segments are {', '.join(own)}, and the labels {wanted}")
    values = whole_values(on_grid(volumes.read(path), scan, geometry))
    index_of = np.full(1 << 16, -1, np.int16)
    index_of[list(labels)] = range(len(labels))
    found = index_of[values]
    if found.min() < 0:
        strangers = ", ".join(map(str, np.unique(values[found < 0])[:5]))
        raise BadFileError(path, f"it holds {strangers}, which no label declares")
    return found.astype(np.uint8)
