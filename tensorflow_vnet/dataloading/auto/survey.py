"""What a plan needs to know about each case, measured once and kept in the cache."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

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
from tensorflow_vnet.imaging.files import masks, profiles, volumes
from tensorflow_vnet.imaging.files.profiles import Profile
from tensorflow_vnet.imaging.files.volumes import BadFileError, skip_or_raise
from tensorflow_vnet.imaging.label_map import INSIDE, UNKNOWN, Box, LabelMap, enclosing_box

# A label's figures in a case: its volume, its volume over its surface, its box's centre and sides,
# and the size of its second part over that of its largest.
VOLUME, THICKNESS, CENTRE, SIDES, SECOND_PART, _FIGURES = 0, 1, slice(2, 5), slice(5, 8), 8, 9
_CACHE_VERSION = 5  # of what is stored in the cache, and of how it is computed
_SAMPLES = 2000  # of a case's foreground intensities
_SPECK = 3  # voxels that an annotator's slip may leave apart from a structure
_VOXELS_AT_ONCE = 170_000_000  # over all threads; each voxel takes about 20 bytes meanwhile


class Measures(NamedTuple):
    shape: list[int]
    spacing: list[float]
    intensities: list[list[float]]  # as in a profile
    foreground: list[list[float]]  # by channel, a sample of the labelled voxels
    filled: float  # the share of the scan within the box of voxels that are not 0
    # By label, and None if it is absent: the figures that `_label` lists.
    labels: list[list[float] | None]
    mended: dict[str, int]
    quartiles: list[list[list[float]]]  # of the intensities, by label that is there and by channel
    borders: list[list[int]]  # as `_borders` counts them
    table: list[list[int]]  # of its mask
    presence: list[int]  # likewise

    @property
    def profile(self) -> Profile:
        return Profile(self.spacing, self.intensities, self.mended)


@dataclass(frozen=True)
class SurveyedCases:
    """Cases that stay on disk. Those to train on have `folders` in the cache."""

    cases: list[Case]
    measures: list[Measures]
    skipped: int = 0
    folders: list[Path] = field(default_factory=list)
    targets: Targets | None = None

    def __len__(self) -> int:
        return len(self.cases)

    @property
    def profiles(self) -> list[Profile]:
        return [one.profile for one in self.measures]

    @property
    def presence(self) -> list[list[int]]:
        return [one.presence for one in self.measures]


def _label(own: NDArray[np.bool_], box: tuple[slice, ...], spacing: Any) -> list[float]:
    """Return a label's figures, all but the last in mL and mm."""
    volume, padded = own.sum() * spacing.prod(), np.pad(own, 1)
    faces = [np.count_nonzero(np.diff(padded, axis=axis)) for axis in range(3)]
    area = np.dot(faces, spacing.prod() / spacing)
    centre = [(side.start + side.stop) / 2 for side in box] * spacing
    parts = np.sort(np.bincount(ndimage.label(own, np.ones((3, 3, 3)))[0][own], minlength=2))
    second = parts[-2] / parts[-1] if parts[-2] > _SPECK else 0
    return [volume / 1000, volume / area, *centre, *(own.shape * spacing), float(second)]


def by_label(measures: Sequence[Measures]) -> dict[int, NDArray[np.float64]]:
    """For the index of each label that occurs, its figures by case; NaN where it is absent."""
    labels = enumerate(zip(*(one.labels for one in measures), strict=True), start=1)
    return {
        n: np.array([row or [np.nan] * _FIGURES for row in rows]) for n, rows in labels if any(rows)
    }


def _borders(mask: LabelMap, box: Box) -> list[list[int]]:
    """By axis, count the foreground's faces that have a labelled voxel behind them, and all."""
    near = mask.codes[tuple(slice(max(0, side.start - 1), side.stop + 1) for side in box)]
    is_inside, is_labelled = (mask.table[:, 1:] == INSIDE).any(1), (mask.table != UNKNOWN).any(1)
    counts = []
    for axis in range(3):
        codes = np.moveaxis(near, axis, 0)
        is_border = codes[1:] != codes[:-1]
        pairs = np.stack([codes[1:][is_border], codes[:-1][is_border]])
        pairs = pairs[:, is_inside[pairs].any(0)]
        counts.append([int(is_labelled[pairs].all(0).sum()), pairs.shape[1]])
    return counts


def _spread(values: NDArray[np.float32]) -> list[list[float]]:
    """Each channel's quartiles."""
    sparse = np.nan_to_num(values[:: -(-len(values) // _SAMPLES)], posinf=0, neginf=0)
    return list(np.percentile(sparse, (25, 50, 75), axis=0).T.tolist())


def measure(found: Task, case: Case) -> Measures:
    scan, mask = cases.read_case(found, case)
    boxes, quartiles = mask.boxes(), []
    labels: list[list[float] | None] = [None] * len(boxes)
    for index, box in enumerate(boxes):
        if box:
            own = mask.inside(index + 1, box)
            labels[index] = _label(own, box, scan.spacing)
            quartiles.append(_spread(scan.voxels[box][own]))
    filled = ndimage.find_objects(scan.voxels.any(axis=3).view(np.uint8))
    share = mask.codes[filled[0]].size / mask.codes.size if filled else 1.0
    values, borders = scan.voxels[:0, 0, 0], [[0, 0]] * 3
    if box := enclosing_box(boxes):
        values = np.random.default_rng(0).choice(scan.voxels[box][mask.foreground()[box]], _SAMPLES)
        borders = _borders(mask, box)
    foreground = [channel[np.isfinite(channel)].tolist() for channel in values.T]
    spacing, intensities, mended = profiles.of_scan(scan)
    return Measures(
        list(scan.shape), spacing, intensities, foreground, share, labels, dict(mended),
        quartiles, borders, mask.table.tolist(), mask.presence(),
    )  # fmt: skip


def _key(found: Task, case: Case) -> list[object]:
    reading: list[object] = [repr(found.labels), found.rules]
    reading += [found.rules.correct_ct and profiles.is_ct(name) for name in found.modalities]
    organs = list(masks.organ_files(case.mask)) if case.mask.is_dir() else []
    return [_CACHE_VERSION, case.digest, *organs, *reading]


def _measured(found: Task, case: Case) -> Measures:
    def make(folder: Path) -> None:
        write_json(folder / "measures.json", measure(found, case)._asdict())

    folder = cache.entry("scan-measures", _key(found, case), make)
    return Measures(**json.loads((folder / "measures.json").read_bytes()))


def _threads(measures: Sequence[Measures]) -> int:
    voxels = [int(np.prod(one.shape)) * len(one.intensities) for one in measures]
    return max(1, _VOXELS_AT_ONCE // max(voxels, default=_VOXELS_AT_ONCE))


def survey(
    config: Config, found: Task, chosen: Sequence[Case], info: Callable[[str], None], show: bool
) -> SurveyedCases:
    """Measure every case now, so that a bad one stops the run before it starts."""
    kept: list[Case] = []
    measures: list[Measures] = []
    for part in (chosen[:1], chosen[1:]):  # the first shows how many fit in memory at once
        results = cases.map_cases(
            lambda case: _measured(found, case),
            part,
            show_progress=show,
            max_threads=_threads(measures),
        )
        for case, result in zip(part, results, strict=True):
            if isinstance(result, BadFileError):
                skip_or_raise(config, result, info)
            else:
                kept.append(case)
                measures.append(result)
    if chosen and not kept:
        raise UsageError(f"none of {len(chosen)} cases can be used. The doctor command says why.")
    return SurveyedCases(kept, measures, len(chosen) - len(kept))


def prepare_cases(
    config: Config, found: Task, surveyed: SurveyedCases, show: bool
) -> SurveyedCases:
    """Put the cases into the cache as the plan in `config` prepares them."""
    plan = [config.spacing, config.normalization, config.ct_window, config.ct_statistics]

    def prepare(case: Case) -> Path:
        def make(folder: Path) -> None:
            scan, mask = cases.read_case(found, case)
            turned = volumes.with_slices_along(scan, config.slice_axis)
            mask.codes = volumes.turn_between(mask.codes, scan.turn, turned.turn)
            prepared_cases.write_case(config, turned.voxels, turned.spacing, mask, folder)

        return cache.entry("prepared-scan", [*plan, *_key(found, case)], make)

    folders = []
    for result in cases.map_cases(
        prepare, surveyed.cases, show_progress=show, max_threads=_threads(surveyed.measures)
    ):
        if isinstance(result, BadFileError):  # it has changed since it was measured
            raise result
        folders.append(result)
    targets = Targets(found.labels, [one.table for one in surveyed.measures], config.twins)
    return replace(surveyed, folders=folders, targets=targets)
