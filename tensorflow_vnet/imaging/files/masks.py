"""Reading a mask onto its scan's grid: a file of values, or structures that have names.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.

*Regions* are labels that may overlap. Names are compared *folded*: without letter case and
separators. `mended` counts, by kind, the faults that reading has repaired, so that the user can be
told. *Literal* reading is that of early releases, which take each file as it is, without today's
checks and corrections.
"""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorflow_vnet.imaging.files import (
    dicom,
    image_files,
    image_masks,
    itk_files,
    silence,
    structure_sets,
    volumes,
)
from tensorflow_vnet.imaging.files.placement import place_on_grid
from tensorflow_vnet.imaging.files.reading import Rules
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.label_map import INSIDE, UNKNOWN, LabelMap
from tensorflow_vnet.imaging.labels import IGNORE, MAX_VALUE, Labels, are_numbers, fold_name
from tensorflow_vnet.imaging.synonyms import BACKGROUND

Structure = tuple[str, NDArray[np.bool_]]  # its name and its voxels

_ROUNDING = 0.01  # how far a value may lie from a whole number
_MAX_SCALE_STEP = 0.25  # of scaled integers, up to which it counts as rounding too
_MIN_BACKGROUND_SHARE = 0.3  # of the voxels, in a one-hot mask
_MAX_NAMED_VALUES = 5  # in an error
_ONE_STRUCTURE = Labels(("background", "structure"), (0, 1))


class _Segment(NamedTuple):
    """A structure in a file of 3D Slicer's: the voxels of one value in one channel."""

    name: str
    layer: int
    value: int


def require_integer_values(mask: Volume) -> NDArray[np.uint16]:
    """Return the values of a mask of one channel, and refuse any that are not whole numbers."""
    if mask.voxels.shape[3] > 1:
        raise BadFileError(mask.path, f"a mask has one channel, not {mask.voxels.shape[3]}")
    tolerance = _ROUNDING
    # NIfTI multiplies each stored number by this slope.
    step = abs(float(mask.header["scl_slope"]))
    if mask.header.get_data_dtype().kind != "f" and step < _MAX_SCALE_STEP:
        tolerance = max(tolerance, step)  # scaled integers hit a label only to within their step
    values = np.empty_like(mask.voxels[..., 0], np.uint16)
    for z, plane in enumerate(np.moveaxis(mask.voxels[..., 0], 2, 0)):  # to save memory
        rounded = np.rint(plane)
        is_valid = (np.abs(rounded - plane) < tolerance) & (rounded >= 0) & (rounded <= MAX_VALUE)
        if not is_valid.all():
            cause = f"its values are not all whole numbers from 0 to {MAX_VALUE}"
            raise BadFileError(mask.path, cause)
        values[..., z] = rounded
    return values


def find_organ_files(folder: Path) -> dict[str, Path]:
    """Return the files of a folder with a mask for each organ, by the organs' names."""
    names = volumes.list_files(folder, others=Counter())
    return {volumes.strip_extension(Path(name).name): folder / name for name in names}


def _list_segments(path: Path) -> list[_Segment]:
    """Return the segments that 3D Slicer has named in a file, and none for any other file."""
    if not path.name.lower().endswith(".nrrd"):
        return []
    try:
        fields = itk_files.read_header_fields(path)
    except RuntimeError:
        return []  # reading its voxels says why
    matches = [re.fullmatch(r"Segment(\d+)_Name", key) for key in fields]
    segments = []
    for number in sorted((match[1] for match in matches if match), key=int):
        # Before Slicer 4.11, each segment had a layer of its own.
        layer = int(fields.get(f"Segment{number}_Layer", number))
        value = int(fields.get(f"Segment{number}_LabelValue", 1))
        segments.append(_Segment(fields[f"Segment{number}_Name"], layer, value))
    return segments


def read_structure_names(*paths: Path) -> dict[str, int | None]:
    """Return the structures that a case's masks name, with their values if they have such."""
    names: dict[str, int | None] = {}
    for path in paths:
        if path.is_dir():
            names |= dict.fromkeys(find_organ_files(path))
        elif dicom.is_dicom(path):
            names |= structure_sets.read_structure_names(path)
        else:
            for segment in _list_segments(path):  # values repeat in the later layers
                names[segment.name] = segment.value if segment.layer == 0 else None
    return names


def _read_on_grid(
    path: Path, scan: Volume, rules: Rules, labels: Labels = _ONE_STRUCTURE
) -> Volume:
    """Read a mask's file, and lay it on the axes and the grid of its scan.

    The pixels of an image are turned into the values of `labels`.
    """
    if image_files.is_image(path):
        mask = image_masks.read(path, labels)
    else:
        mask = volumes.read(path, is_literal=rules.is_literal)
    return place_on_grid(mask, scan, rules.mask_geometry)


def _take_channel(mask: Volume, channel: int) -> Volume:
    return replace(mask, voxels=mask.voxels[..., [channel]])


def _to_binary(mask: Volume) -> NDArray[np.bool_]:
    """Return the voxels of a mask's one structure, whatever its value."""
    values = require_integer_values(mask)
    if ((values > 0) & (values < values.max())).any():
        raise BadFileError(mask.path, "it should hold one structure, but holds several labels")
    return values > 0


def _split_one_hot(mask: Volume) -> list[NDArray[np.bool_]]:
    """Return the voxels of each structure of a mask that has a channel for each.

    The first channel is left out as background if it is large and is just what the others leave.
    """
    channels = range(mask.voxels.shape[3])
    first, *others = (_to_binary(_take_channel(mask, channel)) for channel in channels)
    is_complement = (first != np.logical_or.reduce(others)).all()
    if is_complement and first.mean() > _MIN_BACKGROUND_SHARE:
        return others
    return [first, *others]


def list_values(mask: Volume) -> list[int]:
    """Return the values that a mask holds. The structures of a one-hot mask count from 1."""
    if mask.voxels.shape[3] > 1:
        return list(range(len(_split_one_hot(mask)) + 1))
    return list(np.unique(require_integer_values(mask)).tolist())


def _read_structures(
    paths: Sequence[Path],
    scan: Volume,
    wanted: Mapping[str, str],
    rules: Rules,
    mended: Counter[str],
) -> Iterator[Structure]:
    """Yield, one at a time, the structures whose names are `wanted`, which has their labels.

    A label that is drawn on several series of a study is taken from the first of them.
    """
    origins: dict[str, Sequence[Path] | None] = {}  # by label
    for path in paths:
        names = [name for name in read_structure_names(path) if name in wanted]
        if path.is_dir():
            files = find_organ_files(path)
            for name in names:
                yield name, _to_binary(_read_on_grid(files[name], scan, rules))
        elif dicom.is_dicom(path):
            series = scan.drawn_on.get(path)
            names = [name for name in names if origins.setdefault(wanted[name], series) == series]
            yield from structure_sets.read(path, scan, names, rules, mended)
        else:
            mask = _read_on_grid(path, scan, rules)
            for name, layer, value in _list_segments(path):
                if name in names:
                    yield name, require_integer_values(_take_channel(mask, layer)) == value


def _mark_unlabelled(mask: LabelMap, voxels: NDArray[np.bool_]) -> None:
    """Give those of the voxels that are background a new code, in which all labels are unknown."""
    code = len(mask.table)
    mask.table = np.vstack([mask.table, np.full(mask.table.shape[1], UNKNOWN, np.int8)])
    mask.codes = mask.codes.astype(np.min_scalar_type(code))
    mask.codes[voxels & (mask.codes == 0)] = code


def _join_structures(
    structures: Iterable[Structure],
    scan: Volume,
    labels: Labels,
    rules: Rules,
    mended: Counter[str],
) -> LabelMap:
    """Return one mask of structures that are named after labels, or else mark voxels to ignore.

    Where labels that exclude each other overlap, the smaller wins, so that a structure inside
    another survives. A label with no structure is unknown rather than absent.
    """
    mask = LabelMap.from_indices(np.zeros(scan.shape, np.uint8), len(labels))
    label_by_name = {fold_name(name): label for label, name in enumerate(labels.names)}
    undrawn_labels = set(range(1, len(labels)))
    ignored_areas = []
    for name, voxels in structures:
        label = label_by_name.get(labels.synonyms.fold(name))
        if label is None:
            ignored_areas.append(voxels)
        else:
            mask.set(voxels, label, INSIDE)
            undrawn_labels.discard(label)

    has_overlaps = len(mask.table) > len(labels)  # each further code is a combination of labels
    if has_overlaps and not labels.are_regions:
        mended["overlap"] += int(mask.count_voxels_by_code()[len(labels) :].sum())
        # Labels are painted in this order, so the last one wins.
        order = (
            range(len(labels))
            if rules.is_literal
            else np.argsort(-mask.count_voxels_by_label(), kind="stable")
        )
        mask = LabelMap.from_indices(mask.find_topmost_labels(order), len(labels))
    if not rules.is_literal:
        for label in undrawn_labels:
            mask.mark_unknown(label)
    for voxels in ignored_areas:
        _mark_unlabelled(mask, voxels)
    return mask


def _find_merged_label(value: int, labels: Labels) -> str | None:
    """Return the name of the label that a mask's value stands for, where values are merged."""
    label_by_value = labels.synonyms.label_by_value
    if value == 0:
        return labels.names[0]
    if value in label_by_value:
        return label_by_value[value]
    # A label that lists no value has its own.
    for label_value, name in zip(labels.values, labels.names, strict=True):
        if value == label_value and name not in label_by_value.values():
            return name
    return IGNORE if value == labels.ignore else labels.synonyms.label_for_the_rest


def _merge_values(mask: Volume, labels: Labels) -> LabelMap:
    """Turn a file into a label map by the values that --names-file merges, and refuse any other."""
    values = require_integer_values(mask)
    index_by_name = {fold_name(name): index for index, name in enumerate(labels.names)}
    index_by_value = np.zeros(MAX_VALUE + 1, np.uint8)
    ignored_values = []
    for value in np.unique(values).tolist():
        name = _find_merged_label(value, labels)
        if name is None:
            cause = (
                f"it holds {value}, which --names-file lists under no label, nor under background"
            )
            raise BadFileError(mask.path, cause)
        if name == IGNORE:
            ignored_values.append(value)
        elif name != BACKGROUND:
            index_by_value[value] = index_by_name[fold_name(name)]
    merged = LabelMap.from_indices(index_by_value[values], len(labels))
    if ignored_values:
        _mark_unlabelled(merged, np.isin(values, ignored_values))
    return merged


def _name_merged_channels(
    channels: Sequence[NDArray[np.bool_]], labels: Labels, path: Path
) -> Iterator[Structure]:
    """Yield the channels of a one-hot mask, which count as the values from 1, with their labels."""
    for value, voxels in enumerate(channels, start=1):
        name = _find_merged_label(value, labels)
        if name is None:
            raise BadFileError(path, f"--names-file lists its channel {value} under no label")
        if name != BACKGROUND:
            yield name, voxels


def _decode_values(mask: Volume, labels: Labels) -> LabelMap:
    """Turn a file of the labels' values into a label map, and refuse any other value."""
    values = require_integer_values(mask)
    # The values that a file may hold, and a row of the table for each. Any other gets the code -1.
    declared_values, table = labels.build_table()
    code_by_value = np.full(MAX_VALUE + 1, -1, np.int16)
    code_by_value[declared_values] = range(len(declared_values))
    codes = code_by_value[values]
    if codes.min() < 0:
        undeclared = ", ".join(map(str, np.unique(values[codes < 0])[:_MAX_NAMED_VALUES]))
        raise BadFileError(mask.path, f"it holds {undeclared}, which no label declares")
    return LabelMap(codes.astype(np.min_scalar_type(len(table) - 1)), table)


@silence.silence_libraries()
def read(
    paths: Sequence[Path], scan: Volume, labels: Labels, rules: Rules = Rules()
) -> tuple[LabelMap, Counter[str]]:
    """Return a case's mask on its scan's grid, and the counts of what was mended in it.

    Structures are matched to the labels by name if any name matches, and else by value or channel.
    """
    mended: Counter[str] = Counter()
    if not paths:  # the scan is all background
        return LabelMap.from_indices(np.zeros(scan.shape, np.uint8), len(labels)), mended
    names = read_structure_names(*paths)
    label_names = set(map(fold_name, labels.names[1:]))
    # If any structure is named after a label, one called "ignore" is read too, as unlabelled
    # voxels.
    if label_names & set(map(labels.synonyms.fold, names)):
        if not rules.is_literal:
            label_names.add(IGNORE)
        label_by_name = {name: labels.synonyms.fold(name) for name in names}
        wanted = {name: label for name, label in label_by_name.items() if label in label_names}
        structures = _read_structures(paths, scan, wanted, rules, mended)
        return _join_structures(structures, scan, labels, rules, mended), mended

    path = paths[0]
    has_only_names = path.is_dir() or dicom.is_dicom(path)
    do_names_conflict = not (labels.are_unnamed or are_numbers(names))
    if has_only_names or do_names_conflict:
        listed = ", ".join(names) or "none"
        cause = f"its structures are {listed}, and the labels {', '.join(labels.names[1:])}"
        raise BadFileError(path, cause)

    mask = _read_on_grid(path, scan, rules, labels)
    for part in paths[1:]:  # further images, each with another object
        part_voxels = _read_on_grid(part, scan, rules, labels).voxels
        mask = replace(mask, voxels=np.maximum(mask.voxels, part_voxels))
    mended.update(mask.mended)
    if mask.voxels.shape[3] == 1:
        decode = _merge_values if labels.synonyms.merges_values else _decode_values
        return decode(mask, labels), mended
    channels = _split_one_hot(mask)
    if labels.synonyms.merges_values:
        merged_channels = _name_merged_channels(channels, labels, path)
        return _join_structures(merged_channels, scan, labels, rules, mended), mended
    if len(channels) != len(labels) - 1:
        cause = f"it is one-hot for {len(channels)} structures, and there are {len(labels) - 1}"
        raise BadFileError(path, cause)
    named_channels = zip(labels.names[1:], channels, strict=True)
    return _join_structures(named_channels, scan, labels, rules, mended), mended
