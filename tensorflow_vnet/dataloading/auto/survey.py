"""What a plan needs to know about each case, measured once and kept in the cache.

The *plan* is the settings of a training on patches, such as the spacing and the patch size, which
are derived from the data.

A mask holds a *code* for each voxel: a row of the mask's `table`, which has a column for each
label, the background first, and says whether the voxel is inside that label, outside it, or
unknown.
"""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from common import cache
from common.errors import UsageError
from common.files import write_json
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases
from tensorflow_vnet.dataloading.auto import prepared_cases
from tensorflow_vnet.dataloading.targets import Targets
from tensorflow_vnet.dataloading.task import Case, Task
from tensorflow_vnet.imaging.files import image_files, masks, profiles, volumes
from tensorflow_vnet.imaging.files.profiles import Profile
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume, skip_or_raise
from tensorflow_vnet.imaging.label_map import (
    FULL_CONNECTIVITY,
    INSIDE,
    UNKNOWN,
    Box,
    LabelMap,
    find_enclosing_box,
)

# The columns of a label's figures in one case:
VOLUME = 0  # mL
THICKNESS = 1  # its volume over its surface, in mm
BOX_CENTRE = slice(2, 5)  # mm from the scan's corner
BOX_SIDES = slice(5, 8)  # mm
SECOND_PART = 8  # the size of its second largest connected part over that of the largest
_FIGURE_COUNT = 9

_CACHE_VERSION = 8  # of what is stored in the cache, and of how it is computed
_SAMPLES = 2000  # of a case's foreground intensities
_MAX_SPECK_VOXELS = 3  # that an annotator's slip may leave apart from a structure
_VOXELS_AT_ONCE = 170_000_000  # over all threads; each voxel takes about 20 bytes meanwhile


class Measures(NamedTuple):
    shape: list[int]
    spacing: list[float]
    intensities: list[list[float]]  # by channel, the percentiles 0.5, 50 and 99.5
    foreground: list[list[float]]  # by channel, a sample of the labelled voxels
    filled: float  # the share of the scan within the box of voxels that are not 0
    # By label, and None if it is absent: its figures, in the columns named above.
    labels: list[list[float] | None]
    mended: dict[str, int]  # what reading had to mend, and how much of it
    quartiles: list[list[list[float]]]  # of the intensities, by label that is there and by channel
    borders: list[list[int]]  # as `_count_border_faces` counts them
    table: list[list[int]]  # of its mask: for each code, the state of each label
    presence: list[int]  # by label: INSIDE if the mask has it, else OUTSIDE, or UNKNOWN if undrawn
    has_spacing: bool = True  # otherwise, lengths are in pixels
    is_movie: bool = False  # its slices are points in time
    unlabelled: float = 0.0  # the share of the voxels at which every label is unknown

    @property
    def profile(self) -> Profile:
        return Profile(self.spacing, self.intensities, self.mended, self.has_spacing)


@dataclass(frozen=True)
class SurveyedCases:
    """Cases that stay on disk. Those to train on have `folders` in the cache."""

    cases: list[Case]
    measures: list[Measures]
    skipped: int = 0
    folders: list[Path] = field(default_factory=list)
    targets: Targets | None = None
    is_colour: bool = False  # the channels are red, green and blue

    def __len__(self) -> int:
        return len(self.cases)

    @property
    def profiles(self) -> list[Profile]:
        return [case.profile for case in self.measures]

    @property
    def presence(self) -> list[list[int]]:
        """For each case, whether each label is inside its mask, absent or not drawn."""
        return [case.presence for case in self.measures]


def _measure_label(inside: NDArray[np.bool_], box: Box, scan: Volume) -> list[float]:
    """Return the figures of a label, given its box and which voxels of that box are in it."""
    spacing = scan.spacing
    volume_mm3 = inside.sum() * spacing.prod()
    padded = np.pad(inside, 1)
    # The surface is made of the voxel faces where the label begins or ends along an axis.
    face_counts = [int(np.count_nonzero(np.diff(padded, axis=axis))) for axis in range(3)]
    if 1 in scan.shape:  # a single slice shows only the label's outline
        face_counts[scan.shape.index(1)] = 0
    surface_mm2 = np.dot(face_counts, spacing.prod() / spacing)
    box_centre = [(span.start + span.stop) / 2 for span in box] * spacing
    box_sides = inside.shape * spacing

    parts, _ = ndimage.label(inside, FULL_CONNECTIVITY)
    # The voxel counts of the two largest connected parts. With a single part, the second is 0.
    second_size, largest_size = np.sort(np.bincount(parts[inside], minlength=2))[-2:]
    second_part = second_size / largest_size if second_size > _MAX_SPECK_VOXELS else 0
    thickness = volume_mm3 / surface_mm2
    return [volume_mm3 / volumes.MM3_PER_ML, thickness, *box_centre, *box_sides, float(second_part)]


def group_by_label(measures: Sequence[Measures]) -> dict[int, NDArray[np.float64]]:
    """Return each label's figures over all cases, by the label's index.

    The array has a row for each case, which is NaN where the case lacks the label. A label that no
    case has is left out.
    """
    absent = [np.nan] * _FIGURE_COUNT
    rows_by_label = zip(*(case.labels for case in measures), strict=True)
    figures = {}
    for label, rows in enumerate(rows_by_label, start=1):
        if any(rows):
            figures[label] = np.array([row or absent for row in rows])
    return figures


def _count_border_faces(mask: LabelMap, box: Box) -> list[list[int]]:
    """For each axis, count the voxel faces on the borders of the foreground within a box.

    Return two counts for each: of the faces with labelled voxels on both sides, and of all.
    """
    box_with_margin = tuple(slice(max(0, span.start - 1), span.stop + 1) for span in box)
    is_foreground_code = (mask.table[:, 1:] == INSIDE).any(1)
    is_labelled_code = (mask.table != UNKNOWN).any(1)
    counts = []
    for axis in range(3):
        codes = np.moveaxis(mask.codes[box_with_margin], axis, 0)
        is_border = codes[1:] != codes[:-1]
        # Shape (2, face): the codes on both sides of each face. Keep those that touch the
        # foreground.
        code_pairs = np.stack([codes[1:][is_border], codes[:-1][is_border]])
        code_pairs = code_pairs[:, is_foreground_code[code_pairs].any(0)]
        labelled_count = int(is_labelled_code[code_pairs].all(0).sum())
        counts.append([labelled_count, code_pairs.shape[1]])
    return counts


def _measure_quartiles(values: NDArray[np.float32]) -> list[list[float]]:
    """Return each channel's quartiles, from an even sample of values (voxel, channel)."""
    step = math.ceil(len(values) / _SAMPLES)
    sample = np.nan_to_num(values[::step], posinf=0, neginf=0)
    return list(np.percentile(sample, (25, 50, 75), axis=0).T.tolist())


def _measure_filled_share(scan: Volume) -> float:
    """Return the share of a scan within the box around its voxels that are not 0."""
    is_nonzero = np.asarray(scan.voxels.any(axis=3))
    boxes = ndimage.find_objects(is_nonzero.view(np.uint8))
    return float(is_nonzero[boxes[0]].size / is_nonzero.size) if boxes else 1.0


def _sample_foreground(scan: Volume, mask: LabelMap, box: Box | None) -> list[list[float]]:
    """Return, by channel, the finite values of a sample of the foreground, which lies in `box`."""
    if box is None:
        return [[] for _ in range(scan.voxels.shape[3])]
    foreground = scan.voxels[box][mask.is_foreground()[box]]
    sample = np.random.default_rng(0).choice(foreground, _SAMPLES)
    return [channel[np.isfinite(channel)].tolist() for channel in sample.T]


def measure(task: Task, case: Case) -> Measures:
    """Read a case and measure it, without the cache."""
    scan, mask = cases.read_case(task, case)
    boxes = mask.find_boxes()
    label_figures: list[list[float] | None] = []
    quartiles = []
    for label, box in enumerate(boxes, start=1):
        if box is None:
            label_figures.append(None)
            continue
        inside = mask.is_inside(label, box)
        label_figures.append(_measure_label(inside, box, scan))
        quartiles.append(_measure_quartiles(scan.voxels[box][inside]))

    foreground_box = find_enclosing_box(boxes)
    is_code_unlabelled = (mask.table == UNKNOWN).all(1)
    unlabelled_count = mask.count_voxels_by_code()[is_code_unlabelled].sum()
    profile = profiles.measure_scan(scan)
    return Measures(
        shape=list(scan.shape),
        spacing=profile.spacing,
        intensities=profile.intensities,
        foreground=_sample_foreground(scan, mask, foreground_box),
        filled=_measure_filled_share(scan),
        labels=label_figures,
        mended=dict(profile.mended),
        quartiles=quartiles,
        borders=_count_border_faces(mask, foreground_box) if foreground_box else [[0, 0]] * 3,
        table=mask.table.tolist(),
        presence=mask.find_presence(),
        has_spacing=scan.has_spacing,
        is_movie=bool(scan.image_info and scan.image_info.is_movie),
        unlabelled=float(unlabelled_count / mask.codes.size),
    )


def _make_cache_key(task: Task, case: Case) -> list[object]:
    """Return a case's key in the cache: every value that affects the result of reading it."""
    # A mask may be a folder with a file for each organ. The digest lacks those files' names.
    organ_names = list(masks.find_organ_files(case.mask)) if case.mask.is_dir() else []
    corrects_ct = [task.rules.correct_ct and profiles.is_ct(name) for name in task.modalities]
    return [_CACHE_VERSION, case.digest, *organ_names, repr(task.labels), task.rules, *corrects_ct]


def _measure_with_cache(task: Task, case: Case) -> Measures:
    """Return a case's measures from the cache, after measuring it if they are not there."""

    def write_measures(folder: Path) -> None:
        write_json(folder / "measures.json", measure(task, case)._asdict())

    folder = cache.open_entry("scan-measures", _make_cache_key(task, case), write_measures)
    return Measures(**json.loads((folder / "measures.json").read_bytes()))


def _count_threads(measures: Sequence[Measures]) -> int:
    """Return how many cases like the largest of these fit in memory at once; 1 if there is none."""
    # `intensities` has an entry for each channel, so this counts the voxels of all channels.
    voxels = [math.prod(case.shape) * len(case.intensities) for case in measures]
    return max(1, _VOXELS_AT_ONCE // max(voxels, default=_VOXELS_AT_ONCE))


def survey(
    config: Config,
    task: Task,
    chosen: Sequence[Case],
    info: Callable[[str], None],
    *,
    show_progress: bool,
) -> SurveyedCases:
    """Measure every chosen case now, so that a bad one stops the run before it starts.

    `info` prints a line for each case that --skip-bad-files leaves out.
    """
    usable: list[Case] = []
    measures: list[Measures] = []
    for part in (chosen[:1], chosen[1:]):  # the first shows how many fit in memory at once
        results = cases.map_cases(
            partial(_measure_with_cache, task),
            part,
            show_progress=show_progress,
            max_threads=_count_threads(measures),
        )
        for case, result in zip(part, results, strict=True):
            if isinstance(result, BadFileError):
                skip_or_raise(config, result, info)
            else:
                usable.append(case)
                measures.append(result)
    if chosen and not usable:
        raise UsageError(f"none of {len(chosen)} cases can be used. The doctor command says why.")
    return SurveyedCases(usable, measures, skipped=len(chosen) - len(usable))


def _prepare_with_cache(config: Config, task: Task, case: Case) -> Path:
    """Return the cache's folder with a case as the plan prepares it, which is made if need be.

    The scan and its mask are first turned so that thick slices lie along the plan's axis for them.
    """

    def write_case(folder: Path) -> None:
        scan, mask = cases.read_case(task, case)
        turned = volumes.turn_slices_along(scan, config.slice_axis)
        # A `turn` says how a volume's axes lie against its file's. The mask follows its scan's.
        mask.codes = volumes.turn_between(mask.codes, scan.turn, turned.turn)
        prepared_cases.write_case(config, turned.voxels, turned.spacing, mask, folder)

    plan: list[object] = [
        config.spacing,
        config.normalization,
        config.ct_window,
        config.ct_statistics,
        config.flat,
        config.image_side,
    ]
    return cache.open_entry("prepared-scan", [*plan, *_make_cache_key(task, case)], write_case)


def prepare_cases(
    config: Config, task: Task, surveyed: SurveyedCases, *, show_progress: bool
) -> SurveyedCases:
    """Put the cases into the cache as the plan in `config` prepares them, ready to train on."""
    results = cases.map_cases(
        partial(_prepare_with_cache, config, task),
        surveyed.cases,
        show_progress=show_progress,
        max_threads=_count_threads(surveyed.measures),
    )
    folders = []
    for result in results:
        if isinstance(result, BadFileError):  # it has changed since it was measured
            raise result
        folders.append(result)
    empty_patches = []
    if config.flat:
        label_count = len(task.labels)
        empty_patches = prepared_cases.count_empty_patches(folders, config.input_shape, label_count)
    tables = [case.table for case in surveyed.measures]
    targets = Targets(task.labels, tables, config.twins, empty_patches)
    is_colour = image_files.are_colours(task.modalities)
    return replace(surveyed, folders=folders, targets=targets, is_colour=is_colour)
