"""The part of a plan that says how each channel is normalised."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto.survey import Measures
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.imaging.files import profiles

_AIR_TO_BONE = (-1024.0, 2000.0)
_FINEST = 30.0  # Hounsfield units; smaller differences are mostly noise
_DROWNED = 4  # a deviation this many times a typical label's spread hides that label's contrast


def with_modalities(found: Task, measures: Sequence[Measures], info: Callable[[str], None]) -> Task:
    """Where nothing names the modalities, take the channels in Hounsfield units for CT."""
    if not found.are_modalities_assumed:
        return found
    channels = zip(*(one.intensities for one in measures), strict=True)
    names = ["CT" if np.mean([*map(profiles.looks_like_ct, c)]) > 0.5 else "MRI" for c in channels]
    info(f"By their values, the scans are taken for {', '.join(names)}. --modality overrides that.")
    return replace(found, modalities=names)


def _labelled(measures: Sequence[Measures], channels: list[int]) -> Any:
    return np.array([value for one in measures for c in channels for value in one.foreground[c]])


def _typical_label(measures: Sequence[Measures], channels: list[int]) -> tuple[float, float]:
    """Return the median label's intensity, and the range of the middle half of its voxels."""
    rows = np.array([label[c] for one in measures for label in one.quartiles for c in channels])
    return float(np.median(rows[:, 1])), max(float(np.median(rows[:, 2] - rows[:, 0])), _FINEST)


def choose_normalization(found: Task, measures: Sequence[Measures]) -> tuple[str, ...]:
    """CT is compressed if bone or air is labelled beside soft tissue, which would look flat."""
    ct, other = "ct", "nonzero" if np.median([one.filled for one in measures]) < 0.75 else "zscore"
    channels = [n for n, name in enumerate(found.modalities) if profiles.is_ct(name)]
    if len(values := _labelled(measures, channels)):
        is_drowned = values.std() > _DROWNED * _typical_label(measures, channels)[1]
        ct = "ct_asinh" if is_drowned else "ct"
    return tuple(ct if n in channels else other for n in range(len(found.modalities)))


def ct_settings(config: Config, measures: Sequence[Measures]) -> dict[str, Any]:
    channels = [n for n, kind in enumerate(config.normalization) if kind.startswith("ct")]
    if not len(values := _labelled(measures, channels)):
        return {}
    if "ct_asinh" in config.normalization:
        window, statistics = _AIR_TO_BONE, _typical_label(measures, channels)
    else:
        low, high = np.percentile(values, (0.5, 99.5))
        # Labels of nearly one value would be clipped into their surroundings.
        margin = max(0, 100 - (high - low)) / 2
        window = (round(float(low - margin), 1), round(float(high + margin), 1))
        window = config.ct_window if "ct_window" in config.origins else window
        deviation = max(values.clip(*window).std(), (window[1] - window[0]) / 10)
        statistics = (values.clip(*window).mean(), deviation)
    return {"ct_window": window, "ct_statistics": tuple(float(f"{v:.5g}") for v in statistics)}
