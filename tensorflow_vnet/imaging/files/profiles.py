"""A scan's spacing and intensities in brief, and whether they fit a network.

`mended` counts, by kind, the faults that reading has repaired, so that the user can be told.
`config.slice_axis` is the axis along which a network expects thick slices, if it does.
"""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.files.nifti import format_spacing
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume
from tensorflow_vnet.imaging.sequences import is_ct as is_ct

Number = TypeVar("Number", int, float)

PLANES = ("sagittal", "coronal", "axial")
OFFSET = 1024  # that scanners add to Hounsfield units, to store them unsigned
_MIN_SAMPLES = 64  # voxels along each axis
_PERCENTILES = (0.5, 50, 99.5)

# A scan fits a network if its spacing is within this factor of those that trained it.
_MAX_SPACING_FACTOR = 1.3
_MAX_RESAMPLED_SPACING_FACTOR = 2.0

# All of these are in Hounsfield units.
_CT_LOWEST = (-3100, -700)  # the range of a CT's low percentile, which is air or padding
_CT_HIGHEST = (-200, 3200)  # and of its high one, which is tissue, bone or metal
_LUNG_AND_FAT = (-900, -100)  # a CT with the offset has next to nothing here
_OFFSET_SOFT_TISSUE = (900, 1130)
_OFFSET_GAP = (600, 830)  # few voxels lie here with the offset, and dense bone does without it
_MAX_LUNG_AND_FAT_SHARE = 0.002
_MIN_SOFT_TISSUE_SHARE = 0.01
_MIN_TISSUE_OVER_GAP = 3
_MAX_RANGE_FACTOR = 10  # between the width of a CT's values and those that trained
_NO_AIR = -300  # the low percentile of a scan without Hounsfield units is above this

_MENDING_NOTES = {
    "overlap": "{total} voxels of {cases} cases lie in several structures and went to the smallest",
    "offset": f"{{cases}} CT scans had {OFFSET} added to their values, which is subtracted",
    volumes.UNEVEN_SLICES: (
        "{cases} scans have several slice distances, and are interpolated to their narrowest"
    ),
    "resampled channels": "In {cases} cases, channels on other grids are resampled to the first",
    "drawn on another series": (
        "In {cases} cases, structures are drawn on another series than the first channel, and are "
        "resampled to it"
    ),
    "colour": "{cases} colour images are read as grey, since the network takes one channel",
    "blurred": "{cases} masks have blurred borders, which are cut at half their brightness",
    "skipped slices": (
        "In {cases} cases, structures are drawn on only some of their slices. The {total} slices "
        "between them are interpolated"
    ),
    "contours beyond the scan": (
        "In {cases} cases, {total} contours lie on slices that the scan lacks, so those structures "
        "end with the scan. Check that no slice was lost in the export"
    ),
}


class Profile(NamedTuple):
    spacing: list[float]
    intensities: list[list[float]]  # each channel's percentiles 0.5, 50 and 99.5
    mended: Mapping[str, int] = {}  # as in its volume
    has_spacing: bool = True  # otherwise, `spacing` is in pixels


def _thin_out(voxels: Any) -> Any:
    """Return every n-th voxel along the first three axes, which is enough for statistics."""
    steps = [max(1, size // _MIN_SAMPLES) for size in voxels.shape[:3]]
    return voxels[:: steps[0], :: steps[1], :: steps[2]]


def measure_scan(scan: Volume) -> Profile:
    """Return a scan's profile: its spacing, and percentiles of each channel's finite values."""
    intensities = []
    for channel in np.moveaxis(_thin_out(scan.voxels), 3, 0):
        finite = channel[np.isfinite(channel)]
        intensities.append(np.percentile(finite if len(finite) else [0], _PERCENTILES).tolist())
    return Profile(scan.spacing.round(6).tolist(), intensities, dict(scan.mended), scan.has_spacing)


def looks_like_ct(intensities: Sequence[float]) -> bool:
    """Return whether a channel's percentiles show air and tissue. MRI and PET are not negative."""
    low, _, high = intensities
    return _CT_LOWEST[0] < low < _CT_LOWEST[1] and _CT_HIGHEST[0] < high < _CT_HIGHEST[1]


def reorient_spacing(spacing: Sequence[float], axis: int | None) -> list[float]:
    """Return a scan's spacing once it is turned so that its slices lie along `axis`."""
    return swap_axes(spacing, volumes.slice_axis(spacing), axis)


def swap_axes(values: Sequence[Number], first: int | None, second: int | None) -> list[Number]:
    """Return the values with those of two axes swapped, or unchanged if either is None."""
    result = list(values)
    if first is not None and second is not None:
        result[first], result[second] = result[second], result[first]
    return result


def summarise_ranges(config: Config, profiles: Sequence[Profile]) -> dict[str, Any]:
    """Return the ranges of the scans' spacings and intensities, and their slices' planes.

    A manifest stores this, so that `check_fit` can compare later scans with it.
    """
    spacings = np.array([reorient_spacing(scan.spacing, config.slice_axis) for scan in profiles])
    intensities = np.array([scan.intensities for scan in profiles])
    slice_axes = {volumes.slice_axis(scan.spacing) for scan in profiles}
    ranges: dict[str, Any] = {
        "spacing": [spacings.min(0).tolist(), spacings.max(0).tolist()],
        "intensities": [intensities.min(0).tolist(), intensities.max(0).tolist()],
        "planes": [plane for axis, plane in enumerate(PLANES) if axis in slice_axes],
    }
    if not any(scan.has_spacing for scan in profiles):
        ranges["in_pixels"] = True
    return ranges


def has_offset(values: Any) -> bool:
    """Return whether a CT has 1024 added: its soft tissue is near 1000, and nothing is like lung.

    Lower values tell nothing, since outside the field of view they may be anything.
    """
    sample = _thin_out(values)

    def share_between(low: float, high: float) -> float:
        return float(np.mean((sample > low) & (sample < high)))

    tissue_share = share_between(*_OFFSET_SOFT_TISSUE)
    return (
        share_between(*_LUNG_AND_FAT) < _MAX_LUNG_AND_FAT_SHARE
        and tissue_share > _MIN_SOFT_TISSUE_SHARE
        and tissue_share > _MIN_TISSUE_OVER_GAP * share_between(*_OFFSET_GAP)
    )


def _find_spacing_problems(
    config: Config, profile: Profile, trained: Mapping[str, Any]
) -> Iterator[str]:
    """Yield a message if a scan's spacing or plane of slices is unlike the training scans'.

    `trained` is what `summarise_ranges` gave for those.
    """
    least, most = np.array(trained["spacing"])
    spacing = reorient_spacing(profile.spacing, config.slice_axis)
    if config.uses_patches:
        factor = _MAX_RESAMPLED_SPACING_FACTOR
        advice = "The scan is resampled, but check its mask"
    else:
        factor = _MAX_SPACING_FACTOR
        advice = "Resample the scan to that, or train with --recipe auto, which resamples"
    if (spacing > most * factor).any() or (spacing < least / factor).any():
        known = " to ".join(dict.fromkeys((format_spacing(least), format_spacing(most))))
        yield (
            f"the spacing is {format_spacing(profile.spacing)} mm, and the network trained on "
            f"{known} mm. {advice}"
        )
    axis = volumes.slice_axis(profile.spacing)
    planes = trained.get("planes")
    if config.slice_axis is not None and axis is not None and planes and PLANES[axis] not in planes:
        yield (
            f"the slices are closest to {PLANES[axis]}, and the network trained on "
            f"{' and '.join(planes)} ones. They are segmented as they are; check the mask"
        )


def _find_unit_problems(
    config: Config, profile: Profile, trained: Mapping[str, Any]
) -> Iterator[str]:
    """Yield a message if only one of a scan and the training scans has a spacing.

    An image and a slice of 1 mm pixels pass for each other, since converters write that spacing.
    """
    if profile.has_spacing != trained.get("in_pixels", False):
        return
    least, most = np.array(trained["spacing"])[:, :2]
    if config.flat and np.allclose([least, most, profile.spacing[:2]], 1):
        return
    if profile.has_spacing:
        yield "it has a spacing in mm, and the network trained on images that have none"
    else:
        yield f"it states no spacing, and the network trained on {format_spacing(most)} mm"


class _Percentiles(NamedTuple):
    low: float
    median: float
    high: float


def _is_unlike_ct(scan: _Percentiles, least: _Percentiles, most: _Percentiles) -> bool:
    """Return whether a scan's values have another scale or zero than the training's CT scans.

    `least` and `most` have the smallest and the largest of each percentile over those scans.
    """
    width = scan.high - scan.low
    is_too_narrow = width < (least.high - most.low) / _MAX_RANGE_FACTOR
    is_too_wide = width > _MAX_RANGE_FACTOR * (most.high - least.low)
    # The margins are in Hounsfield units. A CT with no air in it has its low values in fat or in
    # soft tissue, so the limits are never below those.
    is_shifted_up = scan.low > max(most.low, 0) + 300 or scan.median > max(most.median, 100) + 600
    has_lost_air = scan.low > -50 and most.low < -500
    is_too_bright = scan.high > max(most.high, 0) + 700
    return is_too_narrow or is_too_wide or is_shifted_up or (has_lost_air and is_too_bright)


def _find_intensity_problems(
    profile: Profile, modalities: Sequence[str], trained: Mapping[str, Any]
) -> Iterator[str]:
    """Say which channels have other units than those that trained.

    A z-score allows for any scale of a modality that is not CT, but not for a CT in its place.
    """
    # `trained["intensities"]` is two lists by channel: the least and the greatest percentiles.
    channels = zip(modalities, profile.intensities, *trained["intensities"], strict=True)
    for modality, *percentiles in channels:
        scan, least, most = (_Percentiles(*values) for values in percentiles)
        if is_ct(modality):
            is_unlike = _is_unlike_ct(scan, least, most)
        else:
            is_unlike = looks_like_ct(scan) and least.low > _NO_AIR
        if is_unlike:
            yield (
                f"the values run from {scan.low:.4g} to {scan.high:.4g}, and the network trained "
                f"on {modality} from {least.low:.4g} to {most.high:.4g}. Check the modality and "
                "the units"
            )


def check_fit(
    config: Config,
    path: Path,
    profile: Profile,
    modalities: Sequence[str],
    trained: Mapping[str, Any],
) -> list[str]:
    """Refuse a scan that would get a wrong mask, and return warnings about one that might.

    `trained` is what `summarise_ranges` gave for the training scans.
    """
    if not trained:
        return []
    errors = list(_find_unit_problems(config, profile, trained))
    warnings: list[str] = []
    if "intensities" in trained:
        errors += _find_intensity_problems(profile, modalities, trained)
    if config.uses_patches:
        warnings += _find_spacing_problems(config, profile, trained)
    else:  # nothing resamples the scan
        errors += _find_spacing_problems(config, profile, trained)
    if errors and not config.allow_misfits:
        raise BadFileError(path, f"{errors[0]}. --allow-misfits segments it as it is")
    return [f"{path.name}: {text}." for text in errors + warnings]


def describe_mending(mended_by_case: Sequence[Mapping[str, int]]) -> list[str]:
    """Return a note on each kind of fault that reading has mended in any case."""
    lines = []
    for kind, template in _MENDING_NOTES.items():
        counts = [mended[kind] for mended in mended_by_case if mended.get(kind)]
        if counts:
            lines.append(template.format(total=sum(counts), cases=len(counts)))
    return lines


def describe_reading(profiles: Sequence[Profile], modalities: Sequence[str]) -> list[str]:
    """Say what reading has mended, and whether the modalities look misnamed."""
    lines = describe_mending([profile.mended for profile in profiles])
    has_unnamed_ct = any(
        looks_like_ct(intensities) and not is_ct(modality)
        for profile in profiles
        for intensities, modality in zip(profile.intensities, modalities, strict=True)
    )
    if has_unnamed_ct:
        lines.append(
            "The values look like Hounsfield units, but the scans are not taken for CT. For a CT's "
            'window, pass --modality CT or write "CT" in dataset.json'
        )
    return lines
