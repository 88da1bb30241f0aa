"""A training step of one stage. It gives the same weights as gradient accumulation on one worker.

Statistics are batch normalisation's. Each micro-batch starts from those before the step, and the
step ends with the mean of the micro-batches' results.
"""

from typing import Any

import tensorflow as tf

from tensorflow_epl_resnet.parallel import micro_batches, recomputation
from tensorflow_epl_resnet.parallel.pipelines.pipeline import Pipeline


class StagedStep:
    """`Trainer.step` of a pipeline. The schedule runs in Python, over functions traced once."""

    def __init__(self, trainer: Any) -> None:
        """`trainer` is the `parallel.Trainer` whose step this is."""
        self._trainer = trainer
        self._micro_batch_count = trainer.config["pipeline.num_micro_batch"]
        # This stage's trained weights, as TensorFlow's variables and not Keras's wrappers.
        variables = [variable.value for variable in trainer.replicated_variables]
        self.pipeline = Pipeline(trainer.cluster, trainer.stages, self._forward, variables)
        statistics = trainer.read_statistics()
        self._statistics_before = [tf.Variable(value, trainable=False) for value in statistics]
        self._mean_statistics = [tf.Variable(value, trainable=False) for value in statistics]
        self._traced_begin = tf.function(self._begin, autograph=False)
        self._traced_finish = tf.function(self._finish, autograph=False)

    def __call__(self, inputs: Any, labels: Any) -> tf.Tensor:
        """Train this stage on one batch, and return the mean loss."""
        micro_batches.check_divisible(inputs, self._micro_batch_count)
        batches = self._traced_begin((inputs, labels))
        strategy = self._trainer.config["pipeline.strategy"]
        loss_scale = self._trainer.loss_scale.scale.value()
        loss, scaled_gradients = self.pipeline.run(batches, strategy, loss_scale)
        return self._traced_finish(loss, scaled_gradients)

    def _begin(self, batch: Any) -> list[Any]:
        """Remember the statistics, clear their running mean, and return the micro-batches."""
        for index, value in enumerate(self._trainer.read_statistics()):
            self._statistics_before[index].assign(value)
            self._mean_statistics[index].assign(tf.zeros_like(value))
        count = self._micro_batch_count
        stacked_batch = micro_batches.stack(batch, count)
        return [micro_batches.select(stacked_batch, index) for index in range(count)]

    def _forward(self, inputs: Any, labels: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Run one micro-batch through this stage, and add its statistics to their mean."""
        trainer = self._trainer
        if trainer.stage_index == 0:  # or the backward pass would compute the images' gradient
            inputs = tf.nest.map_structure(tf.stop_gradient, inputs)
        trainer.set_statistics(self._statistics_before)
        # Gradient checkpointing: these blocks, if any, run again in the backward pass.
        with recomputation.recompute(trainer.recomputation_plan.blocks):
            outputs, loss = trainer.forward(inputs, labels)
        for mean, value in zip(self._mean_statistics, trainer.read_statistics(), strict=True):
            mean.assign_add(value / self._micro_batch_count)
        return outputs, loss

    def _finish(self, loss: tf.Tensor, scaled_gradients: list[tf.Variable]) -> tf.Tensor:
        """Store the mean statistics, apply the gradients, and return the mean loss."""
        trainer = self._trainer
        trainer.set_statistics(self._mean_statistics)
        # Mixed precision has scaled the loss, so that small gradients do not vanish in float16.
        if trainer.config["amp.level"]:
            gradients = [gradient / trainer.loss_scale.scale for gradient in scaled_gradients]
        else:
            gradients = [gradient.value() for gradient in scaled_gradients]
        return trainer.apply_gradients(loss, gradients, self._statistics_before)
