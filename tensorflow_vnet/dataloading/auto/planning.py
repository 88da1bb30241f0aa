"""The plan of `auto`: the settings of a training on patches, chosen from a data set's measures.

Each step builds on those before it, and leaves a setting alone if the user has given it:

1. The device limits the voxels of a patch and of a batch, the widths and the steps (capacity.py).
2. The spacing is the scans' typical one, and the patch the typical scan cut to size (geometry.py).
3. The strides, kernels and widths follow from the spacing and the patch (topology.py).
4. The intensities of the labelled voxels decide each channel's normalisation (intensities.py).
5. Patches are mirrored unless a label keeps to one side and has no twin (symmetry.py).

Images, and scans of one slice, get a *flat* plan, whose second step is in flat_geometry.py.

`measures` has what survey.py measured in each case. *Twins* are two labels that swap in a mirror
image, such as the kidneys. `config.origins` says where each setting came from, and lacks those that
have their defaults.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from common import settings
from common.errors import UsageError
from tensorflow_vnet.config import PLAN, Config
from tensorflow_vnet.dataloading.auto import (
    capacity,
    flat_geometry,
    geometry,
    intensities,
    survey,
    symmetry,
    topology,
)
from tensorflow_vnet.dataloading.auto.capacity import Capacity
from tensorflow_vnet.dataloading.auto.survey import SECOND_PART, Measures
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.distributed.device import Gpu
from tensorflow_vnet.imaging.label_map import UNKNOWN

EPOCH_STEPS = 250
_FLAT_RATE_FACTOR = 2  # for the usual number of steps, or more
_MAX_FLAT_RATE_FACTOR = 4
_SCRIBBLE_SMOOTHNESS = 2.0  # the weight of the loss that lets scribbles spread to the borders
_MIN_SCRIBBLE_UNLABELLED_SHARE = 0.25  # of the voxels
_MAX_SCRIBBLE_BORDER_SHARE = 0.2  # of the foreground's surface that borders on labelled voxels

# A label may be one piece if enough cases have it, and nearly all have no second part to speak of.
_MIN_CASES_FOR_ONE_PIECE = 20
_MIN_ONE_PIECE_SHARE = 0.98
_MAX_SECOND_PART = 0.005  # of the largest part's size


def are_scribbles(measures: Sequence[Measures]) -> bool:
    """Return whether the masks are scribbles: strokes that leave the labels' borders undrawn.

    That must hold along every axis, since a fully drawn slice shows the borders along two. Masks
    that leave out only a rim around each structure are no scribbles.
    """
    if np.mean([case.unlabelled for case in measures]) < _MIN_SCRIBBLE_UNLABELLED_SHARE:
        return False
    # For each axis, the voxel faces on the foreground's border: those with labelled voxels on both
    # sides, and all of them.
    drawn_faces, all_faces = np.sum([case.borders for case in measures], axis=0).T
    is_undrawn = drawn_faces < _MAX_SCRIBBLE_BORDER_SHARE * np.maximum(all_faces, 1)
    return bool(all_faces.any() and is_undrawn.all())


def _has_unlabelled_voxels(case: Measures) -> bool:
    """Return whether a case's mask provides for voxels at which every label is unknown."""
    return any(all(state == UNKNOWN for state in row) for row in case.table)


def find_single_part_labels(
    measures: Sequence[Measures], min_cases: int = _MIN_CASES_FOR_ONE_PIECE
) -> list[int]:
    """Return the labels that may be one connected piece, as far as `min_cases` cases show it.

    Sparse masks cut any structure into pieces, so they rule out no label.
    """
    is_sparse = any(map(_has_unlabelled_voxels, measures))
    labels = []
    for label, figures in survey.group_by_label(measures).items():
        # For each case with the label: the size of its second largest part over that of its
        # largest.
        second_parts = figures[~np.isnan(figures[:, SECOND_PART]), SECOND_PART]
        if len(second_parts) < min_cases:
            continue
        if is_sparse or np.mean(second_parts < _MAX_SECOND_PART) >= _MIN_ONE_PIECE_SHARE:
            labels.append(label)
    return labels


def _propose(config: Config, **values: Any) -> Config:
    """Return the config with these values for the settings that nobody has given."""
    return settings.resolve(config, plan=values)


def _choose_schedule(config: Config, planned_steps: int) -> dict[str, Any]:
    """Divide the steps that --budget allows into epochs of equal length."""
    # With --epochs given, the budget does not apply.
    if "epochs" in config.origins:
        return {"epoch_steps": EPOCH_STEPS}
    steps = max(1, round(planned_steps * config.budget))
    epochs = math.ceil(steps / (config.epoch_steps or EPOCH_STEPS))
    return {"epochs": epochs, "epoch_steps": math.ceil(steps / epochs)}


def _choose_flat_rate_factor(config: Config) -> float:
    """Return the factor on a flat network's learning rate. A short training gets a higher one."""
    steps = config.epochs * (config.epoch_steps or EPOCH_STEPS)
    factor = _FLAT_RATE_FACTOR * math.sqrt(max(1, capacity.STEPS / steps))
    return round(min(factor, _MAX_FLAT_RATE_FACTOR), 1)


def _plan_geometry(
    config: Config, measures: Sequence[Measures], max_voxels: int
) -> tuple[Config, NDArray[np.float64]]:
    """Return the config with its spacing, and the sides of a patch of at most `max_voxels`."""
    if config.flat:
        if "spacing" not in config.origins:
            image_side = flat_geometry.choose_image_side(measures, max_voxels)
            config = _propose(config, image_side=image_side)
        spacing = flat_geometry.choose_spacing(config, measures, max_voxels)
        config = _propose(config, spacing=spacing)
        return config, flat_geometry.choose_patch(config, measures, max_voxels)
    scan = geometry.find_typical_scan(measures)
    config = _propose(config, spacing=geometry.choose_spacing(scan, measures, max_voxels))
    return config, geometry.choose_patch(config, scan, measures, max_voxels)


def _plan_network(config: Config, measures: Sequence[Measures], limits: Capacity) -> Config:
    """Choose the spacing, the patch and the batch, and the network's levels to suit them.

    Return the config with those settings. `limits` are the sizes that the device allows.
    """
    config, patch = _plan_geometry(config, measures, limits.patch_voxels)
    if "input_shape" in config.origins:
        patch = np.array(config.input_shape, float)
    config = _propose(config, strides=topology.choose_strides(config, patch, len(limits.widths)))

    # `config.multiples` has the product of all strides along each axis.
    input_shape = tuple(  # rounded up, so that the strides divide it
        math.ceil(side / multiple) * multiple
        for side, multiple in zip(patch, config.multiples, strict=True)
    )
    fitting_patches = limits.batch_voxels // math.prod(input_shape)
    return _propose(
        config,
        input_shape=input_shape,
        batch_size=min(max(limits.min_batch_size, fitting_patches), limits.max_batch_size),
        kernels=topology.choose_kernels(config),
        widths=topology.choose_widths(limits.widths, levels=len(config.strides) + 1),
    )


def _plan_mirroring(config: Config, task: Task, measures: Sequence[Measures]) -> Config:
    """Choose whether to mirror along x, in training and in prediction, and which labels swap."""
    twins = symmetry.find_twins(measures, are_scribbles=are_scribbles(measures))
    # `twins` is None if a mirror image would mislead, and empty if no labels need to swap.
    can_mirror = twins is not None or bool(config.twins)
    flip_axes = ["x"] if can_mirror else ["none"]
    # An image has no upright if no label keeps to a side in either direction.
    if config.flat and twins == [] and not config.twins and symmetry.find_twins(measures, 1) == []:
        flip_axes.append("y")
    config = _propose(config, flip_axes=flip_axes)
    # Twins swap only in a flip along x, axis 0. The setting holds their values in a mask file.
    if twins and config.flipped_axes == [0]:
        config = _propose(config, twins=[task.labels.values[index] for index in twins])
    task.labels.swap_twins(config.twins)  # refuses a wrong --twins
    return _propose(config, mirror=config.augment and "x" in config.flip_axes)


def _check_units(measures: Sequence[Measures]) -> None:
    """Refuse cases of which some are in mm and others in pixels, since no spacing suits both."""
    count = sum(case.has_spacing for case in measures)
    if 0 < count < len(measures):
        raise UsageError(
            f"{count} of the {len(measures)} scans state their spacing, and the others do not. "
            'Give each TIFF stack a file CASE.json that holds {"spacing": [Z, Y, X]} in mm.'
        )


def estimate_capacity(config: Config, task: Task, gpu: Gpu | None) -> Capacity:
    """Return the sizes that `gpu`, or else the CPU, allows in the precision of `config`."""
    limits = capacity.estimate(
        gpu_bytes=gpu.memory if gpu else 0,
        label_count=len(task.labels),
        is_16_bit=config.use_amp or bool(config.bfloat16),
    )
    return capacity.flatten(limits, has_gpu=bool(gpu)) if config.flat else limits


def plan(
    config: Config, task: Task, measures: Sequence[Measures], gpu: Gpu | None = None
) -> Config:
    """Return the config with a planned value for each setting that the user has not given.

    `gpu` is None for a training on the CPU.
    """
    if gpu and gpu.has_tensor_cores and not config.bfloat16:
        config = _propose(config, use_amp=True)
    _check_units(measures)
    if flat_geometry.are_images(measures) and not config.spans_slices:
        config = _propose(config, flat=True)
    if config.flat:
        measures = list(map(flat_geometry.lay_flat, measures))
    limits = estimate_capacity(config, task, gpu)
    if config.flat and not gpu and flat_geometry.are_labels_thin(measures):
        limits = capacity.narrow(limits, has_given_widths="widths" in config.origins)
    config = _plan_network(config, measures, limits)
    config = _propose(
        config,
        normalization=intensities.choose_normalization(task, measures),
        smoothness=_SCRIBBLE_SMOOTHNESS if are_scribbles(measures) else 0,
        **_choose_schedule(config, limits.steps),
    )
    if config.flat and config.optimizer == "muon" and config.origins.get("base_lr") != "flags":
        config = _propose(config, lr_factor=_choose_flat_rate_factor(config))
    channels = len(task.modalities)
    if len(config.normalization) != channels:
        raise UsageError(f"--normalization needs {channels} values, one for each channel.")
    config.check_network()

    config = _plan_mirroring(config, task, measures)
    return _propose(
        config,
        eval_interval=math.ceil(config.epochs / 2),
        **intensities.choose_ct_settings(config, measures),
    )


def to_json(config: Config) -> dict[str, Any]:
    """Return the plan's settings, without those that do not apply."""
    optional = ("flat", "image_side", "twins", "smoothness", "use_amp")
    unused = {name for name in optional if not getattr(config, name)}
    if not any(scheme.startswith("ct") for scheme in config.normalization):
        unused |= {"ct_window", "ct_statistics"}
    names = [name for name in PLAN if name not in unused]
    return {name: settings.to_json_value(getattr(config, name)) for name in names}


def describe(config: Config) -> str:
    """Return the plan as the flags that would give it."""
    lines = ["Plan (each of these flags overrides its part):"]
    for name, value in to_json(config).items():
        lines.append(f"  {settings.format_flag(name, value)}")
    if config.lr_factor is not None:
        lines.append(f"  {settings.format_flag('lr_factor', config.lr_factor)}")
    return "\n".join(lines)
