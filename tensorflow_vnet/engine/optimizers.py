"""The optimisers and the learning rate schedule. Keras's RMSProp starts from another state."""

import math
from collections.abc import Sequence

import tensorflow as tf

from tensorflow_vnet.config import Config


def _slots(variables: Sequence[tf.Variable], value: float) -> list[tf.Variable]:
    return [tf.Variable(tf.fill(v.shape, value), trainable=False) for v in variables]


class CentredRMSProp(tf.Module):
    """TensorFlow 1's: the mean square starts at 1, and epsilon is inside the root."""

    def __init__(self, config: Config, variables: Sequence[tf.Variable]) -> None:
        super().__init__()
        self.momentum = config.momentum
        self.mean, self.mean_square = _slots(variables, 0.0), _slots(variables, 1.0)
        self.velocity = _slots(variables, 0.0)

    def apply(
        self, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
    ) -> None:
        for index, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
            tf.raw_ops.ResourceApplyCenteredRMSProp(
                var=variable.handle,
                mg=self.mean[index].handle,
                ms=self.mean_square[index].handle,
                mom=self.velocity[index].handle,
                lr=rate,
                rho=0.9,
                momentum=self.momentum,
                epsilon=1e-10,
                grad=gradient,
            )


class AdamW(tf.Module):
    def __init__(self, config: Config, variables: Sequence[tf.Variable]) -> None:
        super().__init__()
        self.decay = config.weight_decay
        self.mean, self.mean_square = _slots(variables, 0.0), _slots(variables, 0.0)
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)

    def apply(
        self, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
    ) -> None:
        updates = tf.cast(self.updates.assign_add(1), tf.float32)
        powers = {"beta1_power": 0.9**updates, "beta2_power": 0.999**updates}
        for index, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
            if self.decay and variable.shape.rank > 1:
                variable.assign(variable * (1 - rate * self.decay))
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self.mean[index].handle,
                v=self.mean_square[index].handle,
                lr=rate,
                beta1=0.9,
                beta2=0.999,
                epsilon=1e-8,
                grad=gradient,
                **powers,
            )


OPTIMIZERS: dict[str, type[CentredRMSProp | AdamW]] = {"rmsprop": CentredRMSProp, "adamw": AdamW}


def learning_rate(config: Config, step: int, total_steps: int) -> float:
    rise = min(1.0, (step + 1) / max(config.lr_warmup_steps, 1))
    fall = (1 + math.cos(math.pi * step / total_steps)) / 2 if config.schedule == "cosine" else 1
    return config.base_lr * rise * fall
