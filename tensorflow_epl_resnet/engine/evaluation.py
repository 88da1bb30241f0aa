"""Evaluating a network on the validation images, each once, also with a split classifier."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.logging import Log
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine.training import DivergedError
from tensorflow_epl_resnet.modeling import resnet

_TOP_K = 5


class BatchResult(NamedTuple):
    top_classes: tf.Tensor  # each image's five best, or all if there are fewer; the best first
    losses: tf.Tensor
    confidences: tf.Tensor  # the probability of each image's best class


EvaluationStep = Callable[[tf.Tensor, tf.Tensor], BatchResult]  # takes images and labels


def make_network_step(backbone: resnet.Backbone, classifier: parallel.Classifier) -> EvaluationStep:
    """Return the function that scores a batch with a backbone and its classifier.

    It also works if the classifier's classes are split between the workers.
    """

    def step(images: tf.Tensor, labels: tf.Tensor) -> BatchResult:
        features = backbone(images)
        top_classes, losses = classifier.compute_top_k_and_losses(features, labels, _TOP_K)
        # With logits that are NaN, an index beyond the classes can come first.
        predicted = tf.minimum(top_classes[:, 0], classifier.classes - 1)
        # No worker holds all of a split classifier's logits, so there is no softmax to read. With
        # the predicted class as the label, the loss is -log of that class's probability.
        _, losses_of_predicted = classifier.compute_top_k_and_losses(features, predicted, k=1)
        return BatchResult(top_classes, losses, confidences=tf.exp(-losses_of_predicted))

    traced_step: EvaluationStep = tf.function(step, autograph=False)
    return traced_step


def make_logits_step(compute_logits: Callable[[tf.Tensor], tf.Tensor]) -> EvaluationStep:
    """Return the step for a network that gives the logits of all classes, such as an export."""

    def step(images: tf.Tensor, labels: tf.Tensor) -> BatchResult:
        logits = compute_logits(images)
        return BatchResult(
            top_classes=tf.math.top_k(logits, min(_TOP_K, logits.shape[1])).indices,
            losses=tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits),
            confidences=tf.reduce_max(tf.nn.softmax(logits), 1),
        )

    return step


def evaluate(
    config: Config, group: ProcessGroup, step: EvaluationStep, split: Split, log: Log
) -> ClassificationMetrics:
    """Score each worker's share of a split, and return the metrics of the whole on every worker."""
    metrics = ClassificationMetrics(split.labels)
    with log.progress("evaluating", len(split)):
        for batch in loader.load_evaluation_batches(config, group, split):
            result = step(batch.pixels, batch.labels)
            image_count = len(batch.indices)
            if image_count == 0:  # all is padding, which this worker ran for the others' sake
                continue
            top_classes, losses, confidences = (values.numpy()[:image_count] for values in result)
            if not np.isfinite(losses).all():
                raise DivergedError("the network's outputs are not finite")
            scores = metrics.add_ranked(batch.indices, top_classes, losses, confidences)
            log.advance(image_count * group.size, scores["loss"])
    # Each worker has filled in only its own images' results, so the sum holds those of all.
    metrics.table = group.all_reduce_sum(metrics.table)
    return metrics


class TrainerEvaluator:
    """Evaluates a trainer's current weights in float32.

    Under mixed precision (AMP) the trainer's backbone computes in 16 bits, so its weights are first
    copied into a second backbone.
    """

    def __init__(
        self, config: Config, group: ProcessGroup, trainer: parallel.Trainer, log: Log
    ) -> None:
        self._config = config
        self._group = group
        self._log = log
        self._trained_backbone = trainer.model
        self._backbone = trainer.model
        if config.amp_level:
            self._backbone = resnet.create_float32_backbone(config)
        classifier = trainer.loss  # one layer holds its weights and computes the loss
        self._step = make_network_step(self._backbone, classifier)

    def evaluate(self, split: Split) -> ClassificationMetrics:
        """Return the metrics of the trainer's current weights on a split."""
        if self._backbone is not self._trained_backbone:
            self._backbone.set_weights(self._trained_backbone.get_weights())
        return evaluate(self._config, self._group, self._step, split, self._log)
