"""A dense layer with its softmax loss. Under `split`, each worker has a slice of the classes.

"Local" means this worker's: its slice of the classes, or its batch. A split classifier gathers
all workers' features, so each worker computes its local classes' logits for the global batch.
"""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_epl_resnet.parallel.env import Env

_CLASSES_PER_DRAW = 256  # whose initial weights come from one random generator


def slice_evenly(length: int, index: int, count: int) -> range:
    """Cut `range(length)` into `count` nearly equal slices, and return the one at `index`."""
    return range(length * index // count, length * (index + 1) // count)


class Classifier(keras.layers.Layer):
    """From features and labels to the mean loss. `kernel` is [local classes, features]."""

    def __init__(
        self,
        features: int,
        classes: int,
        seed: int = 0,
        name: str = "logits",
        smoothing: float = 0.0,
    ) -> None:
        """Create the weights for `features` inputs and `classes` outputs.

        Under a `split` strategy with several workers, only those of the local classes are created.
        """
        super().__init__(name=name)
        self.smoothing = smoothing  # of the labels, in training
        self.classes = classes
        self.cluster = Env.get().cluster
        workers = self.cluster.worker_num

        # That of the innermost `with replicate()` or `with split()`. A split checks that it is
        # used.
        strategy = Env.get().current_strategy
        strategy.has_classifier = True
        self.is_split = strategy.is_split and workers > 1
        self.local_classes = range(classes)
        if self.is_split:
            if classes < workers:
                raise UsageError(f"{workers} workers cannot split {classes} classes.")
            self.local_classes = slice_evenly(classes, self.cluster.worker_index, workers)

        initial_kernel = self._draw_glorot_uniform(features, seed)
        self.kernel = self.add_weight(
            initial_kernel.shape, lambda *_, **__: initial_kernel, name="kernel", autocast=False
        )
        self.bias = self.add_weight([len(self.local_classes)], "zeros", name="bias", autocast=False)
        self.built = True

    def _draw_glorot_uniform(self, features: int, seed: int) -> NDArray[np.float32]:
        """Draw the kernel's initial rows for the local classes.

        Each fixed block of classes has its own generator, and a worker draws the blocks that
        overlap its slice. So a class gets the same weights however the classes are split.
        """
        start = self.local_classes.start
        stop = self.local_classes.stop
        rows = np.empty((stop - start, features), np.float32)
        for block_start in range(start - start % _CLASSES_PER_DRAW, stop, _CLASSES_PER_DRAW):
            generator = np.random.default_rng([seed, block_start])
            block = generator.random((_CLASSES_PER_DRAW, features), np.float32)
            # The classes from `low` to `high` are both in this block and local.
            low = max(block_start, start)
            high = min(block_start + _CLASSES_PER_DRAW, stop)
            rows[low - start : high - start] = block[low - block_start : high - block_start]
        # From [0, 1) to Glorot's range, [-limit, limit).
        limit = math.sqrt(6 / (features + self.classes))
        rows -= 0.5
        rows *= 2 * limit
        return rows

    def compute_logits(self, features: tf.Tensor) -> tf.Tensor:
        """Return the local classes' logits in float32. The product is in the features' type."""
        kernel = tf.cast(self.kernel.value, features.dtype)
        product = tf.matmul(features, kernel, transpose_b=True)
        return tf.cast(product, tf.float32) + self.bias

    def call(self, features: tf.Tensor, labels: Any) -> tf.Tensor:
        """Return the mean loss: of the global batch under `split`, and otherwise of the local one.

        After mixup or CutMix, `labels` is a tuple: first labels, second labels, and the weights
        of the second ones.
        """
        if self.is_split:
            features = self._gather_features(features)
        logits = self.compute_logits(features)
        label_parts = labels if isinstance(labels, tuple | list) else [labels]
        first_labels, *mixing = label_parts  # `mixing` is empty without mixup or CutMix
        losses = self._compute_training_losses(logits, first_labels)
        if mixing:
            second_labels, second_weights = mixing
            second_weights = tf.cast(second_weights, tf.float32)
            if self.is_split:
                second_weights = self.cluster.gather(second_weights)
            second_losses = self._compute_training_losses(logits, second_labels)
            # The same as (1 - weight) * first loss + weight * second loss.
            losses += second_weights * (second_losses - losses)
        return tf.reduce_mean(losses)

    def _compute_training_losses(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        """Return each example's cross-entropy, with label smoothing."""
        if self.is_split:
            return self._compute_split_losses(logits, labels, self.smoothing)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        if not self.smoothing:
            return losses
        # The cross-entropy against a target that is spread evenly over all classes.
        uniform_losses = tf.reduce_logsumexp(logits, 1) - tf.reduce_mean(logits, 1)
        return losses + self.smoothing * (uniform_losses - losses)

    def compute_top_k_and_losses(self, features: tf.Tensor, labels: tf.Tensor, k: int = 5) -> Any:
        """Return each local example's `k` best classes, and its loss without smoothing.

        Under `split`, each worker offers its `k` best local classes and the best of all those
        win. The workers' batches must then be of one size.
        """
        k = min(k, self.classes)
        if not self.is_split:
            logits = self.compute_logits(features)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            return tf.math.top_k(logits, k).indices, losses

        logits = self.compute_logits(self._gather_features(features))
        # A worker may have fewer than k classes.
        padded_logits = tf.pad(logits, [(0, 0), (0, k)], constant_values=-math.inf)
        local_best = tf.math.top_k(padded_logits, k)
        local_best_classes = tf.cast(local_best.indices, tf.int64) + self.local_classes.start
        candidate_logits = self._gather_columns(local_best.values)
        candidate_classes = self._gather_columns(local_best_classes)
        winners = tf.math.top_k(candidate_logits, k).indices
        top_classes = tf.gather(candidate_classes, winners, batch_dims=1)
        losses = self._compute_split_losses(logits, labels)
        return self._take_local_batch(top_classes), self._take_local_batch(losses)

    def _gather_columns(self, matrix: tf.Tensor) -> tf.Tensor:
        """Return all workers' matrices side by side."""
        return tf.transpose(self.cluster.gather(tf.transpose(matrix)))

    def _take_local_batch(self, global_batch: tf.Tensor) -> tf.Tensor:
        """Return this worker's examples out of those of all workers.

        It slices and does not call `tf.split`, which has no GPU kernel for int64.
        """
        batch_size = tf.shape(global_batch)[0] // self.cluster.worker_num
        start = batch_size * self.cluster.worker_index
        return global_batch[start : start + batch_size]

    def _gather_features(self, features: tf.Tensor) -> tf.Tensor:
        """Return the features of all workers' batches, joined.

        In the backward pass, the gradients that all workers have computed for them are summed, and
        each worker takes the rows of its own batch.
        """

        @tf.custom_gradient
        def gather(local_features: tf.Tensor) -> Any:
            dtype = local_features.dtype

            def backward(gradient: tf.Tensor) -> tf.Tensor:
                total = self.cluster.sum(tf.cast(gradient, tf.float32))
                # The loss is a mean over all workers, and their gradients will be averaged again.
                total *= self.cluster.worker_num
                return tf.cast(self._take_local_batch(total), dtype)

            if dtype == tf.bfloat16:  # the ring collectives have no kernel for it
                local_features = tf.cast(local_features, tf.float32)
            return tf.cast(self.cluster.gather(local_features), dtype), backward

        return gather(features)

    def _compute_split_losses(
        self, logits: tf.Tensor, local_labels: tf.Tensor, smoothing: float = 0.0
    ) -> tf.Tensor:
        """Return the global batch's cross-entropies, from each worker's slice of the logits.

        With z = logits - max(logits), a loss is log(sum(exp(z))) - sum(z * targets). The maximum
        and the two sums are reduced over the workers: three numbers an example, and no logits.
        """
        labels = self.cluster.gather(tf.cast(local_labels, tf.int64))
        are_labels_valid = tf.reduce_all((labels >= 0) & (labels < self.classes))
        # The row is all zeros where the label is another worker's class.
        targets = tf.one_hot(labels - self.local_classes.start, len(self.local_classes))
        if smoothing:
            targets = (1 - smoothing) * targets + smoothing / self.classes

        @tf.custom_gradient
        def cross_entropy(logits: tf.Tensor) -> Any:
            shifted = logits - self.cluster.max(tf.reduce_max(logits, 1, keepdims=True))
            exponentials = tf.exp(shifted)
            # [2, examples, 1]: both sums over the local classes, so that one collective adds both.
            local_sums = tf.reduce_sum([exponentials, shifted * targets], 2, keepdims=True)
            exponential_sum, target_logit = tf.unstack(self.cluster.sum(local_sums), 2)

            def backward(gradient: tf.Tensor) -> tf.Tensor:
                return (exponentials / exponential_sum - targets) * gradient[:, None]

            losses = tf.math.log(exponential_sum) - target_logit
            return losses[:, 0], backward

        label_check = tf.Assert(are_labels_valid, ["a label is not one of the classes"])
        with tf.control_dependencies([label_check]):
            return cross_entropy(tf.identity(logits))
