"""From a scan to its mask, with any engine that gives a network's logits."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from common import watchdog
from common.errors import RunError
from tensorflow_vnet.config import Config
from tensorflow_vnet.imaging import grid, resampling, windows
from tensorflow_vnet.imaging.doubt import Doubt
from tensorflow_vnet.imaging.files.volumes import Volume, turn_between, with_slices_along
from tensorflow_vnet.imaging.label_map import LabelMap
from tensorflow_vnet.imaging.labels import Labels

Floats = NDArray[np.float32]
Forward = Callable[[Floats], Any]  # from volumes to logits


class Prediction(NamedTuple):
    mask: LabelMap
    doubt: NDArray[np.float64]  # for each label but the background; NaN if there is no sign of it
    on_grid: LabelMap | None = None  # on the network's grid, if that holds the whole scan


@dataclass(frozen=True)
class Predictor:
    config: Config
    labels: Labels
    networks: Sequence[Forward]  # those of an ensemble share the preprocessing in `config`

    def _logits(self, volumes: Floats) -> Floats:
        batch = np.ascontiguousarray(volumes)
        first, *others = (np.asarray(forward(batch)) for forward in self.networks)
        logits: Floats = sum(others, first) / len(self.networks) if others else first
        if not np.isfinite(logits).all():
            raise RunError(
                "the network's outputs are not finite, so its training has diverged; earlier "
                "checkpoints are kept. Start a run with a lower --base-lr."
            )
        return logits

    def _mirrored_logits(self, volumes: Floats) -> Floats:
        logits = self._logits(volumes[:, ::-1])[:, ::-1]
        if not self.config.twins:
            return logits
        swapped = np.array(self.labels.swap_twins(self.config.twins))
        return logits[..., swapped[1:] - 1 if self.labels.are_regions else swapped]

    def __call__(self, volumes: Floats) -> tuple[Floats, Floats]:
        """Return the logits of whole grids, and their probabilities, averaged with --mirror."""
        logits = self._logits(volumes)
        chances = self.labels.to_probabilities(logits)
        if self.config.mirror:
            chances = (chances + self.labels.to_probabilities(self._mirrored_logits(volumes))) / 2
        return logits, chances

    def from_grid(self, chances: Floats, shape: Sequence[int]) -> Prediction:
        doubt, planes = Doubt(self.labels), grid.planes_from_grid(self.config, chances, shape)
        small = self.labels.decode((((), doubt.add(plane)) for plane in chances), chances.shape[:3])
        mask = self.labels.decode((((), plane) for plane in planes), shape)
        return Prediction(mask, doubt.by_label(), small)

    def _by_windows(self, scan: Volume) -> Prediction:
        config, labels, doubt = self.config, self.labels, Doubt(self.labels)
        with watchdog.suspend_timeout():
            prepared = resampling.prepare_scan(config, scan.voxels, scan.spacing)
        network = windows.Network(
            lambda batch, mirrored: (self._mirrored_logits if mirrored else self._logits)(batch),
            lambda logits: labels.foreground(labels.to_probabilities(logits)),
            config.batch_size,
            config.mirror,
        )
        logits = windows.logit_planes(network, prepared, config.input_shape)
        # Resampled logits would move each border towards the less certain of its two labels.
        planes = map(doubt.add, map(labels.to_probabilities, logits))
        parts = resampling.restore_planes(
            planes, len(prepared), scan.shape, lambda plane: labels.foreground(plane) >= 0.5
        )
        mask = labels.decode(parts, scan.shape)
        before = mask.sizes()
        with watchdog.suspend_timeout():
            if config.largest_component:
                mask.keep_largest_part()
            for label in config.whole_labels or ():
                mask.keep_largest_part(label)
        return Prediction(mask, doubt.by_label(kept=(mask.sizes() + 1) / (before + 1)))

    def segment(self, scan: Volume, modalities: Sequence[str]) -> Prediction:
        config = self.config
        if not config.uses_patches:
            grid.check_fit(config, {str(scan.path): scan.shape})
            chances = self(grid.scan_to_grid(config, scan.voxels, modalities)[None])[1]
            return self.from_grid(chances[0], scan.shape)
        resampling.check_size(config, scan.path, scan.shape, scan.spacing)
        turned = with_slices_along(scan, config.slice_axis)
        found = self._by_windows(turned)
        found.mask.codes = turn_between(found.mask.codes, turned.turn, scan.turn)
        return found
