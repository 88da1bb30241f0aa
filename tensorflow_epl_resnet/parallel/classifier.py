"""A dense layer with its softmax loss. Under `split`, each worker has a slice of the classes."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common.errors import UsageError
from tensorflow_epl_resnet.parallel.env import Env

_BLOCK = 256  # classes whose first weights are drawn together


def share(classes: int, index: int, workers: int) -> range:
    return range(classes * index // workers, classes * (index + 1) // workers)


class Classifier(keras.layers.Layer):
    """From features and labels to the mean loss. `kernel` is [own classes, features]."""

    def __init__(
        self,
        features: int,
        classes: int,
        seed: int = 0,
        name: str = "logits",
        smoothing: float = 0.0,
    ) -> None:
        super().__init__(name=name)
        self.smoothing = smoothing  # of the labels, in training
        self.cluster, strategy = Env.get().cluster, Env.get().strategies[-1]
        strategy.was_used = True
        self.is_split = strategy.splits and self.cluster.worker_num > 1
        self.classes, self.own = classes, range(classes)
        if self.is_split:
            if classes < self.cluster.worker_num:
                raise UsageError(
                    f"{self.cluster.worker_num} workers cannot split {classes} classes."
                )
            self.own = share(classes, self.cluster.worker_index, self.cluster.worker_num)
        shape = (len(self.own), features)
        first = self._glorot_uniform(features, seed)
        self.kernel = self.add_weight(shape, lambda *_, **__: first, name="kernel", autocast=False)
        self.bias = self.add_weight(shape[:1], "zeros", name="bias", autocast=False)
        self.built = True

    def _glorot_uniform(self, features: int, seed: int) -> NDArray[np.float32]:
        """Draw initial weights by class, so that they do not depend on the split."""
        start, stop = self.own.start, self.own.stop
        rows = np.empty((stop - start, features), np.float32)
        for first in range(start - start % _BLOCK, stop, _BLOCK):
            block = np.random.default_rng([seed, first]).random((_BLOCK, features), np.float32)
            low, high = max(first, start), min(first + _BLOCK, stop)
            rows[low - start : high - start] = block[low - first : high - first]
        rows -= 0.5
        rows *= 2 * math.sqrt(6 / (features + self.classes))
        return rows

    def logits(self, features: tf.Tensor) -> tf.Tensor:
        """Return the logits of this worker's classes, in the features' type."""
        kernel = tf.cast(self.kernel.value, features.dtype)
        return tf.cast(tf.matmul(features, kernel, transpose_b=True), tf.float32) + self.bias

    def call(self, features: tf.Tensor, labels: Any) -> tf.Tensor:
        """For mixed images, `labels` is a tuple: first labels, second labels and their weights."""
        first, *mixed = labels if isinstance(labels, tuple | list) else [labels]
        logits = self.logits(self._gather(features) if self.is_split else features)
        losses = self._smoothed_losses(logits, first)
        if mixed:
            weights = tf.cast(mixed[1], tf.float32)
            weights = self.cluster.gather(weights) if self.is_split else weights
            losses += weights * (self._smoothed_losses(logits, mixed[0]) - losses)
        return tf.reduce_mean(losses)

    def _smoothed_losses(self, logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        if self.is_split:
            return self._split_losses(logits, labels, self.smoothing)
        losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        if not self.smoothing:
            return losses
        of_all = tf.reduce_logsumexp(logits, 1) - tf.reduce_mean(logits, 1)
        return losses + self.smoothing * (of_all - losses)

    def best_and_losses(self, features: tf.Tensor, labels: tf.Tensor, count: int = 5) -> Any:
        """Each example's best classes and its loss. Under `split`, batches must be of one size."""
        count = min(count, self.classes)
        if not self.is_split:
            logits = self.logits(features)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
            return tf.math.top_k(logits, count).indices, losses
        logits = self.logits(self._gather(features))
        filled = tf.pad(logits, [(0, 0), (0, count)], constant_values=-math.inf)
        values, indices = tf.math.top_k(filled, count)
        values, indices = (
            tf.transpose(self.cluster.gather(tf.transpose(part)))
            for part in (values, tf.cast(indices, tf.int64) + self.own.start)
        )
        best = tf.gather(indices, tf.math.top_k(values, count).indices, batch_dims=1)
        return self._own_part(best), self._own_part(self._split_losses(logits, labels))

    def _own_part(self, gathered: tf.Tensor) -> tf.Tensor:
        size = tf.shape(gathered)[0] // self.cluster.worker_num  # a GPU has no Split for int64
        return gathered[size * self.cluster.worker_index :][:size]

    def _gather(self, features: tf.Tensor) -> tf.Tensor:
        @tf.custom_gradient
        def gather(own: tf.Tensor) -> Any:
            def backward(gradient: tf.Tensor) -> tf.Tensor:
                # The loss is a mean over all workers, and their gradients will be averaged again.
                total = self.cluster.sum(tf.cast(gradient, tf.float32)) * self.cluster.worker_num
                return tf.cast(self._own_part(total), own.dtype)

            # The ring has no kernel for bfloat16.
            wide = tf.cast(own, tf.float32) if own.dtype == tf.bfloat16 else own
            return tf.cast(self.cluster.gather(wide), own.dtype), backward

        return gather(features)

    def _split_losses(
        self, logits: tf.Tensor, own_labels: tf.Tensor, smoothing: float = 0.0
    ) -> tf.Tensor:
        """Return all workers' losses, by exchanging three numbers per example and no logits."""
        labels = self.cluster.gather(tf.cast(own_labels, tf.int64))
        is_known = tf.reduce_all((labels >= 0) & (labels < self.classes))
        targets = tf.one_hot(labels - self.own.start, len(self.own))  # zero for others' classes
        if smoothing:
            targets = (1 - smoothing) * targets + smoothing / self.classes

        @tf.custom_gradient
        def losses(logits: tf.Tensor) -> Any:
            shifted = logits - self.cluster.max(tf.reduce_max(logits, 1, keepdims=True))
            exponentials = tf.exp(shifted)
            own_sums = tf.reduce_sum([exponentials, shifted * targets], 2, keepdims=True)
            total, right = tf.unstack(self.cluster.sum(own_sums), 2)

            def backward(gradient: tf.Tensor) -> tf.Tensor:
                return (exponentials / total - targets) * gradient[:, None]

            return (tf.math.log(total) - right)[:, 0], backward

        with tf.control_dependencies([tf.Assert(is_known, ["a label is not one of the classes"])]):
            return losses(tf.identity(logits))
