"""One training step under the strategies and keys that `init` set."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from common import settings
from common.errors import UsageError
from tensorflow_epl_resnet.parallel import blocks, gradients, recomputation
from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.cluster import Group
from tensorflow_epl_resnet.parallel.env import Env
from tensorflow_epl_resnet.parallel.loss_scale import LossScale
from tensorflow_epl_resnet.parallel.pipelines import stages
from tensorflow_epl_resnet.parallel.pipelines.residence import Residence
from tensorflow_epl_resnet.parallel.pipelines.staged_step import (
    StagedStep,
    check_division,
    micro_batches,
)


def _fixed(model: Any) -> list[Any]:
    return [variable for variable in model.non_trainable_variables if variable.dtype == "float32"]


class Trainer:
    """Takes a built Keras model, a new optimiser, and a `Classifier` or `loss(labels, outputs)`.

    `step(inputs, labels)` trains on the batch of this worker's copy of the model, and gives the
    mean loss of all copies. `input_shape`, of one example, helps to cut a subclassed model.
    """

    def __init__(
        self, model: Any, optimizer: Any, loss: Any, input_shape: Sequence[int] | None = None
    ) -> None:
        env = Env.get()
        self.config, self.cluster = env.config, env.cluster
        self.model, self.optimizer, self.loss = model, optimizer, loss
        head = loss.trainable_variables if isinstance(loss, Classifier) else []
        self.split = head if head and loss.is_split else []
        head = [] if self.split else head
        if not model.built or not (model.trainable_variables or head):
            raise UsageError("the model has no trainable weights. Build it before the Trainer.")
        self._describe_types(env)
        if self.cluster.worker_num > 1:  # all start from the first worker's weights
            everything = [*model.trainable_variables, *head, *_fixed(model)]
            gradients.average(everything, float(self.cluster.worker_index == 0), self.cluster)
        self._take_stage(head, input_shape)
        self.num_copies, self.copy_index = self.copies.worker_num, self.copies.worker_index
        layers = model._flatten_layers()  # one that says it `keeps_statistics` has none that move
        kept = {id(v) for own in layers if getattr(own, "keeps_statistics", 0) for v in own.weights}
        self.statistics = [v for v in _fixed(self.part) if id(v) not in kept]
        self.exchange = gradients.Exchange(self.replicated, self.copies)
        self.owned = [*self.exchange.owned, *self.split]
        self.loss_scale = LossScale(
            self.config["amp.loss_scale"] if self.config["amp.level"] else 1
        )
        self.may_overflow = bool(self.config["amp.level"] or self.config["communication.fp16"])
        self.is_summed = self.config["communication.gradients_reduce_method"] == "sum"
        # Gradients are means over the micro-batches, until this makes them sums.
        self.micro_batch_factor = self.config["pipeline.num_micro_batch"] if self.is_summed else 1
        self._check()
        optimizer.build(self.owned)
        self.average_statistics = tf.function(self._average_statistics, autograph=False)
        is_staged = self.num_stages > 1
        self.step: Any = StagedStep(self) if is_staged else tf.function(self._step, autograph=False)

    def _take_stage(self, head: list[Any], input_shape: Sequence[int] | None) -> None:
        """Choose what this worker computes and holds: the whole model, or one stage of it."""
        model, kind, workers = self.model, self.config["gradient_checkpoint.type"], self.cluster
        self.num_stages = count = stages.count(model, self.loss)
        self.stage_index, self._residence = workers.worker_index % count, None
        self.copies: Group = workers
        self.part, self.elsewhere = model, set[int]()  # the ids of other stages' weights
        if count == 1:
            self.parts, self.blocks = blocks.plan(model, kind)
        else:
            self._check_stages()
            self.stages = stages.cut(model, self.loss, count, input_shape)
            self.copies = workers.group(range(self.stage_index, workers.worker_num, count))
            self.part = self.stages[self.stage_index]
            self.parts, self.blocks = blocks.plan_for_stage(model, self.part, kind)
            held = [[*own.trainable_variables, *_fixed(own)] for own in self.stages]
            held[-1] += head
            self._residence = Residence(workers, held)
            self.elsewhere = {id(v) for own in held for v in own} - set(
                map(id, held[self.stage_index])
            )
        trained = (*self.part.trainable_variables, *head)
        self.replicated = [variable for variable in trained if id(variable) not in self.elsewhere]

    def whole_model(self) -> AbstractContextManager[None]:
        """Give this worker all stages' weights, to score or save. Every worker must enter it."""
        return self._residence.whole() if self._residence else nullcontext()

    def _check_stages(self) -> None:
        workers, count = self.cluster.worker_num, self.num_stages
        settings.refuse(
            {
                f"{count} stages need a multiple of {count} workers, not {workers}": workers
                % count,
                "a pipeline's stages cannot be combined with split": self.split,
                "a pipeline's stages cannot be combined with zero.level": self.config["zero.level"],
                "stages exclude global_clipnorm": self.optimizer.global_clipnorm,
            }
        )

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
        """BN's statistics follow each copy's own batches; call this before scoring or saving."""
        if self.num_copies > 1:
            gradients.average(self.statistics, 1 / self.num_copies, self.copies)

    def _step(self, inputs: Any, labels: Any) -> tf.Tensor:
        before = self.read_statistics()
        loss, local = self._accumulate(inputs, labels, before)
        if self.blocks:  # memory counts, so the buffers below wait until the activations are gone
            local = tf.tuple(local)
        return self.update(loss, local, before)

    def update(self, loss: tf.Tensor, local: list[tf.Tensor], before: list[tf.Tensor]) -> tf.Tensor:
        """Apply this worker's gradients, with the other copies'. An overflow restores `before`."""
        if self.micro_batch_factor > 1:
            local = [gradient * self.micro_batch_factor for gradient in local]
        count = len(self.replicated)
        owned = self.exchange.reduce(local[:count])
        owned += [g * self.num_copies if self.is_summed else g for g in local[count:]]
        if self.may_overflow:
            self._apply_if_finite(owned, before)
        else:
            self.optimizer.apply(owned, self.owned)
        self.exchange.spread()
        return self.cluster.sum(loss[None])[0] / self.num_copies

    def _apply_if_finite(self, owned: Sequence[tf.Tensor], before: Sequence[tf.Tensor]) -> None:
        is_finite_here = tf.reduce_all([tf.reduce_all(tf.math.is_finite(g)) for g in owned])
        is_finite = self.cluster.sum(tf.cast([~is_finite_here], tf.float32))[0] == 0

        def apply() -> None:
            self.optimizer.apply(owned, self.owned)

        tf.cond(is_finite, apply, lambda: self.set_statistics(before))
        self.loss_scale.update(is_finite)

    def read_statistics(self) -> list[tf.Tensor]:
        return [tf.identity(variable.value) for variable in self.statistics]

    def set_statistics(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.statistics, values, strict=True):
            variable.assign(value)

    def _accumulate(self, inputs: Any, labels: Any, before: list[tf.Tensor]) -> Any:
        """Means over the micro-batches. BN's statistics move once, as if each had a worker."""
        count = self.config["pipeline.num_micro_batch"]
        if count == 1:
            return self._gradients(inputs, labels)
        check_division(inputs, count)
        stacked = micro_batches((inputs, labels), count)

        def add(index: tf.Tensor, totals: Any) -> Any:
            self.set_statistics(before)
            loss, local = self._gradients(*tf.nest.map_structure(lambda x: x[index], stacked))
            new = [loss, local, self.read_statistics()]
            return index + 1, tf.nest.map_structure(lambda a, b: a + b / count, totals, new)

        shapes = [[tf.zeros(v.shape) for v in (*self.replicated, *self.split)]]
        zeros = [0.0, *shapes, [tf.zeros_like(value) for value in before]]
        _, (loss, local, statistics) = tf.while_loop(
            lambda index, _: index < count, add, (0, zeros), parallel_iterations=1
        )
        self.set_statistics(statistics)
        return loss, local

    def forward(self, inputs: Any, labels: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Return the tensors for the next stage, if there is one, and this stage's loss."""
        for part in self.parts:
            inputs = part(inputs, training=True)
        penalty = sum(tf.cast(penalty, tf.float32) for penalty in self.part.losses)
        if self.stage_index + 1 < self.num_stages:
            return keras.tree.flatten(inputs), tf.zeros(()) + penalty
        pair = (inputs, labels) if isinstance(self.loss, Classifier) else (labels, inputs)
        return [], tf.reduce_mean(tf.cast(self.loss(*pair), tf.float32)) + penalty

    def _gradients(self, inputs: Any, labels: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        variables = [variable.value for variable in (*self.replicated, *self.split)]
        recomputed = self.blocks
        if self.config["gradient_checkpoint.type"] == "auto":
            recomputed = blocks.without_the_small_last(self.parts, self.blocks, inputs)
        with recomputation.recomputing(recomputed):
            with tf.GradientTape() as tape:
                _, loss = self.forward(inputs, labels)
            scale = tf.identity(self.loss_scale.scale) if self.config["amp.level"] else None
            found = tape.gradient(loss, variables, scale, tf.UnconnectedGradients.ZERO)
        dense = [tf.convert_to_tensor(gradient) for gradient in found]
        return loss, dense if scale is None else [gradient / scale for gradient in dense]
