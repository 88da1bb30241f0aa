"""The optimisers and the learning rate schedule. Keras's RMSProp starts from another state."""

import math
from collections.abc import Sequence

import tensorflow as tf

from tensorflow_vnet.config import Config

_ADAM_BETA1 = 0.9
_ADAM_BETA2 = 0.999
_MUON_MOMENTUM = 0.95
_ADAM_UPDATE_RMS = 0.2  # the usual size of an AdamW update's entries, at a rate of 1
_NEWTON_SCHULZ_STEPS = 5
_NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)  # Muon's published ones
_MIN_HIDDEN_CHANNELS = 8


def _create_slots(variables: Sequence[tf.Variable], value: float) -> list[tf.Variable]:
    """Return a variable filled with `value` for each variable, to hold an optimiser's state."""
    return [tf.Variable(tf.fill(v.shape, value), trainable=False) for v in variables]


class CentredRMSProp(tf.Module):
    """Centred RMSProp as in TensorFlow 1.

    The mean square starts at 1, and epsilon is inside the root.
    """

    def __init__(self, config: Config, variables: Sequence[tf.Variable]) -> None:
        super().__init__()
        self.momentum = config.momentum
        self.mean = _create_slots(variables, 0.0)
        self.mean_square = _create_slots(variables, 1.0)
        self.velocity = _create_slots(variables, 0.0)

    def apply(
        self, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
    ) -> None:
        """Update the variables in place by one step at the learning rate `rate`."""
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
    """Adam with decoupled weight decay, which applies to kernels only."""

    def __init__(self, config: Config, variables: Sequence[tf.Variable]) -> None:
        super().__init__()
        self.decay = config.weight_decay
        self.mean = _create_slots(variables, 0.0)
        self.mean_square = _create_slots(variables, 0.0)
        self.updates = tf.Variable(0, dtype=tf.int64, trainable=False)

    def apply(
        self, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
    ) -> None:
        """Update the variables in place by one step at the learning rate `rate`."""
        updates = tf.cast(self.updates.assign_add(1), tf.float32)
        powers = {"beta1_power": _ADAM_BETA1**updates, "beta2_power": _ADAM_BETA2**updates}
        for index, (variable, gradient) in enumerate(zip(variables, gradients, strict=True)):
            # Only kernels have several axes.
            if self.decay and variable.shape.rank > 1:
                variable.assign(variable * (1 - rate * self.decay))
            tf.raw_ops.ResourceApplyAdam(
                var=variable.handle,
                m=self.mean[index].handle,
                v=self.mean_square[index].handle,
                lr=rate,
                beta1=_ADAM_BETA1,
                beta2=_ADAM_BETA2,
                epsilon=1e-8,
                grad=gradient,
                **powers,
            )


def _orthogonalise(matrix: tf.Tensor) -> tf.Tensor:
    """Bring all singular values near 1, by five Newton-Schulz steps."""
    is_wide = matrix.shape[0] < matrix.shape[1]
    x = tf.transpose(matrix) if is_wide else matrix
    x /= tf.norm(x) + 1e-12
    a, b, c = _NEWTON_SCHULZ_COEFFICIENTS
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_a=True)
        x @= a * tf.eye(x.shape[1]) + b * gram + c * (gram @ gram)
    return tf.transpose(x) if is_wide else x


def _is_hidden_kernel(variable: tf.Variable) -> bool:
    """Whether a variable is a 3-D kernel above 1 x 1 x 1, with many channels in and out."""
    shape = variable.shape.as_list()
    return len(shape) == 5 and math.prod(shape[:3]) > 1 and min(shape[3:]) >= _MIN_HIDDEN_CHANNELS


class Muon(tf.Module):
    """Orthogonalised Nesterov momentum for the hidden kernels, and AdamW for the rest.

    Updates are scaled to the size of AdamW's, so that both take the same rate and decay.
    """

    def __init__(self, config: Config, variables: Sequence[tf.Variable]) -> None:
        super().__init__()
        self.decay = config.weight_decay
        self.velocity = _create_slots([v for v in variables if _is_hidden_kernel(v)], 0.0)
        self.rest = AdamW(config, [v for v in variables if not _is_hidden_kernel(v)])

    def apply(
        self, variables: Sequence[tf.Variable], gradients: Sequence[tf.Tensor], rate: tf.Tensor
    ) -> None:
        """Update the variables in place by one step at the learning rate `rate`."""
        kernels = []
        other_variables = []
        other_gradients = []
        for variable, gradient in zip(variables, gradients, strict=True):
            if _is_hidden_kernel(variable):
                kernels.append((variable, gradient))
            else:
                other_variables.append(variable)
                other_gradients.append(gradient)
        self.rest.apply(other_variables, other_gradients, rate)
        for (kernel, gradient), velocity in zip(kernels, self.velocity, strict=True):
            new_velocity = velocity.assign(_MUON_MOMENTUM * velocity + gradient)
            ahead = gradient + _MUON_MOMENTUM * new_velocity
            matrix = tf.reshape(ahead, [-1, kernel.shape[-1]])
            # An orthogonal matrix has entries of about 1 / sqrt(its longer side).
            size = rate * _ADAM_UPDATE_RMS * math.sqrt(max(matrix.shape))
            update = tf.reshape(_orthogonalise(matrix), kernel.shape)
            kernel.assign(kernel * (1 - rate * self.decay) - size * update)


OPTIMIZERS: dict[str, type[CentredRMSProp | AdamW | Muon]] = {
    "rmsprop": CentredRMSProp,
    "adamw": AdamW,
    "muon": Muon,
}


def compute_learning_rate(config: Config, step: int, total_steps: int) -> float:
    """Return a step's rate: a linear warm-up, times a cosine if that is the schedule."""
    warm_up = min(1.0, (step + 1) / max(config.lr_warmup_steps, 1))
    rate = config.base_lr * warm_up
    if config.lr_factor is not None:
        rate *= config.lr_factor
    if config.schedule == "cosine":
        rate *= (1 + math.cos(math.pi * step / total_steps)) / 2
    return rate
