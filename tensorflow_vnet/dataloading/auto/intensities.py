"""The part of a plan that says how each channel is normalised.

Hounsfield units mean the same in every scan, so all CT scans share one window, mean and deviation,
taken from the labelled voxels. Any other channel gets a z-score within each scan.

The *plan* is the settings of a training on patches, such as the spacing and the patch size, which
are derived from the data.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto.survey import Measures
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.imaging.files import image_files, profiles

_AIR_TO_BONE_HU = (-1024.0, 2000.0)
_MIN_SPREAD_HU = 30.0  # smaller differences are mostly noise
_MIN_WINDOW_HU = 100  # in a narrower one, labels of one value are clipped into their surroundings
_WINDOW_PERCENTILES = (0.5, 99.5)  # of the labelled voxels, as in nnU-Net
_MAX_DEVIATIONS_PER_WINDOW = 10
_MAX_DEVIATION_IN_SPREADS = 4  # beyond this, a z-score hides the contrast of a typical label
_MIN_FILLED_SHARE = 0.75  # of a scan; where zeros surround less, the z-score leaves them out


def infer_modalities(task: Task, measures: Sequence[Measures], info: Callable[[str], None]) -> Task:
    """Return the task with each channel named CT or MRI by its values, unless it has names.

    A channel is CT if it looks like Hounsfield units in most cases. `info` prints the guess.
    """
    if not task.are_modalities_assumed:
        return task
    names = []
    # For each channel, a case's `intensities` has a low, the median and a high percentile.
    for channel_of_each_case in zip(*(case.intensities for case in measures), strict=True):
        ct_share = np.mean([profiles.looks_like_ct(channel) for channel in channel_of_each_case])
        names.append("CT" if ct_share > 0.5 else "MRI")
    info(f"By their values, the scans are taken for {', '.join(names)}. --modality overrides that.")
    return replace(task, modalities=names)


def _pool_labelled_values(measures: Sequence[Measures], channels: list[int]) -> Any:
    """Return the sampled intensities of all cases' labelled voxels in those channels."""
    values = []
    for case in measures:
        for channel in channels:
            # For each channel, `foreground` is a list of values sampled from the labelled voxels.
            values += case.foreground[channel]
    return np.array(values)


def _measure_typical_label(
    measures: Sequence[Measures], channels: list[int]
) -> tuple[float, float]:
    """Return the median label's intensity, and its spread: the interquartile range."""
    quartiles = []
    for case in measures:
        # A case has the three quartiles of the intensities by label, and then by channel.
        for label_quartiles in case.quartiles:
            quartiles += [label_quartiles[channel] for channel in channels]
    lower, median, upper = np.array(quartiles).T
    spread = max(float(np.median(upper - lower)), _MIN_SPREAD_HU)
    return float(np.median(median)), spread


def _choose_ct_scheme(measures: Sequence[Measures], channels: list[int]) -> str:
    """Return the normalisation of the CT `channels`: "ct", or "ct_asinh" for a wide range.

    If bone or air is labelled beside soft tissue, a linear scale leaves the soft tissue almost no
    contrast. asinh compresses the extremes instead.
    """
    values = _pool_labelled_values(measures, channels)
    if not len(values):
        return "ct"
    _, spread = _measure_typical_label(measures, channels)
    return "ct_asinh" if values.std() > _MAX_DEVIATION_IN_SPREADS * spread else "ct"


def choose_normalization(task: Task, measures: Sequence[Measures]) -> tuple[str, ...]:
    """Return the name of each channel's normalisation scheme."""
    ct_channels = [index for index, name in enumerate(task.modalities) if profiles.is_ct(name)]
    ct_scheme = _choose_ct_scheme(measures, ct_channels)
    # `filled` is the share of a scan that lies in the box around its voxels that are not 0.
    is_mostly_zeros = np.median([case.filled for case in measures]) < _MIN_FILLED_SHARE
    # In a photo, 0 is only the darkest value of one colour.
    is_colour = image_files.are_colours(task.modalities)
    other_scheme = "nonzero" if is_mostly_zeros and not is_colour else "zscore"
    return tuple(ct_scheme if profiles.is_ct(name) else other_scheme for name in task.modalities)


def _choose_window(labelled_values: Any) -> tuple[float, float]:
    """Return the range in Hounsfield units that holds nearly all values, widened if narrow."""
    low, high = np.percentile(labelled_values, _WINDOW_PERCENTILES)
    margin = max(0, _MIN_WINDOW_HU - (high - low)) / 2
    return round(float(low - margin), 1), round(float(high + margin), 1)


def choose_ct_settings(config: Config, measures: Sequence[Measures]) -> dict[str, Any]:
    """Return the window that CT is clipped to, and the centre and scale that normalise it."""
    channels = [index for index, name in enumerate(config.normalization) if name.startswith("ct")]
    values = _pool_labelled_values(measures, channels)
    if not len(values):
        return {}
    if "ct_asinh" in config.normalization:
        window = _AIR_TO_BONE_HU
        centre, scale = _measure_typical_label(measures, channels)
    else:
        # `origins` lists the settings that do not have their defaults.
        is_given = "ct_window" in config.origins
        window = config.ct_window if is_given else _choose_window(values)
        clipped = values.clip(*window)
        centre = clipped.mean()
        scale = max(clipped.std(), (window[1] - window[0]) / _MAX_DEVIATIONS_PER_WINDOW)
    statistics = (float(f"{centre:.5g}"), float(f"{scale:.5g}"))
    return {"ct_window": window, "ct_statistics": statistics}
