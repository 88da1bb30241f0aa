"""From a data set's measures to the settings of a training on patches."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from tensorflow_vnet.config import PLAN, THICK, Config
from tensorflow_vnet.dataloading.auto import capacity, intensities, survey, symmetry
from tensorflow_vnet.dataloading.auto.survey import SECOND_PART, SIDES, THICKNESS, Measures
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.distributed.device import Gpu
from tensorflow_vnet.imaging.files import profiles, volumes
from tensorflow_vnet.imaging.label_map import UNKNOWN

EPOCH_STEPS = 250
_SEEN = 1 / 16  # of a scan, the least that a patch should cover
_AROUND, _SMALLEST = (
    2,
    3 / 8,
)  # a patch's side over the typical label's; its least share of the room
_STRIDED, _CONVOLVED = 2, 1.5  # spacings within these factors of the finest are treated alike
_SMOOTHNESS = 2.0
_FEWEST_CASES = 20

Sides = NDArray[np.float64]


def _geometry(measures: Sequence[Measures]) -> tuple[Sides, Sides]:
    """Return the typical spacing, and the median extent in mm, with thick slices on one axis."""
    axes = [volumes.slice_axis(one.spacing) for one in measures]
    ratio = np.median([max(one.spacing) / sorted(one.spacing)[1] for one in measures])
    axis = Counter(a for a in axes if a is not None).most_common()[0][0] if ratio > THICK else None
    pairs = list(zip(measures, axes, strict=True))
    spacings = np.array([profiles.swap_axes(one.spacing, own, axis) for one, own in pairs])
    shapes = np.array([profiles.swap_axes(one.shape, own, axis) for one, own in pairs])
    spacing = np.median(spacings, axis=0)
    if axis is not None:  # as in nnU-Net, so that the thinner slices among them are not lost
        spacing[axis] = max(np.percentile(spacings[:, axis], 10), np.delete(spacing, axis).max())
    return spacing, np.median(spacings * shapes, axis=0)


def _spacing(
    typical: Sides, extent: Sides, measures: Sequence[Measures], voxels: int
) -> tuple[float, ...]:
    """Coarsen until a patch sees enough of a scan, as far as the thinnest label allows."""
    limit = min(np.nanmedian(rows[:, THICKNESS]) for rows in survey.by_label(measures).values()) / 2
    spacing, finest = typical, typical.min()
    while (extent / spacing).prod() * _SEEN > voxels and (finest := finest * 1.05) <= limit:
        spacing = np.maximum(typical, finest)
    return tuple(float(f"{side:.5g}") for side in spacing)


def _patch_sides(config: Config, extent: Sides, measures: Sequence[Measures], limit: int) -> Sides:
    """The median scan, cut down to a cube in mm or, across thick slices, to a fifth of one."""
    sides, weights = np.maximum(np.rint(extent / config.spacing), 1), np.array(config.spacing)
    if (axis := config.slice_axis) is not None:
        weights[axis], limit = 5 * weights[axis], limit // 2
    elif sides.prod() > limit:  # small structures learn faster from more and smaller patches
        lengths = [
            np.nanmedian(rows[:, SIDES].max(1)) for rows in survey.by_label(measures).values()
        ]
        enough = (_AROUND * np.median(lengths)) ** 3 / weights.prod()
        limit = int(np.clip(enough, _SMALLEST * limit, limit))
    while sides.prod() > limit:
        sides[np.argmax(np.where(sides > 4, sides * weights, 0))] -= 1
    return sides


def _text(numbers: Any) -> str:
    return "".join(str(int(number)) for number in numbers)


def _strides(config: Config, sides: Sides, most: int) -> tuple[str, ...]:
    """Halve the long axes whose voxels are about the finest, level by level."""
    spacing, strides = np.array(config.spacing), list[str]()
    levels = len(config.widths or config.kernels)
    while len(strides) + 1 < (levels or most):
        is_long = (sides > 7) & ((sides % 2 == 0) | ("input_shape" not in config.origins))
        stride = 1 + (is_long & (spacing < _STRIDED * spacing[is_long].min(initial=np.inf)))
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
        is_convolved |= spacing < _CONVOLVED * np.median(spacing)
        kernels.append(_text(1 + 2 * is_convolved))
    return (*kernels[:-1], "333")


def _widths(widths: tuple[int, ...], levels: int) -> tuple[int, ...]:
    above = (*widths, *widths[-1:] * levels)[: levels - 1]
    return (*above, widths[-1] if levels > 3 else widths[levels - 1])


def are_scribbles(measures: Sequence[Measures]) -> bool:
    """Whether the masks leave the labels' borders open. Whole slices show them along two axes."""
    drawn, faces = np.sum([one.borders for one in measures], axis=0).T
    return bool(faces.any() and (drawn < 0.2 * np.maximum(faces, 1)).all())


def find_single_part_labels(measures: Sequence[Measures]) -> list[int]:
    """Return the labels that may be one piece, as far as enough cases can show it."""
    found, is_sparse = [], any([UNKNOWN] * len(one.table[0]) in one.table for one in measures)
    for label, rows in survey.by_label(measures).items():
        seconds = rows[~np.isnan(rows[:, SECOND_PART]), SECOND_PART]
        if len(seconds) >= _FEWEST_CASES and (is_sparse or np.mean(seconds < 0.005) >= 0.98):
            found.append(label)
    return found


def _schedule(config: Config, planned: int) -> dict[str, Any]:
    steps = max(1, round(planned * config.budget))
    if "epochs" in config.origins:
        return {"epoch_steps": EPOCH_STEPS}
    epochs = math.ceil(steps / (config.epoch_steps or EPOCH_STEPS))
    return {"epochs": epochs, "epoch_steps": math.ceil(steps / epochs)}


def _choose(config: Config, **values: Any) -> Config:
    return settings.resolve(config, plan=values)


def _mirroring(config: Config, found: Task, measures: Sequence[Measures]) -> Config:
    twins = symmetry.find_twins(measures, are_scribbles(measures))
    is_symmetric = twins is not None or bool(config.twins)
    config = _choose(config, flip_axes=("x",) if is_symmetric else ("none",))
    if twins and config.flipped_axes == [0]:
        config = _choose(config, twins=[found.labels.values[index] for index in twins])
    found.labels.swap_twins(config.twins)
    return _choose(config, mirror=config.augment and "x" in config.flip_axes)


def plan(
    config: Config, found: Task, measures: Sequence[Measures], gpu: Gpu | None = None
) -> Config:
    """Choose each open setting, in the light of those that are given."""
    if gpu and gpu.has_tensor_cores and not config.bfloat16:
        config = _choose(config, use_amp=True)
    room = capacity.estimate(
        gpu.memory if gpu else 0, len(found.labels), config.use_amp or bool(config.bfloat16)
    )
    typical, extent = _geometry(measures)
    config = _choose(config, spacing=_spacing(typical, extent, measures, room.patch_voxels))
    sides = np.array(config.input_shape, float)
    if "input_shape" not in config.origins:
        sides = _patch_sides(config, extent, measures, room.patch_voxels)
    config = _choose(config, strides=_strides(config, sides, len(room.widths)))
    shape = tuple(math.ceil(s / m) * m for s, m in zip(sides, config.multiples, strict=True))
    config = _choose(
        config,
        input_shape=shape,
        batch_size=min(max(2, room.batch_voxels // math.prod(shape)), 4),
        kernels=_kernels(config),
        widths=_widths(room.widths, len(config.strides) + 1),
        normalization=intensities.choose_normalization(found, measures),
        smoothness=_SMOOTHNESS if are_scribbles(measures) else 0,
        **_schedule(config, room.steps),
    )
    channels = len(found.modalities)
    wrong = f"--normalization needs {channels} values, one for each channel"
    settings.refuse({wrong: len(config.normalization) != channels})
    config.check_network()
    return _choose(
        _mirroring(config, found, measures),
        eval_interval=math.ceil(config.epochs / 2),
        **intensities.ct_settings(config, measures),
    )


def to_json(config: Config) -> dict[str, Any]:
    """The plan, without the parts that do not apply."""
    unused = {name for name in ("twins", "smoothness", "use_amp") if not getattr(config, name)}
    if not any(kind.startswith("ct") for kind in config.normalization):
        unused |= {"ct_window", "ct_statistics"}
    return {n: settings.to_json_value(getattr(config, n)) for n in PLAN if n not in unused}


def describe(config: Config) -> str:
    """The plan as the flags that would give it."""
    lines = ["Plan (each of these flags overrides its part):"]
    for name, value in to_json(config).items():
        lines.append(f"  {settings.format_flag(name, value)}")
    return "\n".join(lines)
