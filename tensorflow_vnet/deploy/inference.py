"""Running a trained network, from its variables or from an ONNX file."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common.errors import RunError
from tensorflow_vnet.config import Config
from tensorflow_vnet.deploy.weight_loader import Weights
from tensorflow_vnet.modeling.vnet import VNet

Forward = Callable[[NDArray[np.float32]], Any]  # from volumes to logits


def compiled(network: VNet, amp: bool = False, xla: bool = False) -> Forward:
    def forward(volumes: tf.Tensor) -> tf.Tensor:
        return network(tf.cast(volumes, tf.float16) if amp else volumes)

    function: Forward = tf.function(
        forward, jit_compile=xla, autograph=False, reduce_retracing=True
    )
    return function


def from_onnx(file: Path) -> Forward:
    import onnxruntime

    session = onnxruntime.InferenceSession(file, providers=["CPUExecutionProvider"])
    return lambda volumes: session.run(None, {"volumes": volumes})[0]


@dataclass(frozen=True)
class Predictor:
    config: Config
    forward: Forward

    @classmethod
    def load(cls, config: Config, source: Weights, info: Callable[[str], None]) -> "Predictor":
        if source.has_variables:
            return cls(config, compiled(source.network(config), config.use_amp, config.use_xla))
        info(f"{source.folder} holds ONNX alone, so onnxruntime runs it, in float32 on the CPU.")
        return cls(config, from_onnx(source.file(".onnx")))

    @classmethod
    def of(cls, config: Config, source: Weights, say: Callable[[str], None]) -> "Predictor":
        return cls.load(config, source, say)  # the released form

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
