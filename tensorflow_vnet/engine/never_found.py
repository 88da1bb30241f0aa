"""Warnings about labels that the true masks have and that no prediction finds.

Label 0 is the background, so the labels from 1 on are the foreground. The *grid* is that on which
the network sees a scan.
"""

from collections.abc import Mapping

import numpy as np

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto import geometry, survey
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.dataloading.splits import Split
from tensorflow_vnet.engine import surfaces
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.imaging.files.volumes import MM3_PER_ML
from tensorflow_vnet.imaging.label_map import INSIDE, LabelMap

_MIN_DICE = 0.01  # a prediction that covers much of a scan meets any label by chance
_FEW_CASES = 5
_RARE_SHARE = 0.1  # of the training cases
_FEW_VOXELS = 50  # of a label in a case, on the grid
_FEW_STEPS = 1000
_COARSER = 1.2  # the factor from which the grid's spacing counts as coarser than the scans'


def find_labels(meter: SegmentationMetrics) -> list[int]:
    """Return the indices of the labels that are in some true mask and are found in none."""
    # A true volume is NaN, and so not 0, where a part of the mask is unknown.
    is_in_truth = np.isfinite(meter.dice) & (meter.surfaces[..., surfaces.TRUE_ML] != 0)
    is_never_found = is_in_truth.any(0) & ~(meter.dice >= _MIN_DICE).any(0)
    return [int(column) + 1 for column in np.flatnonzero(is_never_found)]


def _is_too_thin(config: Config, train: SurveyedCases, label: int) -> bool:
    """Return whether resampling makes the voxels larger than the label is thick."""
    spacing = np.array(config.spacing)
    is_coarsened = spacing > _COARSER * geometry.find_typical_scan(train.measures).spacing
    figures = survey.group_by_label(train.measures)[label]
    # A sheet has two faces, so it is twice as thick as its volume over its surface.
    thickness = 2 * np.nanmedian(figures[:, survey.THICKNESS])
    return bool((spacing[is_coarsened] > thickness).any())


def _count_voxels_on_grid(config: Config, train: Split, label: int) -> float:
    """Return the label's median number of voxels in the training cases that have it."""
    if isinstance(train, SurveyedCases):
        volumes_ml = survey.group_by_label(train.measures)[label][:, survey.VOLUME]
        return float(np.nanmedian(volumes_ml) * MM3_PER_ML / np.prod(config.spacing))
    counts = []
    for codes, original, presence in zip(
        train.masks, train.original_masks, train.presence, strict=True
    ):
        if presence[label] == INSIDE:
            counts.append(LabelMap(codes, original.table).count_voxels_by_label()[label])
    return float(np.median(counts))


def _explain(config: Config, train: Split, label: int, steps: int) -> str:
    """Return the likely causes why a training has not learnt a label, each with its remedy."""
    case_count = sum(presence[label] == INSIDE for presence in train.presence)
    if not case_count:
        return "No training case has it."
    causes = []
    if case_count < max(_FEW_CASES, _RARE_SHARE * len(train)):
        causes.append(f"It is in only {case_count} of {len(train)} training cases: add more.")
    voxels = _count_voxels_on_grid(config, train, label)
    if isinstance(train, SurveyedCases) and _is_too_thin(config, train, label):
        spacing = " x ".join(f"{side:g}" for side in config.spacing)
        unit = "mm" if train.measures[0].has_spacing else "pixels"
        causes.append(f"It is too thin for voxels of {spacing} {unit}: give a finer --spacing.")
    elif voxels < _FEW_VOXELS:
        remedy = "try a finer --spacing" if config.uses_patches else "try --recipe auto"
        causes.append(f"It is tiny, with a median voxel count of {voxels:.0f}: {remedy}.")
    if steps < _FEW_STEPS:
        flag = "--budget" if config.origins.get("epochs") == "plan" else "--epochs"
        causes.append(f"The training had only {steps} steps: raise {flag}.")
    if config.largest_component:
        causes.append("--largest-component erases all that lies apart from the largest structure.")
    if not causes:
        return "Check that it is visible in the scans, and is drawn alike in all masks."
    return " ".join(causes)


def explain_training(
    config: Config, train: Split, meter: SegmentationMetrics, steps: int
) -> dict[str, str]:
    """Return the likely causes by label, for the labels that a training of `steps` never finds."""
    return {
        meter.labels[label]: _explain(config, train, label, steps) for label in find_labels(meter)
    }


def explain_evaluation(meter: SegmentationMetrics) -> dict[str, str]:
    """Return the likely causes by label, as far as the scores alone show them."""
    causes = {}
    for label in find_labels(meter):
        if meter.surfaces[:, label - 1, surfaces.PREDICTED_ML].any():
            cause = "It is predicted in other places: check that the masks number the labels alike."
        else:
            cause = "No prediction has it: check that the network has learnt it, on such scans."
        causes[meter.labels[label]] = cause
    return causes


def describe(causes: Mapping[str, str]) -> list[str]:
    """Return a warning for each label that is never found, given the `causes` by label."""
    return [f"{label} is never found in the scored cases. {text}" for label, text in causes.items()]
