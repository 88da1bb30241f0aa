"""A scan's spacing and intensities in brief, and whether they fit a network."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging.files import volumes
from tensorflow_vnet.imaging.files.volumes import BadFileError, Volume

PLANES = ("sagittal", "coronal", "axial")
OFFSET = 1024  # that scanners add to Hounsfield units, to store them unsigned
_SAMPLES = 64  # voxels along each axis, at least
_FAR, _FAR_IF_RESAMPLED = 1.3, 2.0  # factors on the training's spacings
_MENDING_NOTES = {
    "overlap": "{total} voxels of {cases} cases lie in several structures and went to the smallest",
    "offset": f"{{cases}} CT scans had {OFFSET} added to their values, which is subtracted",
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


def is_ct(modality: str) -> bool:
    return modality.strip().upper() == "CT"


def of_scan(scan: Volume) -> Profile:
    sparse = scan.voxels[tuple(slice(None, None, max(1, side // _SAMPLES)) for side in scan.shape)]
    finite = (values[np.isfinite(values)] for values in np.moveaxis(sparse, 3, 0))
    spread = [np.percentile(v if len(v) else [0], (0.5, 50, 99.5)).tolist() for v in finite]
    return Profile(scan.spacing.round(6).tolist(), spread, dict(scan.mended))


def looks_like_ct(intensities: Sequence[float]) -> bool:
    """Air is near -1000, and tissue is above -200. MRI and PET are barely ever negative."""
    low, _, high = intensities
    return -3100 < low < -700 and -200 < high < 3200


def planned_spacing(spacing: Sequence[float], axis: int | None) -> list[float]:
    """A scan's spacing once its slices lie along `axis`."""
    return swap_axes(spacing, volumes.slice_axis(spacing), axis)


def swap_axes(values: Sequence[float], first: int | None, second: int | None) -> list[float]:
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


def has_offset(values: Any) -> bool:
    """Whether a CT has no air near -1000, and its soft tissue near 1000 and not near 0."""
    sparse = values[tuple(slice(None, None, max(1, side // _SAMPLES)) for side in values.shape)]
    # Outside the field of view, values may be anything that is low.
    air, between, tissue = (
        np.mean((sparse > low) & (sparse < high))
        for low, high in ((-900, -100), (600, 830), (900, 1130))
    )
    return bool(air < 0.002 and tissue > 0.01 and tissue > 3 * between)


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
    """A z-score allows for any scale of another modality, but not for a CT in its place."""
    channels = zip(profile.intensities, *trained["intensities"], modalities, strict=True)
    for own, least, most, modality in channels:
        low, _, high = own
        is_far = looks_like_ct(own) and least[0] > -300
        if is_ct(modality):
            is_far = high - low < (least[2] - most[0]) / 10 or high - low > 10 * (
                most[2] - least[0]
            )
            # A scan with no air in it has its lowest values in fat or in soft tissue.
            is_far |= low > max(most[0], 0) + 300 or own[1] > max(most[1], 100) + 600
            is_far |= low > -50 and most[0] < -500 and high > max(most[2], 0) + 700
        if is_far:
            yield (
                f"the values run from {low:.4g} to {high:.4g}, and the network trained on "
                f"{modality} from {least[0]:.4g} to {most[2]:.4g}. Check the modality and the units"
            )


def check_fit(
    config: Config,
    path: Path,
    profile: Profile,
    modalities: Sequence[str],
    trained: Mapping[str, Any],
) -> list[str]:
    """Refuse a scan that would get a wrong mask, and return warnings about one that might.

    `trained` is from `ranges`.
    """
    if not trained:
        return []
    grave = (
        list(_about_intensities(profile, modalities, trained)) if "intensities" in trained else []
    )
    doubts = list(_about_spacing(config, profile, trained))
    if not config.uses_patches:  # nothing resamples the scan
        grave, doubts = grave + doubts, []
    if grave and not config.allow_misfits:
        raise BadFileError(path, f"{grave[0]}. --allow-misfits segments it as it is")
    return [f"{path.name}: {text}." for text in grave + doubts]


def describe_mending(mended_by_case: Sequence[Mapping[str, int]]) -> list[str]:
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
