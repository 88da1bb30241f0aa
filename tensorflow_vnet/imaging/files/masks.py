"""Reading a mask onto its scan's grid: a file of values, or structures that have names."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from common.data.folders import walk
from tensorflow_vnet.imaging.files import dicom, itk_files, structure_sets, volumes
from tensorflow_vnet.imaging.files.placement import on_grid
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.label_map import INSIDE, UNKNOWN, LabelMap
from tensorflow_vnet.imaging.labels import IGNORE, Labels, are_numbers, fold_name

Part = tuple[str, NDArray[np.bool_]]  # a structure's name and voxels


def integer_values(mask: Volume) -> NDArray[np.uint16]:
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


def _names_in(path: Path) -> dict[str, int | None]:
    if path.is_dir():
        return dict.fromkeys(organ_files(path))
    if dicom.is_dicom(path):
        return structure_sets.names_in(path)
    return {name: None if layer else value for name, layer, value in _segments(path)}


def names_in(*paths: Path) -> dict[str, int | None]:
    """The labels that a case's masks name, with their values if they have such."""
    return {name: value for path in paths for name, value in _names_in(path).items()}


def _placed(path: Path, scan: Volume, rules: Rules) -> Volume:
    return on_grid(volumes.read(path, rules.is_literal), scan, rules.mask_geometry)


def _organ(mask: Volume) -> NDArray[np.bool_]:
    values = integer_values(mask)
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
    return list(np.unique(integer_values(mask)).tolist())


def _named_parts(
    path: Path, scan: Volume, wanted: set[str], rules: Rules, mended: Counter[str]
) -> Iterator[Part]:
    """Yield the structures whose folded names are `wanted`."""
    names = [name for name in names_in(path) if fold_name(name) in wanted]
    if path.is_dir():
        files = organ_files(path)
        yield from ((name, _organ(_placed(files[name], scan, rules))) for name in names)
    elif dicom.is_dicom(path):
        yield from structure_sets.read(path, scan, names, rules, mended)
    else:
        mask = _placed(path, scan, rules)
        for name, layer, value in _segments(path):
            if name in names:
                yield name, integer_values(replace(mask, voxels=mask.voxels[..., [layer]])) == value


def _joined(
    parts: Iterable[Part], scan: Volume, labels: Labels, rules: Rules, mended: Counter[str]
) -> LabelMap:
    mask = LabelMap.of_indices(np.zeros(scan.shape, np.uint8), len(labels))
    indices = {fold_name(name): index for index, name in enumerate(labels.names)}
    undrawn = set(range(1, len(labels)))
    ignored = []
    for name, part in parts:
        if (index := indices.get(fold_name(name))) is None:
            ignored.append(part)
        else:
            mask.set(part, index, INSIDE)
            undrawn.discard(index)
    if not labels.are_regions and len(mask.table) > len(labels):
        # The smaller structure wins, so that one inside another is kept.
        mended["overlap"] += int(mask.counts()[len(labels) :].sum())
        order = range(len(labels)) if rules.is_literal else np.argsort(-mask.sizes(), kind="stable")
        mask = LabelMap.of_indices(mask.topmost(order), len(labels))
    for index in () if rules.is_literal else undrawn:
        mask.mark_unknown(index)
    for part in ignored:
        mask.table = np.vstack([mask.table, np.full(len(labels), UNKNOWN, np.int8)])
        mask.codes = mask.codes.astype(np.min_scalar_type(len(mask.table) - 1))
        mask.codes[part & (mask.codes == 0)] = len(mask.table) - 1
    return mask


def _of_values(mask: Volume, labels: Labels) -> LabelMap:
    values, (declared, table) = integer_values(mask), labels.table()
    code_of = np.full(1 << 16, -1, np.int16)
    code_of[declared] = range(len(declared))
    codes = code_of[values]
    if codes.min() < 0:
        strangers = ", ".join(map(str, np.unique(values[codes < 0])[:5]))
        raise BadFileError(mask.path, f"it holds {strangers}, which no label declares")
    return LabelMap(codes.astype(np.min_scalar_type(len(table) - 1)), table)


def read(
    paths: Sequence[Path], scan: Volume, labels: Labels, rules: Rules = Rules()
) -> tuple[LabelMap, Counter[str]]:
    """Return a case's mask, and how much of what had to be mended in it."""
    mended = Counter[str]()
    path, own = paths[0], names_in(*paths)
    wanted = set(map(fold_name, labels.names[1:]))
    if wanted & set(map(fold_name, own)):
        wanted |= set() if rules.is_literal else {IGNORE}
        parts = (part for one in paths for part in _named_parts(one, scan, wanted, rules, mended))
        return _joined(parts, scan, labels, rules, mended), mended
    if path.is_dir() or dicom.is_dicom(path) or not (labels.are_unnamed or are_numbers(own)):
        theirs, ours = ", ".join(own) or "none", ", ".join(labels.names[1:])
        raise BadFileError(path, f"its structures are {theirs}, and the labels {ours}")
    if (mask := _placed(path, scan, rules)).voxels.shape[3] == 1:
        return _of_values(mask, labels), mended
    if len(planes := _planes(mask)) != len(labels) - 1:
        cause = f"it is one-hot for {len(planes)} structures, and there are {len(labels) - 1}"
        raise BadFileError(path, cause)
    named_planes = zip(labels.names[1:], planes, strict=True)
    return _joined(named_planes, scan, labels, rules, mended), mended
