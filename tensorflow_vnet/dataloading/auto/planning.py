"""From a data set's measures to the settings of a training on patches."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from tensorflow_vnet.config import PLAN, THICK, Config
from tensorflow_vnet.dataloading import profiles, volumes
from tensorflow_vnet.dataloading.auto.survey import Measures
from tensorflow_vnet.dataloading.task import Task

STEPS, EPOCH_STEPS = 2500, 250
_PATCH_VOXELS, _BATCH_VOXELS = 1 << 17, 1 << 18  # a patch of thick slices has half as many
_SEEN = 1 / 16  # of a scan, the least that a patch should cover
_ALIKE = 1.5  # spacings within this factor of the finest are strided and convolved alike
_WIDTHS = {4: (16, 32, 64, 128), 5: (16, 32, 64, 96, 128)}
# A label's figures in a case: its volume, its volume over its surface, its box's centre and sides,
# and the size of its second part over that of its largest.
_CENTRE, _WIDTH, _SECOND_PART, _FIGURES = slice(2, 5), 5, 8, 9
_FORM, _ALIKE_FORM = [0, 1, 5, 6, 7], (2.5, 1.4, 1.5, 1.5, 1.5)
_FEWEST_CASES = 20

Sides = NDArray[np.float64]


def _geometry(measures: Sequence[Measures]) -> tuple[Sides, Sides]:
    """Return the typical spacing, and the median extent in mm, with thick slices on one axis."""
    axes = [volumes.slice_axis(one.spacing) for one in measures]
    ratio = np.median([max(one.spacing) / sorted(one.spacing)[1] for one in measures])
    axis = Counter(a for a in axes if a is not None).most_common()[0][0] if ratio > THICK else None
    pairs = list(zip(measures, axes, strict=True))
    spacings = np.array([profiles.swapped(one.spacing, own, axis) for one, own in pairs])
    shapes = np.array([profiles.swapped(one.shape, own, axis) for one, own in pairs])
    spacing = np.median(spacings, axis=0)
    if axis is not None:  # as in nnU-Net, so that the thinner slices among them are not lost
        spacing[axis] = max(np.percentile(spacings[:, axis], 10), np.delete(spacing, axis).max())
    return spacing, np.median(spacings * shapes, axis=0)


def _by_label(measures: Sequence[Measures]) -> list[NDArray[np.float64]]:
    """For each label that occurs, its figures by case; NaN where it is absent."""
    labels = zip(*(one.labels for one in measures), strict=True)
    return [np.array([row or [np.nan] * _FIGURES for row in rows]) for rows in labels if any(rows)]


def _spacing(typical: Sides, extent: Sides, measures: Sequence[Measures]) -> tuple[float, ...]:
    """Coarsen until a patch sees enough of a scan, as far as the thinnest label allows."""
    limit = min(np.nanmedian(rows[:, 1]) for rows in _by_label(measures)) / 2
    spacing, finest = typical, typical.min()
    while (extent / spacing).prod() * _SEEN > _PATCH_VOXELS and (finest := finest * 1.05) <= limit:
        spacing = np.maximum(typical, finest)
    return tuple(float(f"{side:.5g}") for side in spacing)


def _patch_sides(config: Config, extent: Sides) -> Sides:
    """The median scan, cut down to a cube in mm or, across thick slices, to a fifth of one."""
    sides, weights = np.maximum(np.rint(extent / config.spacing), 1), np.array(config.spacing)
    limit = _PATCH_VOXELS
    if (axis := config.slice_axis) is not None:
        weights[axis], limit = 5 * weights[axis], limit // 2
    while sides.prod() > limit:
        sides[np.argmax(np.where(sides > 4, sides * weights, 0))] -= 1
    return sides


def _text(numbers: Any) -> str:
    return "".join(str(int(number)) for number in numbers)


def _strides(config: Config, sides: Sides) -> tuple[str, ...]:
    """Halve the long axes whose voxels are about the finest, level by level."""
    spacing, strides = np.array(config.spacing), list[str]()
    levels = len(config.widths or config.kernels)
    while len(strides) + 1 < (levels or max(_WIDTHS)):
        is_long = (sides >= 8) & ((sides % 2 == 0) | ("input_shape" not in config.origins))
        stride = 1 + (is_long & (spacing < _ALIKE * spacing[is_long].min(initial=np.inf)))
        if strides and not levels and (stride == 2).sum() < (1 if len(strides) < 3 else 2):
            break
        strides.append(_text(stride))
        sides, spacing = sides / stride, spacing * stride
    return tuple(strides)


def _kernels(config: Config) -> tuple[str, ...]:
    """An axis is convolved along from the level where its voxels are about the finest."""
    spacing, is_convolved, kernels = np.array(config.spacing), np.zeros(3, bool), []
    for stride in ("111", *config.strides):
        spacing = spacing * [int(step) for step in stride]
        is_convolved |= spacing < _ALIKE * np.median(spacing)
        kernels.append(_text(1 + 2 * is_convolved))
    return (*kernels[:-1], "333")


def _widths(levels: int) -> tuple[int, ...]:
    widths = _WIDTHS[4 if levels <= 4 else 5]
    return (*widths, *widths[-1:] * levels)[:levels]


def _lie_side_by_side(first: NDArray[np.float64], second: NDArray[np.float64]) -> bool:
    """Whether two labels could be each other's mirror images: alike, and always left and right."""
    is_both = ~np.isnan(first[:, 0] + second[:, 0])
    first, second = first[is_both], second[is_both]
    if not is_both.any():
        return False
    ratios = np.abs(np.median(np.log(first[:, _FORM] / second[:, _FORM]), axis=0))
    offset = first[:, _CENTRE] - second[:, _CENTRE]
    is_beside = np.abs(offset[:, 0]) > np.linalg.norm(offset[:, 1:], axis=1)
    is_steady = abs(np.mean(np.sign(offset[:, 0]) * is_beside)) > 0.8
    return bool(is_steady and (ratios < np.log(_ALIKE_FORM)).all())


def _lies_aside(rows: NDArray[np.float64], middles: NDArray[np.float64]) -> bool:
    """Whether a label keeps to one side of the scan. Its twin may be there without a label."""
    is_there = ~np.isnan(rows[:, 0])
    offset = (rows[:, _CENTRE.start] - middles)[is_there] / rows[is_there, _WIDTH]
    return bool(
        is_there.sum() >= 3 and abs(np.mean(np.sign(offset) * (np.abs(offset) > 0.5))) > 0.8
    )


def has_sides(measures: Sequence[Measures]) -> bool:
    """Whether a mirror image could have other labels. Names would tell in only some languages."""
    labels, middles = (
        _by_label(measures),
        np.array([m.shape[0] * m.spacing[0] / 2 for m in measures]),
    )
    is_paired = any(_lie_side_by_side(*pair) for pair in itertools.combinations(labels, 2))
    return is_paired or any(_lies_aside(rows, middles) for rows in labels)


def single_parts(measures: Sequence[Measures]) -> list[int]:
    """Return the labels that are one piece in nearly all of enough cases to be sure of it."""
    found = []
    for label, rows in enumerate(zip(*(one.labels for one in measures), strict=True), start=1):
        seconds = np.array([row[_SECOND_PART] for row in rows if row])
        if len(seconds) >= _FEWEST_CASES and np.mean(seconds < 0.005) >= 0.98:
            found.append(label)
    return found


def with_modalities(found: Task, measures: Sequence[Measures], info: Callable[[str], None]) -> Task:
    """Where nothing names the modalities, take the channels in Hounsfield units for CT."""
    if not found.are_modalities_assumed:
        return found
    channels = zip(*(one.intensities for one in measures), strict=True)
    names = ["CT" if np.mean([*map(profiles.looks_like_ct, c)]) > 0.5 else "MRI" for c in channels]
    info(f"By their values, the scans are taken for {', '.join(names)}. --modality overrides that.")
    return replace(found, modalities=names)


def _intensities(found: Task, measures: Sequence[Measures]) -> dict[str, Any]:
    other = "nonzero" if np.median([one.filled for one in measures]) < 0.75 else "zscore"
    return {"normalization": tuple("ct" if profiles.is_ct(m) else other for m in found.modalities)}


def _ct(config: Config, measures: Sequence[Measures]) -> dict[str, Any]:
    channels = [channel for channel, kind in enumerate(config.normalization) if kind == "ct"]
    values = np.array([v for one in measures for c in channels for v in one.foreground[c]])
    if not len(values):
        return {}
    low, high = np.percentile(values, (0.5, 99.5))
    # Labels of nearly one value would be clipped into their surroundings.
    margin = max(0, 100 - (high - low)) / 2
    window = (round(float(low - margin), 1), round(float(high + margin), 1))
    window = config.ct_window if "ct_window" in config.origins else window
    deviation = max(values.clip(*window).std(), (window[1] - window[0]) / 10)
    statistics = (values.clip(*window).mean(), deviation)
    return {"ct_window": window, "ct_statistics": tuple(float(f"{v:.5g}") for v in statistics)}


def _schedule(config: Config) -> dict[str, Any]:
    steps = max(1, round(STEPS * config.budget))
    if "epochs" in config.origins:
        return {"epoch_steps": EPOCH_STEPS}
    epochs = math.ceil(steps / (config.epoch_steps or EPOCH_STEPS))
    return {"epochs": epochs, "epoch_steps": math.ceil(steps / epochs)}


def _choose(config: Config, **values: Any) -> Config:
    return settings.resolve(config, plan=values)


def plan(config: Config, found: Task, measures: Sequence[Measures]) -> Config:
    """Choose each open setting, in the light of those that are given."""
    typical, extent = _geometry(measures)
    config = _choose(config, spacing=_spacing(typical, extent, measures))
    is_sized = "input_shape" in config.origins
    sides = np.array(config.input_shape, float) if is_sized else _patch_sides(config, extent)
    config = _choose(config, strides=_strides(config, sides))
    shape = tuple(math.ceil(s / m) * m for s, m in zip(sides, config.multiples, strict=True))
    config = _choose(
        config,
        input_shape=shape,
        batch_size=min(max(2, _BATCH_VOXELS // math.prod(shape)), 4),
        kernels=_kernels(config),
        widths=_widths(len(config.strides) + 1),
        flip_axes=("none",) if has_sides(measures) else ("x",),
        **_intensities(found, measures),
        **_schedule(config),
    )
    channels = len(found.modalities)
    wrong = f"--normalization needs {channels} values, one for each channel"
    settings.refuse({wrong: len(config.normalization) != channels})
    config.check_network()
    return _choose(
        config,
        mirror=config.augment and "x" in config.flip_axes,
        eval_interval=math.ceil(config.epochs / 2),
        **_ct(config, measures),
    )


def stored(config: Config) -> dict[str, Any]:
    names = [name for name in PLAN if "ct" in config.normalization or not name.startswith("ct_")]
    return {name: settings.to_json_value(getattr(config, name)) for name in names}


def describe(config: Config) -> str:
    """The plan as the flags that would give it."""
    lines = ["Plan (each of these flags overrides its part):"]
    for name, value in stored(config).items():
        lines.append(f"  {settings.as_flag(name, value)}")
    return "\n".join(lines)
