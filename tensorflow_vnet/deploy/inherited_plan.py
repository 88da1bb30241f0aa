"""What a warm start on patches keeps of its parent's plan.

The *parent* is the network that a warm start begins from. It knows each structure at one size in
voxels and one scale of intensities, and loses much of its score at any other. The *grid* is the
spacing and the patch.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from common import settings
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.auto import planning, survey
from tensorflow_vnet.dataloading.auto.survey import THICKNESS, Measures
from tensorflow_vnet.dataloading.task import Task
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.distributed.device import Gpu
from tensorflow_vnet.imaging import channels
from tensorflow_vnet.modeling.known_outputs import match_labels

_MAX_GRID_FACTOR = 2  # along any axis, between two grids that count as similar
_MAX_PATCH_EXCESS = 2  # over what the device allows, since a plan rounds its patch up
# A sheet of voxels is about this many times as thick as its volume over its surface.
_THICKNESS_OVER_RATIO = 3
_MIN_THICKNESS_VOXELS = 0.5  # a thinner label vanishes when its mask is resampled
_VOXEL_SIZE = ("spacing", "image_side")
_MIRRORING = ("flip_axes", "mirror", "twins")


@dataclass(frozen=True)
class Inheritance:
    """A parent and the data that it is to be trained on."""

    source: Weights
    task: Task
    measures: Sequence[Measures]  # of each case
    is_parent_useful: bool  # whether it finds its labels in this data

    @property
    def stored(self) -> Mapping[str, Any]:
        """The parent's plan and preprocessing."""
        return {**(self.source.record.plan or {}), **self.source.manifest.preprocessing}

    @property
    def known(self) -> dict[int, int]:
        """The parent's index of each label that it knows, by that label's index in the task."""
        return match_labels(self.source.labels, self.task.labels)

    @property
    def adds_labels(self) -> bool:
        return len(self.known) < len(self.task.labels) - 1

    def _is_grid_similar(self, planned: Config) -> bool:
        """Return whether the parent's voxels and patch have about the planned sizes in mm."""
        if bool(self.stored.get("image_side")) != bool(planned.image_side):
            return False  # only one of the two resizes its images
        voxel_ratios = np.divide(self.stored["spacing"], planned.spacing)
        patch_ratios = voxel_ratios * self.stored["input_shape"] / planned.input_shape
        ratios = np.concatenate([voxel_ratios, patch_ratios])
        return bool(np.maximum(ratios, 1 / ratios).max() <= _MAX_GRID_FACTOR)

    def find_reason_to_replan(self, planned: Config) -> str | None:
        """Return why the parent's grid does not suit the data, if it does not.

        `planned` has the grid that the data would get without a parent.
        """
        if not self.is_parent_useful and not self._is_grid_similar(planned):
            return "it does not find these labels, and the scans need a very different grid"
        finest_side = min(self.stored["spacing"])
        # The thickness that is measured is that of a label in three dimensions.
        if planned.flat or min(planned.spacing) >= finest_side:
            return None
        for label, figures in survey.group_by_label(self.measures).items():
            thickness = _THICKNESS_OVER_RATIO * np.nanmedian(figures[:, THICKNESS])
            if label not in self.known and thickness < _MIN_THICKNESS_VOXELS * finest_side:
                return f"{self.task.labels.names[label]} is too thin for its voxels"
        return None

    def choose_grid(self, max_patch_voxels: int) -> dict[str, Any]:
        """Return the parent's spacing, and its patch unless that is too large for the device."""
        grid = settings.pick(self.stored, _VOXEL_SIZE)
        if math.prod(self.stored["input_shape"]) <= _MAX_PATCH_EXCESS * max_patch_voxels:
            grid["input_shape"] = self.stored["input_shape"]
        return grid

    def choose_intensities(self, planned: Config) -> dict[str, Any]:
        """Return the parent's normalisation for its channels, and the planned one for any other."""
        schemes = list(planned.normalization)
        places = channels.align(self.source.modalities, self.task.modalities)
        for place, scheme in zip(places, self.stored["normalization"], strict=True):
            schemes[place] = scheme
        values: dict[str, Any] = {"normalization": schemes}
        if any(scheme.startswith("ct") for scheme in self.stored["normalization"]):
            values |= settings.pick(self.stored, ["ct_window", "ct_statistics"])
        return values

    def choose_mirroring(self) -> dict[str, Any]:
        """Return the parent's mirroring, or nothing if the labels need it to be planned anew.

        A parent that has seen no mirror images would confuse their sides, so it gets none.
        """
        if not self.stored["mirror"]:
            return {"mirror": False, "flip_axes": ["none"]}
        parent_values = self.source.labels.values
        value_by_parents = {
            parent_values[parent_index]: self.task.labels.values[index]
            for index, parent_index in self.known.items()
        }
        twins = self.stored.get("twins", [])
        if self.adds_labels or not value_by_parents.keys() >= set(twins):
            return {}
        new_twins = [value_by_parents[value] for value in twins]
        return settings.pick(self.stored, _MIRRORING) | {"twins": new_twins}

    def choose_whole_labels(self) -> tuple[int, ...]:
        """Return the labels that go on keeping only their largest component, where 0 is all.

        A few cases could not show the need anew, but can show that a label has several pieces.
        """
        one_piece = planning.find_single_part_labels(self.measures, min_cases=1)
        whole_labels = self.source.whole_labels
        chosen = [label for label in one_piece if self.known.get(label) in whole_labels]
        if 0 in whole_labels and not self.adds_labels:
            chosen.insert(0, 0)
        return tuple(chosen)


def inherit(
    config: Config, inheritance: Inheritance, gpu: Gpu | None, info: Callable[[str], None]
) -> Config:
    """Return `config` with the parent's plan, where it suits the data and nobody gave another.

    `info` prints the reason if the parent's grid is not kept.
    """
    config = settings.resolve(config, weights=settings.pick(inheritance.stored, ["flat"]))
    planned = planning.plan(config, inheritance.task, inheritance.measures, gpu)
    given = settings.get_given_names(config)
    values: dict[str, Any] = {}
    if given.isdisjoint(_VOXEL_SIZE):
        if reason := inheritance.find_reason_to_replan(planned):
            info(f"The parent's grid is not kept, since {reason}. --spacing overrides that.")
        else:
            limits = planning.estimate_capacity(planned, inheritance.task, gpu)
            values |= inheritance.choose_grid(limits.patch_voxels)
    if inheritance.is_parent_useful:
        if "normalization" not in given:
            values |= inheritance.choose_intensities(planned)
        if config.augment and given.isdisjoint(_MIRRORING):
            values |= inheritance.choose_mirroring()
        if not inheritance.adds_labels:
            values |= settings.pick(inheritance.stored, ["largest_component"])
    return settings.resolve(config, weights=values)
