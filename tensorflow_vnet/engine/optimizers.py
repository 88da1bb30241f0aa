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


def _orthogonalised(matrix: tf.Tensor) -> tf.Tensor:
    """Bring all singular values near 1, by five Newton-Schulz steps."""
    is_wide = matrix.shape[0] < matrix.shape[1]
    x = tf.transpose(matrix) if is_wide else matrix
    x /= tf.norm(x) + 1e-12
    for _ in range(5):
        gram = tf.matmul(x, x, transpose_a=True)
        x @= 3.4445 * tf.eye(x.shape[1]) - 4.775 * gram + 2.0315 * (gram @ gram)
    return tf.transpose(x) if is_wide else x


def _is_hidden_kernel(variable: tf.Variable) -> bool:
    shape = variable.shape.as_list()
    return len(shape) == 5 and math.prod(shape[:3]) > 1 and min(shape[3:]) >= 8


class Muon(tf.Module):
    """Orthogonalised Nesterov momentum for the hidden kernels, and AdamW for the rest.

    Updates are scaled to the size of AdamW's, so that both take the same rate and decay.
    """

    def __init__(self, config: Config, variables: Sequence[tf.Variable]) -> None:
        super().__init__()
        self.decay = config.weight_decay
        self.velocity = _slots([v for v in variables if _is_hidden_kernel(v)], 0.0)
        self.rest = AdamW(config, [v for v in variables if not _is_hidden_kernel(v)])

    def apply(
        self, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
    ) -> None:
        pairs = list(zip(variables, gradients, strict=True))
        rest = [pair for pair in pairs if not _is_hidden_kernel(pair[0])]
        self.rest.apply([v for v, _ in rest], [g for _, g in rest], rate)
        kernels = [pair for pair in pairs if _is_hidden_kernel(pair[0])]
        for (kernel, gradient), velocity in zip(kernels, self.velocity, strict=True):
            ahead = gradient + 0.95 * velocity.assign(0.95 * velocity + gradient)
            matrix = tf.reshape(ahead, [-1, kernel.shape[-1]])
            size = rate * 0.2 * math.sqrt(max(matrix.shape))
            update = tf.reshape(_orthogonalised(matrix), kernel.shape)
            kernel.assign(kernel * (1 - rate * self.decay) - size * update)


OPTIMIZERS: dict[str, type[CentredRMSProp | AdamW | Muon]] = {
    "rmsprop": CentredRMSProp,
    "adamw": AdamW,
    "muon": Muon,
}


def learning_rate(config: Config, step: int, total_steps: int) -> float:
    rise = min(1.0, (step + 1) / max(config.lr_warmup_steps, 1))
    fall = (1 + math.cos(math.pi * step / total_steps)) / 2 if config.schedule == "cosine" else 1
    return config.base_lr * rise * fall
