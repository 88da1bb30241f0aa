"""Running a trained network, from its variables or from an ONNX file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray
from scipy import ndimage, special

from common import watchdog
from common.errors import RunError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import grid
from tensorflow_vnet.dataloading.auto import resampling
from tensorflow_vnet.dataloading.volumes import Volume, turn_between, with_slices_along
from tensorflow_vnet.deploy import windows
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.modeling.networks import Network, compute_type

Forward = Callable[[NDArray[np.float32]], Any]  # from volumes to logits


def compiled(
    network: Network, amp: bool = False, xla: bool = False, dtype: tf.DType = tf.float32
) -> Forward:
    def forward(batch: tf.Tensor) -> tf.Tensor:
        return network(tf.cast(batch, tf.float16 if amp else dtype))

    function: Forward = tf.function(
        forward, jit_compile=xla, autograph=False, reduce_retracing=True
    )
    return function


def from_onnx(file: Path) -> Forward:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda batch: session.run(None, {"volumes": batch})[0]


@watchdog.busy()
def keep_largest_component(mask: NDArray[np.uint8], label: int | None = None) -> None:
    """Erase the smaller parts of a label, or of the whole foreground."""
    inside = mask > 0 if label is None else mask == label
    parts, count = ndimage.label(inside, np.ones((3, 3, 3)))
    if count > 1:
        mask[inside & (parts != np.bincount(parts[inside]).argmax())] = 0


@dataclass(frozen=True)
class Predictor:
    config: Config
    forward: Forward

    @classmethod
    def load(cls, config: Config, source: Weights, info: Callable[[str], None]) -> "Predictor":
        if source.has_variables:
            network = source.network(config)
            return cls(config, compiled(network, xla=config.use_xla, dtype=compute_type(config)))
        info(f"{source.folder} holds ONNX alone, so onnxruntime runs it, in float32 on the CPU.")
        return cls(config, from_onnx(source.file(".onnx")))

    @classmethod
    def load_ensemble(
        cls, config: Config, sources: Sequence[Weights], info: Callable[[str], None]
    ) -> "Predictor":
        """Average the logits of networks that share the preprocessing in `config`."""
        members = [cls.load(one.with_network(config), one, info) for one in sources]

        def forward(batch: NDArray[np.float32]) -> Any:
            return sum(np.asarray(member.forward(batch)) for member in members) / len(members)

        return cls(config, forward) if members[1:] else members[0]

    def _logits(self, volumes: NDArray[np.float32]) -> NDArray[np.float32]:
        logits = np.asarray(self.forward(np.ascontiguousarray(volumes)))
        if not np.isfinite(logits).all():
            raise RunError(
                "the network's outputs are not finite, so its training has diverged; earlier "
                "checkpoints are kept. Start a run with a lower --base-lr."
            )
        return logits

    def __call__(self, volumes: NDArray[np.float32]) -> tuple[NDArray[Any], NDArray[Any]]:
        """Return the logits, and the probabilities for a mask, averaged with --mirror."""
        logits = self._logits(volumes)
        probabilities = np.asarray(tf.nn.softmax(logits))
        if self.config.mirror:
            mirrored = np.asarray(tf.nn.softmax(self._logits(volumes[:, ::-1])))
            probabilities = (probabilities + mirrored[:, ::-1]) / 2
        return logits, probabilities

    def _window_logits(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
        logits = self._logits(batch)
        if not self.config.mirror:
            return logits
        return (logits + self._logits(batch[:, ::-1])[:, ::-1]) / 2

    def segment(self, scan: Volume, modalities: Sequence[str]) -> NDArray[np.uint8]:
        """Return the index of the likeliest label at each of a scan's voxels."""
        config = self.config
        if not config.uses_patches:
            probabilities = self(grid.scan_to_grid(config, scan.voxels, modalities)[None])[1]
            return grid.mask_from_grid(config, probabilities[0], scan.shape)
        resampling.check_size(config, scan.path, scan.shape, scan.spacing)
        turned = with_slices_along(scan, config.slice_axis)
        with watchdog.busy():
            prepared = resampling.prepare_scan(config, turned.voxels, turned.spacing)
        planes = windows.logit_planes(
            self._window_logits, prepared, config.input_shape, config.batch_size
        )
        if prepared.shape[:3] != turned.shape:
            # Logits would move each border towards the less certain of its two labels.
            chances = (special.softmax(plane, axis=-1) for plane in planes)
            planes = resampling.restore_planes(chances, len(prepared), turned.shape)
        mask = np.stack([plane.argmax(-1).astype(np.uint8) for plane in planes])
        if config.largest_component:
            keep_largest_component(mask)
        for label in config.whole_labels or ():
            keep_largest_component(mask, label)
        return turn_between(mask, turned.turn, scan.turn)
