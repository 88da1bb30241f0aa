"""One training step: gradients, their mean over the ranks, and the update."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading.targets import Targets
from tensorflow_vnet.distributed.process_group import ProcessGroup
from tensorflow_vnet.engine.optimizers import OPTIMIZERS
from tensorflow_vnet.modeling import losses, partial_losses
from tensorflow_vnet.modeling.networks import Network, choose_dtype

_INITIAL_SCALE = 2.0**15
_GROWTH_STEPS = 2000
_ADDED_OUTPUT_RATE_FACTOR = 10  # the usual one for a new head on a trained network


class LossScale(tf.Module):
    """A dynamic loss scale: halved by an overflow, and doubled after 2,000 steps without one."""

    def __init__(self) -> None:
        super().__init__()
        self.value = tf.Variable(_INITIAL_SCALE, trainable=False)
        self.good_steps = tf.Variable(0, dtype=tf.int64, trainable=False)
        self.skipped_steps = tf.Variable(0, dtype=tf.int64, trainable=False)

    def update(self, is_finite: tf.Tensor) -> None:
        """Adjust the scale after a step, by whether its gradients were finite."""
        good_steps = tf.where(is_finite, self.good_steps + 1, tf.zeros_like(self.good_steps))
        growth = tf.where(good_steps == _GROWTH_STEPS, 2.0, 1.0)
        factor = tf.where(is_finite, growth, 0.5)
        self.value.assign(tf.maximum(self.value * factor, 1.0))
        self.good_steps.assign(good_steps % _GROWTH_STEPS)
        self.skipped_steps.assign_add(tf.cast(~is_finite, tf.int64))


class TrainStep:
    """A network with its optimiser. Calling it trains on one batch."""

    def __init__(
        self,
        config: Config,
        group: ProcessGroup,
        network: Network,
        targets: Targets | None = None,
        added_outputs: Sequence[int] = (),
    ) -> None:
        """Create the optimiser and compile the step.

        `targets` tells the loss what the masks' values mean where labels overlap or are unknown.
        `added_outputs` are those that a warm start has added for new labels. They learn faster.
        """
        self.config = config
        self.group = group
        self.network = network
        self.added_outputs = list(added_outputs)
        self.table = targets.build_training_table() if targets else None
        self.are_regions = bool(targets and targets.are_regions)
        self.empty_patches = targets.empty_patches if targets else ()
        self.variables = list(network.trainable_variables)
        self.optimizer = OPTIMIZERS[config.optimizer](config, self.variables)
        self.loss_scale = LossScale()
        # Collectives do not compile under XLA, so only this part is compiled.
        self._gradients = tf.function(
            self._differentiate, jit_compile=config.use_xla, autograph=False
        )
        self._step = tf.function(self._train, autograph=False)

    def __call__(self, volumes: NDArray[Any], masks: NDArray[Any], rate: float) -> tf.Tensor:
        """Do one optimiser step.

        Returns the loss, averaged over the ranks, without waiting for a GPU.
        """
        return self._step(volumes, masks, np.asarray(rate, np.float32))

    def _compute_loss(self, volumes: tf.Tensor, masks: tf.Tensor) -> tf.Tensor:
        """Run the network in training mode, and return the batch's mean loss.

        --smoothness adds a penalty on borders that follow no edge of the scan. It leaves out the
        axis along which thick slices are stacked.
        """
        config = self.config
        logits = self.network(tf.cast(volumes, choose_dtype(config)), training=True)
        if config.flat and config.loss == "batch_dice_ce":
            loss = losses.compute_flat_loss(logits, masks, self.empty_patches, self.table)
        else:
            case_losses = losses.compute_case_losses(config.loss, logits, masks, self.table)
            loss = tf.reduce_mean(case_losses)
        if config.smoothness:
            axes = [axis for axis in range(3) if axis != config.slice_axis]
            roughness = partial_losses.compute_roughness(
                logits, volumes, axes, are_regions=self.are_regions
            )
            loss += config.smoothness * roughness
        return loss

    def _differentiate(self, volumes: tf.Tensor, masks: tf.Tensor) -> list[tf.Tensor]:
        """Return the loss, followed by each variable's gradient, with the loss scale undone."""
        use_amp = self.config.use_amp
        with tf.GradientTape() as tape:
            loss = self._compute_loss(volumes, masks)
            scaled_loss = loss * self.loss_scale.value if use_amp else loss
        gradients = tape.gradient(scaled_loss, self.variables)
        if use_amp:
            gradients = [gradient / self.loss_scale.value for gradient in gradients]
        return [loss, *gradients]

    def _apply(self, gradients: Sequence[tf.Tensor], rate: tf.Tensor) -> None:
        """Clip the gradients if the settings ask for it, and update the variables."""
        if self.config.gradient_clipping == "global_norm":
            gradients = tf.clip_by_global_norm(gradients, 1.0)[0]
        last_layer = self.network.output.trainable_variables if self.added_outputs else ()
        values_before = [variable.read_value() for variable in last_layer]
        self.optimizer.apply(self.variables, gradients, rate)
        # An optimiser has one rate, so the update of the added outputs is stretched afterwards.
        for variable, before in zip(last_layer, values_before, strict=True):
            factors = np.ones(variable.shape[-1], np.float32)
            factors[self.added_outputs] = _ADDED_OUTPUT_RATE_FACTOR
            variable.assign(before + (variable - before) * factors)

    def _train(self, volumes: tf.Tensor, masks: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
        """Average the gradients over the ranks, apply them, and return the mean loss.

        With mixed precision, a step whose gradients overflow is skipped.
        """
        loss, *gradients = self.group.average(self._gradients(volumes, masks))
        if self.config.use_amp:
            # After the mean, so that an overflow on one rank skips the step on all.
            is_finite = tf.math.is_finite(tf.linalg.global_norm(gradients))
            tf.cond(is_finite, lambda: self._apply(gradients, rate), lambda: None)
            self.loss_scale.update(is_finite)
        else:
            self._apply(gradients, rate)
        return loss
