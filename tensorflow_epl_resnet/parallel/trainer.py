"""One training step under the strategies and keys that `init` set."""

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from common.errors import UsageError
from tensorflow_epl_resnet.parallel import blocks, gradients, recomputation
from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.env import Env
from tensorflow_epl_resnet.parallel.loss_scale import LossScale


class Trainer:
    """Takes a built Keras model, a new optimiser, and a `Classifier` or `loss(labels, outputs)`.

    `step(inputs, labels)` trains on this worker's batch and gives the mean loss of all workers.
    """

    def __init__(self, model: Any, optimizer: Any, loss: Any) -> None:
        env = Env.get()
        self.config, self.cluster = env.config, env.cluster
        self.model, self.optimizer, self.loss = model, optimizer, loss
        head = loss.trainable_variables if isinstance(loss, Classifier) else []
        self.split = head if head and loss.is_split else []
        self.replicated = [*model.trainable_variables, *([] if self.split else head)]
        fixed = [v for v in model.non_trainable_variables if v.dtype == "float32"]
        layers = model._flatten_layers()  # one that says it `keeps_statistics` has none that move
        kept = {id(v) for own in layers if getattr(own, "keeps_statistics", 0) for v in own.weights}
        self.statistics = [v for v in fixed if id(v) not in kept]
        if not model.built or not self.replicated:
            raise UsageError("the model has no trainable weights. Build it before the Trainer.")
        self.exchange = gradients.Exchange(self.replicated)
        self.owned = [*self.exchange.owned, *self.split]
        self.parts, self.blocks = blocks.plan(model, self.config["gradient_checkpoint.type"])
        self.loss_scale = LossScale(
            self.config["amp.loss_scale"] if self.config["amp.level"] else 1
        )
        self.may_overflow = bool(self.config["amp.level"] or self.config["communication.fp16"])
        self._check()
        optimizer.build(self.owned)
        self._describe_types(env)
        if self.cluster.worker_num > 1:  # all start from the first worker's weights
            is_first = float(self.cluster.worker_index == 0)
            gradients.average([*self.replicated, *fixed], is_first)
        self.step = tf.function(self._step, autograph=False)
        self.average_statistics = tf.function(self._average_statistics, autograph=False)

    def _check(self) -> None:
        if self.optimizer.built:
            raise UsageError("the optimiser has state already. Give a new one.")
        if self.exchange.zero and not all(self.exchange.shares):
            raise UsageError("ZeRO needs at least as many variables as workers.")
        if self.optimizer.global_clipnorm and (self.exchange.zero or self.split):
            raise UsageError("global_clipnorm needs every gradient, so neither ZeRO nor split.")
        if self.optimizer.clipnorm and self.split:
            raise UsageError("clipnorm needs a variable's whole gradient, so no split.")

    def _describe_types(self, env: Env) -> None:
        layers = list(self.model._flatten_layers())
        if isinstance(self.loss, Classifier):
            layers.append(self.loss)
        if not self.config["amp.level"]:
            return
        dtype = self.config["amp.dtype"]
        if all(layer.compute_dtype != dtype for layer in self.model._flatten_layers()):
            raise UsageError(f"amp.level is set and no layer is {dtype}. Build them after init().")
        for layer in layers if self.config["amp.debug_log"] else ():
            if layer._trainable_variables:
                types = f"computes in {layer.compute_dtype}, weights in {layer.variable_dtype}"
                env.info(f"AMP: {layer._trainable_variables[0].path.rpartition('/')[0]} {types}")

    def _average_statistics(self) -> None:
        """BN's statistics follow each worker's own batches; call this before scoring or saving."""
        if self.cluster.worker_num > 1:
            gradients.average(self.statistics, 1 / self.cluster.worker_num)

    def _step(self, inputs: Any, labels: Any) -> tf.Tensor:
        before = [tf.identity(variable.value) for variable in self.statistics]
        loss, local = self._accumulate(inputs, labels, before)
        if self.blocks:  # memory counts, so the buffers below wait until the activations are gone
            local = tf.tuple(local)
        count = len(self.replicated)
        is_sum = self.config["communication.gradients_reduce_method"] == "sum"
        owned = self.exchange.reduce(local[:count])
        owned += [g * self.cluster.worker_num if is_sum else g for g in local[count:]]
        if self.may_overflow:
            self._apply_if_finite(owned, before)
        else:
            self.optimizer.apply(owned, self.owned)
        self.exchange.spread()
        return self.cluster.sum(loss[None])[0] / self.cluster.worker_num

    def _apply_if_finite(self, owned: Sequence[tf.Tensor], before: Sequence[tf.Tensor]) -> None:
        is_finite_here = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in owned])
        is_finite = self.cluster.sum(tf.cast([~is_finite_here], tf.float32))[0] == 0

        def apply() -> None:
            self.optimizer.apply(owned, self.owned)

        tf.cond(is_finite, apply, lambda: self._set_statistics(before))
        self.loss_scale.update(is_finite)

    def _set_statistics(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.statistics, values, strict=True):
            variable.assign(value)

    def _accumulate(self, inputs: Any, labels: Any, before: list[tf.Tensor]) -> Any:
        """Means over the micro-batches. BN's statistics move once, as if each had a worker."""
        count = self.config["pipeline.num_micro_batch"]
        if count == 1:
            return self._gradients(inputs, labels)
        size = keras.tree.flatten(inputs)[0].shape[0]
        if not size or size % count:
            raise UsageError(f"a batch of {size} cannot be divided into {count} micro-batches.")
        stacked = tf.nest.map_structure(lambda x: tf.stack(tf.split(x, count)), (inputs, labels))

        def add(index: tf.Tensor, totals: Any) -> Any:
            self._set_statistics(before)
            loss, local = self._gradients(*tf.nest.map_structure(lambda x: x[index], stacked))
            new = [loss, local, [tf.identity(variable.value) for variable in self.statistics]]
            return index + 1, tf.nest.map_structure(lambda a, b: a + b / count, totals, new)

        shapes = [[tf.zeros(v.shape) for v in (*self.replicated, *self.split)]]
        zeros = [0.0, *shapes, [tf.zeros_like(value) for value in before]]
        _, (loss, local, statistics) = tf.while_loop(
            lambda index, _: index < count, add, (0, zeros), parallel_iterations=1
        )
        self._set_statistics(statistics)
        return loss, local

    def _gradients(self, inputs: Any, labels: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        variables = [variable.value for variable in (*self.replicated, *self.split)]
        recomputed = self.blocks
        if self.config["gradient_checkpoint.type"] == "auto":
            recomputed = blocks.without_the_small_last(self.parts, self.blocks, inputs)
        with recomputation.recomputing(recomputed):
            with tf.GradientTape() as tape:
                for part in self.parts:
                    inputs = part(inputs, training=True)
                pair = (inputs, labels) if isinstance(self.loss, Classifier) else (labels, inputs)
                loss = tf.reduce_mean(tf.cast(self.loss(*pair), tf.float32))
                loss += sum(tf.cast(penalty, tf.float32) for penalty in self.model.losses)
            scale = tf.identity(self.loss_scale.scale) if self.config["amp.level"] else None
            found = tape.gradient(loss, variables, scale, tf.UnconnectedGradients.ZERO)
        dense = [tf.convert_to_tensor(gradient) for gradient in found]
        return loss, dense if scale is None else [gradient / scale for gradient in dense]
