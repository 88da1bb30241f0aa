"""A scan's spacing and intensities in brief, and warnings about scans that do not fit a network."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import volumes
from tensorflow_vnet.dataloading.volumes import Volume

PLANES = ("sagittal", "coronal", "axial")
_AIR = -1024  # scanners fill the corners with values below it
_SAMPLES = 64  # voxels along each axis, at least
_FAR, _FAR_IF_RESAMPLED = 1.3, 2.0  # factors on the training's spacings


class Profile(NamedTuple):
    spacing: list[float]
    intensities: list[list[float]]  # each channel's percentiles 0.5, 50 and 99.5


def is_ct(modality: str) -> bool:
    return modality.strip().upper() == "CT"


def of_scan(scan: Volume) -> Profile:
    sparse = scan.voxels[tuple(slice(None, None, max(1, side // _SAMPLES)) for side in scan.shape)]
    finite = (values[np.isfinite(values)] for values in np.moveaxis(sparse, 3, 0))
    spread = [np.percentile(v if len(v) else [0], (0.5, 50, 99.5)).tolist() for v in finite]
    return Profile(scan.spacing.round(6).tolist(), spread)


def looks_like_ct(intensities: Sequence[float]) -> bool:
    """Air is near -1000, and tissue is above -200. MRI and PET are barely ever negative."""
    low, _, high = intensities
    return -3100 < low < -700 and -200 < high < 3200


def planned_spacing(spacing: Sequence[float], axis: int | None) -> list[float]:
    """A scan's spacing once its slices lie along `axis`."""
    return swapped(spacing, volumes.slice_axis(spacing), axis)


def swapped(values: Sequence[float], first: int | None, second: int | None) -> list[float]:
    result = list(values)
    if first is not None and second is not None:
        result[first], result[second] = result[second], result[first]
    return result


def ranges(config: Config, profiles: Sequence[Profile]) -> dict[str, Any]:
    """Return the least and the most of each figure, for a manifest."""
    spacings = [planned_spacing(one.spacing, config.slice_axis) for one in profiles]
    figures = {"spacing": np.array(spacings)}
    figures["intensities"] = np.array([one.intensities for one in profiles])
    axes = {volumes.slice_axis(one.spacing) for one in profiles}
    extremes = {name: [v.min(0).tolist(), v.max(0).tolist()] for name, v in figures.items()}
    return extremes | {"planes": [plane for axis, plane in enumerate(PLANES) if axis in axes]}


def _sides(spacing: Any) -> str:
    return " x ".join(f"{side:.3g}" for side in spacing)


def has_offset(config: Config, profile: Profile, modalities: Sequence[str]) -> bool:
    """Whether a CT has its air near 0, as scanners store it, and the window is not moved too."""
    channels = zip(profile.intensities, modalities, strict=True)
    is_offset = any(is_ct(m) and -50 < low < 100 and high > 900 for (low, _, high), m in channels)
    return is_offset and sum(config.ct_window) / 2 < 600


def _about_units(config: Config, profile: Profile, modalities: Sequence[str]) -> Iterator[str]:
    if has_offset(config, profile, modalities):
        (bottom, top), (mean, deviation) = config.ct_window, config.ct_statistics
        more = f" --ct-statistics {mean - _AIR:g},{deviation:g}" if config.uses_patches else ""
        yield (
            "the values do not look like Hounsfield units, where air is -1000. If 1024 was added "
            f"to them, pass --ct-window {bottom - _AIR:g},{top - _AIR:g}{more}"
        )
    for intensities, modality in zip(profile.intensities, modalities, strict=True):
        if not is_ct(modality) and looks_like_ct(intensities):
            yield (
                f"the values look like Hounsfield units, but are taken for {modality}. To train on "
                'CT, pass --modality CT or write "CT" in dataset.json'
            )


def _about_spacing(config: Config, profile: Profile, trained: Mapping[str, Any]) -> Iterator[str]:
    least, most = np.array(trained["spacing"])
    spacing = planned_spacing(profile.spacing, config.slice_axis)
    far = _FAR_IF_RESAMPLED if config.uses_patches else _FAR
    if (spacing > most * far).any() or (spacing < least / far).any():
        known = " to ".join(dict.fromkeys((_sides(least), _sides(most))))
        way = "Resample the scan to that, or train with --recipe auto, which resamples"
        yield (
            f"the spacing is {_sides(profile.spacing)} mm, and the network trained on {known} mm. "
            + ("The scan is resampled, but check its mask" if config.uses_patches else way)
        )
    axis, planes = volumes.slice_axis(profile.spacing), trained.get("planes")
    if config.slice_axis is not None and axis is not None and planes and PLANES[axis] not in planes:
        yield (
            f"the slices are closest to {PLANES[axis]}, and the network trained on "
            f"{' and '.join(planes)} ones. They are segmented as they are; check the mask"
        )


def _about_intensities(
    profile: Profile, modalities: Sequence[str], trained: Mapping[str, Any]
) -> Iterator[str]:
    channels = zip(profile.intensities, *trained["intensities"], modalities, strict=True)
    for (low, _, high), least, most, modality in channels:
        width = most[2] - least[0]
        is_far = high - low < (least[2] - most[0]) / 10 or high - low > 10 * width
        if is_ct(modality):
            is_far |= not least[0] - 500 < max(low, _AIR) < max(most[0], _AIR) + 500
        else:
            is_far |= not least[0] - width <= low <= most[0] + width
        if is_far:
            yield (
                f"the values run from {low:.4g} to {high:.4g}, and the network trained on "
                f"{modality} from {least[0]:.4g} to {most[2]:.4g}. Check the modality and the units"
            )


def warnings(
    config: Config,
    profiles: Mapping[str, Profile],
    modalities: Sequence[str],
    trained: Mapping[str, Any] | None = None,
) -> list[str]:
    """Return one warning for each kind of misfit among named scans. `trained` is from `ranges`."""
    kinds: defaultdict[str, dict[str, str]] = defaultdict(dict)
    for name, profile in profiles.items():
        found = {"values": list(_about_units(config, profile, modalities))}
        if trained and "intensities" in trained:
            found["values"] += _about_intensities(profile, modalities, trained)
        if trained:
            found["spacing"] = list(_about_spacing(config, profile, trained))
        for kind, texts in found.items():
            if texts:
                kinds[kind][name] = texts[0]
    lines = []
    for texts_by_name in kinds.values():
        (name, text), more = next(iter(texts_by_name.items())), len(texts_by_name) - 1
        lines.append(f"{name}{f' and {more} more' if more else ''}: {text}.")
    return lines
