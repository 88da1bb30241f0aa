"""A training step of one stage, which gives the weights of accumulation in one process."""

from operator import itemgetter
from typing import Any

import tensorflow as tf

from common.errors import UsageError
from tensorflow_epl_resnet.parallel import recomputation
from tensorflow_epl_resnet.parallel.pipelines.pipeline import Pipeline


def check_division(inputs: Any, count: int) -> None:
    size = tf.nest.flatten(inputs)[0].shape[0]
    if not size or size % count:
        raise UsageError(f"a batch of {size} cannot be divided into {count} micro-batches.")


def micro_batches(batch: Any, count: int) -> Any:
    """Give each tensor a first axis of that length. A GPU has no Split for pixels or labels."""

    def stacked(x: tf.Tensor) -> tf.Tensor:
        return tf.reshape(x, tf.concat([[count, tf.shape(x)[0] // count], tf.shape(x)[1:]], 0))

    return tf.nest.map_structure(stacked, batch)


class StagedStep:
    """The schedule runs in Python, over functions that are each traced once."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._count = trainer, trainer.config["pipeline.num_micro_batch"]
        variables = [variable.value for variable in trainer.replicated]
        self.pipeline = Pipeline(trainer.cluster, trainer.stages, self._forward, variables)
        # BN's statistics before the step, and the mean of what each micro-batch makes of them.
        self._before, self._after = (
            [tf.Variable(v, trainable=False) for v in trainer.read_statistics()] for _ in range(2)
        )
        self._begin = tf.function(self._split, autograph=False)
        self._end = tf.function(self._update, autograph=False)

    def _split(self, batch: Any) -> list[Any]:
        for before, after, now in zip(
            self._before, self._after, self._trainer.read_statistics(), strict=True
        ):
            before.assign(now)
            after.assign(tf.zeros_like(now))
        stacked = micro_batches(batch, self._count)
        return [tf.nest.map_structure(itemgetter(n), stacked) for n in range(self._count)]

    def _forward(self, inputs: Any, labels: Any) -> Any:
        trainer = self._trainer
        if not trainer.stage_index:  # a function's backward pass would go on to its inputs
            inputs = tf.nest.map_structure(tf.stop_gradient, inputs)
        trainer.set_statistics(self._before)
        with recomputation.recomputing(trainer.blocks):
            found = trainer.forward(inputs, labels)
        for after, now in zip(self._after, trainer.read_statistics(), strict=True):
            after.assign_add(now / self._count)
        return found

    def _update(self, loss: tf.Tensor, sums: list[tf.Variable]) -> tf.Tensor:
        trainer = self._trainer
        trainer.set_statistics(self._after)
        gradients = [
            total / trainer.loss_scale.scale if trainer.config["amp.level"] else total.value()
            for total in sums
        ]
        return trainer.update(loss, gradients, self._before)

    def __call__(self, inputs: Any, labels: Any) -> tf.Tensor:
        check_division(inputs, self._count)
        strategy, scale = self._trainer.config["pipeline.strategy"], self._trainer.loss_scale.scale
        return self._end(*self.pipeline.run(self._begin((inputs, labels)), strategy, scale.value()))
