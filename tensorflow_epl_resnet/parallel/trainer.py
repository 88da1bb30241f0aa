"""One training step under the strategies and the configuration that `init` set.

A copy is one whole data-parallel instance of the model: a worker, or a pipeline of workers.
Statistics are the moving means and variances of batch normalisation (BN).
A replicated variable is the same in every copy. A split one is this worker's slice of a classifier.
Under ZeRO, each replicated variable is updated by only one worker, its owner.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import tensorflow as tf

from common.errors import UsageError
from tensorflow_epl_resnet.parallel import (
    gradients,
    micro_batches,
    recomputation,
    recomputation_plan,
)
from tensorflow_epl_resnet.parallel.classifier import Classifier
from tensorflow_epl_resnet.parallel.collectives import Group
from tensorflow_epl_resnet.parallel.env import Env
from tensorflow_epl_resnet.parallel.loss_scale import LossScale
from tensorflow_epl_resnet.parallel.pipelines import stages
from tensorflow_epl_resnet.parallel.pipelines.stage_weights import StageWeights
from tensorflow_epl_resnet.parallel.pipelines.staged_step import StagedStep


def _list_non_trainable_floats(model: Any) -> list[Any]:
    """Return statistics and frozen weights, but not the integer seeds of layers like dropout."""
    return [variable for variable in model.non_trainable_variables if variable.dtype == "float32"]


class Trainer:
    """Takes a built Keras model, a new optimiser, and a `Classifier` or `loss(labels, outputs)`.

    `step(inputs, labels)` trains on the batch of this worker's copy of the model, and gives the
    mean loss of all copies. `input_shape`, of one example, helps to cut a subclassed model.
    `average_statistics()` averages the copies' statistics; call it before scoring or saving.
    """

    def __init__(
        self, model: Any, optimizer: Any, loss: Any, input_shape: Sequence[int] | None = None
    ) -> None:
        """Check the configuration, give all workers the same weights, and set up the step.

        In a pipeline, this also cuts the model and keeps only this worker's stage.
        """
        self.config = Env.get().config
        self.cluster = Env.get().cluster
        self.model = model
        self.optimizer = optimizer
        self.loss = loss

        # A classifier's variables are either split between the workers, or replicated.
        self.split_variables: list[Any] = []
        replicated_head: list[Any] = []
        if isinstance(loss, Classifier) and loss.is_split:
            self.split_variables = loss.trainable_variables
        elif isinstance(loss, Classifier):
            replicated_head = loss.trainable_variables
        if not model.built or not (model.trainable_variables or replicated_head):
            raise UsageError("the model has no trainable weights. Build it before the Trainer.")
        if self.config["amp.level"]:
            self._check_amp_layers()
            if self.config["amp.debug_log"]:
                self._print_layer_dtypes()
        if self.cluster.worker_num > 1:
            self._copy_first_workers_weights(replicated_head)

        self.num_stages = stages.count_stages(model, loss)
        self.stage_index = self.cluster.worker_index % self.num_stages
        self._local_model = model  # what this worker computes: the model, or one stage of it
        self._replica_group: Group = self.cluster  # the workers that compute the same
        self._stage_weights: StageWeights | None = None
        if self.num_stages == 1:
            checkpoint_type = self.config["gradient_checkpoint.type"]
            self.recomputation_plan = recomputation_plan.plan_for_model(model, checkpoint_type)
        else:
            self._become_stage(replicated_head, input_shape)
        self.num_copies = self._replica_group.worker_num
        self.copy_index = self._replica_group.worker_index

        trainable = (*self._local_model.trainable_variables, *replicated_head)
        self.replicated_variables = [
            variable for variable in trainable if self.has_variable(variable)
        ]
        self.statistics = self._list_moving_statistics()
        self.reducer = gradients.GradientReducer(self.replicated_variables, self._replica_group)
        # Those that this worker's optimiser updates.
        self.owned_variables = [*self.reducer.owned_variables, *self.split_variables]

        loss_scale = self.config["amp.loss_scale"] if self.config["amp.level"] else 1
        self.loss_scale = LossScale(loss_scale)
        self.may_overflow = bool(self.config["amp.level"] or self.config["communication.fp16"])
        self._is_summed = self.config["communication.gradients_reduce_method"] == "sum"
        # Gradients are means over the micro-batches, until this factor makes them sums.
        self.micro_batch_factor = self.config["pipeline.num_micro_batch"] if self._is_summed else 1

        self._check_optimizer()
        optimizer.build(self.owned_variables)
        self.average_statistics = tf.function(self._average_statistics, autograph=False)
        if self.num_stages == 1:
            self.step: Any = tf.function(self._step_without_stages, autograph=False)
        else:
            self.step = StagedStep(self)

    def whole_model(self) -> AbstractContextManager[None]:
        """Return a context in which this worker has all stages' weights, to score or to save.

        Every worker must enter it. Without a pipeline, it does nothing.
        """
        if self._stage_weights is None:
            return nullcontext()
        return self._stage_weights.fetch_all()

    def has_variable(self, variable: Any) -> bool:
        """Tell whether this worker holds a variable. In a pipeline, it holds only its stage's."""
        return self._stage_weights is None or not self._stage_weights.is_remote(variable)

    def read_statistics(self) -> list[tf.Tensor]:
        return [tf.identity(variable.value) for variable in self.statistics]

    def set_statistics(self, values: Sequence[tf.Tensor]) -> None:
        for variable, value in zip(self.statistics, values, strict=True):
            variable.assign(value)

    def forward(self, inputs: Any, labels: Any) -> tuple[list[tf.Tensor], tf.Tensor]:
        """Return the tensors for the next stage, if there is one, and this stage's loss.

        Before the last stage, that loss consists of the layers' penalties alone.
        """
        outputs = inputs
        # The segments are this worker's model or stage, in one piece or cut for recomputation.
        for segment in self.recomputation_plan.segments:
            outputs = segment(outputs, training=True)
        # Keras collects what layers add to the loss, such as regularisers, in `losses`.
        penalty = sum(tf.cast(term, tf.float32) for term in self._local_model.losses)
        if self.stage_index + 1 < self.num_stages:
            return keras.tree.flatten(outputs), tf.zeros(()) + penalty
        if isinstance(self.loss, Classifier):
            losses = self.loss(outputs, labels)
        else:
            losses = self.loss(labels, outputs)
        return [], tf.reduce_mean(tf.cast(losses, tf.float32)) + penalty

    def apply_gradients(
        self, loss: tf.Tensor, local_gradients: list[tf.Tensor], statistics_before: list[tf.Tensor]
    ) -> tf.Tensor:
        """Combine the gradients with the other copies', apply them, and return the mean loss.

        `local_gradients` are those of the replicated variables, and then of the split ones.

        If the step has overflowed, it is skipped and the statistics go back to `statistics_before`.
        """
        if self.micro_batch_factor > 1:
            local_gradients = [gradient * self.micro_batch_factor for gradient in local_gradients]
        replicated_count = len(self.replicated_variables)
        reduced_gradients = self.reducer.reduce(local_gradients[:replicated_count])
        # A split classifier has seen all workers' batches, so its gradients are means already.
        split_gradients = local_gradients[replicated_count:]
        if self._is_summed:
            split_gradients = [gradient * self.num_copies for gradient in split_gradients]

        owned_gradients = [*reduced_gradients, *split_gradients]
        if self.may_overflow:
            self._apply_if_finite(owned_gradients, statistics_before)
        else:
            self.optimizer.apply(owned_gradients, self.owned_variables)
        self.reducer.share_updated_variables()
        # The collective takes a vector. In a pipeline, the stages' shares add up to a copy's loss.
        return self.cluster.sum(loss[None])[0] / self.num_copies

    def _step_without_stages(self, inputs: Any, labels: Any) -> tf.Tensor:
        """Train on one batch where there is no pipeline, and return the mean loss of all copies."""
        statistics_before = self.read_statistics()
        if self.config["pipeline.num_micro_batch"] == 1:
            loss, local_gradients = self._compute_gradients(inputs, labels)
        else:
            loss, local_gradients = self._accumulate_gradients(inputs, labels, statistics_before)
        if self.recomputation_plan.blocks:
            # To save memory, make the reduction's buffers only when all activations are freed.
            local_gradients = tf.tuple(local_gradients)
        return self.apply_gradients(loss, local_gradients, statistics_before)

    def _compute_gradients(self, inputs: Any, labels: Any) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Return the loss of one batch or micro-batch, and the trained variables' gradients.

        Under mixed precision the backward pass is scaled by the loss scale, which is divided out
        again.
        """
        trained = (*self.replicated_variables, *self.split_variables)
        sources = [variable.value for variable in trained]
        blocks = self.recomputation_plan.blocks
        if self.config["gradient_checkpoint.type"] == "auto":
            blocks = recomputation_plan.drop_small_last_blocks(self.recomputation_plan, inputs)
        with recomputation.recompute(blocks):
            with tf.GradientTape() as tape:
                _, loss = self.forward(inputs, labels)
            scale = tf.identity(self.loss_scale.scale) if self.config["amp.level"] else None
            scaled_gradients = tape.gradient(
                loss,
                sources,
                output_gradients=scale,
                unconnected_gradients=tf.UnconnectedGradients.ZERO,
            )
        dense_gradients = [tf.convert_to_tensor(gradient) for gradient in scaled_gradients]
        if scale is None:
            return loss, dense_gradients
        return loss, [gradient / scale for gradient in dense_gradients]

    def _accumulate_gradients(
        self, inputs: Any, labels: Any, statistics_before: list[tf.Tensor]
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """Return the means of the loss and of the gradients over the micro-batches.

        Each micro-batch starts from the same statistics, and their results are averaged. So the
        statistics move once, as they would if each micro-batch had a worker to itself.
        """
        count = self.config["pipeline.num_micro_batch"]
        micro_batches.check_divisible(inputs, count)
        stacked_batch = micro_batches.stack((inputs, labels), count)

        def add_micro_batch(index: tf.Tensor, means: Any) -> Any:
            """Add one micro-batch's share to the means of the loss, gradients and statistics."""
            self.set_statistics(statistics_before)
            micro_inputs, micro_labels = micro_batches.select(stacked_batch, index)
            loss, local_gradients = self._compute_gradients(micro_inputs, micro_labels)
            terms = [loss, local_gradients, self.read_statistics()]
            means = tf.nest.map_structure(lambda mean, term: mean + term / count, means, terms)
            return index + 1, means

        trained = (*self.replicated_variables, *self.split_variables)
        zero_gradients = [tf.zeros(variable.shape) for variable in trained]
        zero_statistics = [tf.zeros_like(value) for value in statistics_before]
        _, (mean_loss, mean_gradients, mean_statistics) = tf.while_loop(
            cond=lambda index, _: index < count,
            body=add_micro_batch,
            loop_vars=(0, [0.0, zero_gradients, zero_statistics]),
            parallel_iterations=1,
        )
        self.set_statistics(mean_statistics)
        return mean_loss, mean_gradients

    def _apply_if_finite(
        self, owned_gradients: Sequence[tf.Tensor], statistics_before: Sequence[tf.Tensor]
    ) -> None:
        """Apply the gradients if they are finite on every worker, and update the loss scale.

        If any is not finite, all workers skip the step and go back to `statistics_before`.
        """
        is_finite_here = tf.reduce_all(
            [tf.reduce_all(tf.math.is_finite(gradient)) for gradient in owned_gradients]
        )
        overflowed_workers = self.cluster.sum(tf.cast([~is_finite_here], tf.float32))[0]
        is_finite = overflowed_workers == 0

        def apply() -> None:
            self.optimizer.apply(owned_gradients, self.owned_variables)

        tf.cond(is_finite, apply, lambda: self.set_statistics(statistics_before))
        self.loss_scale.update(is_finite)

    def _average_statistics(self) -> None:
        """Average the statistics over the copies, since each follows its own batches."""
        if self.num_copies > 1:
            gradients.set_to_weighted_sum(self.statistics, 1 / self.num_copies, self._replica_group)

    def _copy_first_workers_weights(self, replicated_head: list[Any]) -> None:
        """Give all workers the weights of the first, by a sum to which the others add zeros.

        `replicated_head` are the variables of a classifier that is not split.
        """
        variables = [
            *self.model.trainable_variables,
            *replicated_head,
            *_list_non_trainable_floats(self.model),
        ]
        weight = 1.0 if self.cluster.worker_index == 0 else 0.0
        gradients.set_to_weighted_sum(variables, weight, self.cluster)

    def _become_stage(self, replicated_head: list[Any], input_shape: Sequence[int] | None) -> None:
        """Cut the model into stages, take this worker's, and free the others' weights.

        `replicated_head` are the classifier's variables, which belong to the last stage.
        """
        self._check_pipeline()
        self.stages = stages.cut_into_stages(self.model, self.loss, self.num_stages, input_shape)
        self._local_model = self.stages[self.stage_index]
        stage_workers = range(self.stage_index, self.cluster.worker_num, self.num_stages)
        self._replica_group = self.cluster.get_subgroup(stage_workers)
        self.recomputation_plan = recomputation_plan.plan_for_stage(
            self.model, self._local_model, self.config["gradient_checkpoint.type"]
        )
        variables_by_stage = [
            [*stage.trainable_variables, *_list_non_trainable_floats(stage)]
            for stage in self.stages
        ]
        variables_by_stage[-1] += replicated_head
        self._stage_weights = StageWeights(self.cluster, variables_by_stage)

    def _list_moving_statistics(self) -> list[Any]:
        """Return this worker's statistics, except those of layers with `has_frozen_statistics`."""
        frozen_ids: set[int] = set()
        for layer in self.model._flatten_layers():
            if getattr(layer, "has_frozen_statistics", False):
                frozen_ids.update(id(variable) for variable in layer.weights)
        candidates = _list_non_trainable_floats(self._local_model)
        return [variable for variable in candidates if id(variable) not in frozen_ids]

    def _check_pipeline(self) -> None:
        """Refuse a worker count, a strategy or an optimiser that does not suit a pipeline."""
        workers = self.cluster.worker_num
        count = self.num_stages
        if workers % count:
            raise UsageError(f"{count} stages need a multiple of {count} workers, not {workers}.")
        if self.split_variables:
            raise UsageError("a pipeline's stages cannot be combined with split.")
        if self.config["zero.level"]:
            raise UsageError("a pipeline's stages cannot be combined with zero.level.")
        if self.optimizer.global_clipnorm:
            raise UsageError("a pipeline's stages cannot be combined with global_clipnorm.")

    def _check_optimizer(self) -> None:
        """Refuse an optimiser that has been used, or that cannot work with ZeRO or split."""
        if self.optimizer.built:
            raise UsageError("the optimiser has state already. Give a new one.")
        does_each_worker_own_variables = all(self.reducer.indices_by_owner)
        if self.reducer.zero_level and not does_each_worker_own_variables:
            raise UsageError("ZeRO needs at least as many variables as workers.")
        if self.optimizer.global_clipnorm and (self.reducer.zero_level or self.split_variables):
            raise UsageError("global_clipnorm needs every gradient, so neither ZeRO nor split.")
        if self.optimizer.clipnorm and self.split_variables:
            raise UsageError("clipnorm needs a variable's whole gradient, so no split.")

    def _check_amp_layers(self) -> None:
        """Refuse a model that was built before `init` turned mixed precision on."""
        dtype = self.config["amp.dtype"]
        if all(layer.compute_dtype != dtype for layer in self.model._flatten_layers()):
            raise UsageError(f"amp.level is set and no layer is {dtype}. Build them after init().")

    def _print_layer_dtypes(self) -> None:
        """Print the types of the computation and of the weights of each layer that trains."""
        layers = list(self.model._flatten_layers())
        if isinstance(self.loss, Classifier):
            layers.append(self.loss)
        for layer in layers:
            if layer._trainable_variables:  # its own, without those of its sublayers
                layer_path = layer._trainable_variables[0].path.rpartition("/")[0]
                Env.get().info(
                    f"AMP: {layer_path} computes in {layer.compute_dtype}, "
                    f"weights in {layer.variable_dtype}"
                )
