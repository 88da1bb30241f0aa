"""From a scan to its mask, with any engine that gives a network's logits.

The *grid* is the network's input shape. A label's *doubt* is one minus the Dice that the network's
own probabilities expect. *Regions* are labels that may overlap.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.errors import RunError
from tensorflow_vnet.config import FLAT_AXIS, Config
from tensorflow_vnet.imaging import grid, precision, resampling, windows
from tensorflow_vnet.imaging.arrays import HOST, Array, Arrays
from tensorflow_vnet.imaging.doubt import Doubt
from tensorflow_vnet.imaging.files.profiles import swap_axes
from tensorflow_vnet.imaging.files.volumes import Volume, turn_between, turn_slices_along
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.precision import Forward
from tensorflow_vnet.imaging.probabilities import SparseProbabilities

Floats = NDArray[np.float32]
_MAX_SLICE_VALUES = 1 << 24  # a slice with more logits is not held whole


class Prediction(NamedTuple):
    mask: LabelMap
    doubt: NDArray[np.float64]  # for each label but the background; NaN if there is no sign of it
    on_grid: LabelMap | None = None  # on the network's grid, if that holds the whole scan
    # From an output of the network to its probabilities on the scan's grid, if those were kept.
    build_map: Callable[[int], Floats] | None = None
    remarks: tuple[str, ...] = ()  # for the user


class Device(NamedTuple):
    """The accelerator on which the networks leave their logits."""

    arrays: Arrays
    max_sum_bytes: int  # the host sums the windows of a scan that needs more


@dataclass(frozen=True)
class Predictor:
    config: Config
    labels: Labels
    networks: Sequence[Forward]  # those of an ensemble share the preprocessing in `config`
    # The labels that keep only their largest connected component; 0 is the whole foreground.
    whole_labels: tuple[int, ...] = ()
    # The same networks in bfloat16, if that is quicker. They are tried on each large scan.
    bfloat16_networks: Sequence[Forward] = ()
    device: Device | None = None

    def _compute_logits(self, volumes: Floats, arrays: Arrays = HOST) -> Array:
        """Return the mean of the networks' logits for a batch."""
        batch = np.ascontiguousarray(volumes)
        logits, *other_logits = (arrays.convert(forward(batch)) for forward in self.networks)
        if other_logits:
            logits = sum(other_logits, start=logits) / len(self.networks)
        if not arrays.are_finite(logits):
            raise RunError(
                "the network's outputs are not finite, so its training has diverged; earlier "
                "checkpoints are kept. Start a run with a lower --base-lr."
            )
        return logits

    def _compute_mirrored_logits(self, volumes: Floats, arrays: Arrays = HOST) -> Array:
        """Return a batch's logits as predicted from its mirror image along x.

        The logits are mirrored back, and those of `config.twins`, such as the kidneys, swap places.
        """
        logits = self._compute_logits(volumes[:, ::-1], arrays)[:, ::-1]
        if not self.config.twins:
            return logits
        outputs = np.array(self.labels.swap_twins(self.config.twins))
        if self.labels.are_regions:  # the background has no output
            outputs = outputs[1:] - 1
        return arrays.select_outputs(logits, outputs)

    def __call__(self, volumes: Floats) -> tuple[Floats, Floats]:
        """Return the logits and the probabilities of a batch of scans that are fitted to the grid.

        With --mirror, the probabilities are averaged with those from the mirror image.
        """
        logits = self._compute_logits(volumes)
        probabilities = self.labels.to_probabilities(logits)
        if self.config.mirror:
            mirrored = self.labels.to_probabilities(self._compute_mirrored_logits(volumes))
            probabilities = (probabilities + mirrored) / 2
        return logits, probabilities

    def from_grid(self, probabilities: Floats, shape: Sequence[int]) -> Prediction:
        """Turn the probabilities on the network's grid into the mask of a scan of `shape`."""
        whole_plane = ()  # as a box
        doubt = Doubt(self.labels)
        # `doubt.add` sums up each plane as it passes, and returns it unchanged.
        grid_planes = ((whole_plane, doubt.add(plane)) for plane in probabilities)
        mask_on_grid = self.labels.decode(grid_planes, probabilities.shape[:3])
        scan_planes = grid.restore_planes_from_grid(self.config, probabilities, shape)
        mask = self.labels.decode(((whole_plane, plane) for plane in scan_planes), shape)

        def build_map(output: int) -> Floats:
            planes = grid.restore_planes_from_grid(self.config, probabilities[..., output], shape)
            return np.stack(list(planes))

        return Prediction(
            mask,
            doubt.compute_by_label(),
            mask_on_grid,
            build_map if self.config.probabilities else None,
        )

    def _choose_arrays(self, shape: Sequence[int], window: Sequence[int]) -> Arrays:
        """Return where to sum a scan's windows: on the networks' device, if that has the room."""
        sum_bytes = windows.count_sum_bytes(shape, window, self.labels.outputs)
        if self.device and sum_bytes <= self.device.max_sum_bytes:
            return self.device.arrays
        return HOST

    def _choose_plane_axis(self, *shapes: Sequence[int]) -> int:
        """Return the axis along which a scan of these shapes is worked through, plane by plane.

        Along x, an image's planes are single lines of pixels, and so many small steps are slow.
        A flat network's planes are therefore whole slices, unless those are very large.
        """
        values = max(math.prod(shape[:2]) for shape in shapes) * self.labels.outputs
        return FLAT_AXIS if self.config.flat and values <= _MAX_SLICE_VALUES else 0

    def _predict_logit_planes(self, prepared: Floats, axis: int) -> Iterator[Floats]:
        """Slide the networks over a normalised and resampled scan, and yield its planes' logits.

        The planes are those of the scan with `axis` and x swapped. Along z, a window is mostly a
        whole plane, so a device would have nothing to sum.
        """
        window = swap_axes(windows.choose_shape(self.config, prepared.shape), 0, axis)
        arrays = HOST if axis else self._choose_arrays(prepared.shape, window)

        def forward(batch: Floats, is_mirrored: bool) -> Array:  # noqa: FBT001
            compute = self._compute_mirrored_logits if is_mirrored else self._compute_logits
            logits = compute(batch.swapaxes(1, axis + 1), arrays)
            return logits.swapaxes(1, axis + 1) if axis else logits

        foreground = partial(arrays.compute_foreground, self.labels)
        batch_size = 1 if self.config.flat else self.config.batch_size  # its windows are large
        network = windows.Network(forward, foreground, batch_size, self.config.mirror, arrays)
        return windows.predict_logit_planes(network, prepared.swapaxes(0, axis), window)

    def compute_window_logits(self, prepared: Floats) -> Floats:
        """Return all logits of a small scan that is already normalised and resampled."""
        axis = self._choose_plane_axis(prepared.shape)
        return np.stack(list(self._predict_logit_planes(prepared, axis))).swapaxes(0, axis)

    def _choose_precision(self, prepared: Floats) -> tuple["Predictor", tuple[str, ...]]:
        """Return the predictor to run a scan's windows with, and a remark if bfloat16 fails."""
        patch = windows.choose_shape(self.config, prepared.shape)
        is_large = windows.count(prepared.shape[:3], patch) >= precision.MIN_WINDOWS
        if not (self.bfloat16_networks and is_large):
            return self, ()
        samples = windows.sample(prepared, patch, precision.TRIAL_WINDOWS)
        pairs = zip(self.networks, self.bfloat16_networks, strict=True)
        if all(precision.agree(self.labels, *pair, samples) for pair in pairs):
            return replace(self, networks=self.bfloat16_networks), ()
        return self, ("bfloat16 would change this mask, so it was computed in float32",)

    def _erase_stray_parts(self, mask: LabelMap) -> NDArray[np.float64]:
        """Keep only the largest parts, as the settings ask. Return each label's remaining share."""
        sizes_before = mask.count_voxels_by_label()
        with watchdog.suspend_timeout():
            if self.config.largest_component:
                mask.keep_largest_part()
            for label in self.whole_labels:
                mask.keep_largest_part(label)
        sizes_after = mask.count_voxels_by_label()
        return np.asarray((sizes_after + 1) / (sizes_before + 1))  # 1 for an absent label

    def _segment_by_windows(self, scan: Volume) -> Prediction:
        """Resample a scan, slide windows over it, and resample their result back, by planes."""
        with watchdog.suspend_timeout():
            prepared = resampling.prepare_scan(self.config, scan.voxels, scan.spacing)
        chosen, remarks = self._choose_precision(prepared)
        axis = self._choose_plane_axis(prepared.shape, scan.shape)
        swapped_shape = swap_axes(scan.shape, 0, axis)
        logits = chosen._predict_logit_planes(prepared, axis)

        def is_foreground(probabilities: Floats) -> NDArray[np.bool_]:
            return self.labels.compute_foreground_probability(probabilities) >= 0.5

        # Resampled logits would move each border towards the less certain of its two labels.
        doubt = Doubt(self.labels)
        probabilities = (doubt.add(self.labels.to_probabilities(plane)) for plane in logits)
        stored = SparseProbabilities(self.labels.first_foreground_output)
        if self.config.probabilities:
            probabilities = (stored.add(plane) for plane in probabilities)

        def build_map(output: int) -> Floats:
            return stored.build_map(output, swapped_shape).swapaxes(0, axis)

        plane_count = prepared.shape[axis]
        planes = resampling.restore_planes(probabilities, plane_count, swapped_shape, is_foreground)
        mask = self.labels.decode(planes, swapped_shape)
        mask.codes = np.ascontiguousarray(mask.codes.swapaxes(0, axis))
        remaining_shares = self._erase_stray_parts(mask)
        doubts = doubt.compute_by_label(remaining_shares)
        return Prediction(
            mask,
            doubts,
            build_map=build_map if self.config.probabilities else None,
            remarks=remarks,
        )

    def segment(self, scan: Volume, modalities: Sequence[str]) -> Prediction:
        """Return a scan's mask, by one pass or by sliding windows, as the network was trained."""
        config = self.config
        if not config.uses_patches:
            grid.check_fit(config, {str(scan.path): scan.shape})
            batch = grid.fit_scan_to_grid(config, scan.voxels, modalities)[None]
            _, probabilities = self(batch)
            return self.from_grid(probabilities[0], scan.shape)
        resampling.check_size(config, scan.path, scan.shape, scan.spacing)
        # Rotate the scan so that its thick slices lie as in training, and the mask back afterwards.
        turned = turn_slices_along(scan, config.slice_axis)
        prediction = self._segment_by_windows(turned)
        turn_back = partial(turn_between, old=turned.turn, new=scan.turn)
        prediction.mask.codes = turn_back(prediction.mask.codes)
        if build_turned_map := prediction.build_map:
            return prediction._replace(build_map=lambda output: turn_back(build_turned_map(output)))
        return prediction
