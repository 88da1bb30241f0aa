"""Evaluating a network on the validation images, each once, also with a split classifier."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.logging import Log
from tensorflow_epl_resnet import parallel
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import checkpointing
from tensorflow_epl_resnet.modeling import resnet

# From images and labels to the best classes, the losses and, optionally, the confidences.
Rank = Callable[[tf.Tensor, tf.Tensor], Any]


def ranking_function(
    backbone: resnet.Backbone, classifier: parallel.Classifier, with_confidence: bool = False
) -> Rank:
    def rank(images: tf.Tensor, labels: tf.Tensor) -> Any:
        features = backbone(images)
        best, losses = classifier.best_and_losses(features, labels)
        if not with_confidence:
            return best, losses
        # No worker holds all of a split classifier's logits, but a loss gives a probability.
        guesses = tf.minimum(best[:, 0], classifier.classes - 1)  # NaN logits can rank the padding
        return best, losses, tf.exp(-classifier.best_and_losses(features, guesses, 1)[1])

    compiled: Rank = tf.function(rank, autograph=False)
    return compiled


def of_trainer(
    config: Config, trainer: parallel.Trainer, with_confidence: bool = False
) -> Callable[[], Rank]:
    """Return a function that gives the evaluation step for the trainer's current weights."""
    backbone = resnet.in_float32(config) if config.amp_level else trainer.model
    rank = ranking_function(backbone, trainer.loss, with_confidence)

    def current() -> Rank:
        if backbone is not trainer.model:
            backbone.set_weights(trainer.model.get_weights())
        return rank

    return current


def evaluate(
    config: Config, group: ProcessGroup, rank: Rank, val: Split, log: Log
) -> ClassificationMetrics:
    meter = ClassificationMetrics(val.labels)
    with log.progress("evaluating", len(val)):
        for items, pixels, labels in loader.padded_batches(config, group, val):
            best, losses, *sure = (part.numpy()[: len(items)] for part in rank(pixels, labels))
            if not np.isfinite(losses).all():
                raise checkpointing.diverged("the network's outputs are")
            if items:
                scores = meter.add_ranked(items, best, losses, *sure)
                log.advance(len(items) * group.size, scores["loss"])
    meter.table = group.all_reduce_sum(meter.table)
    return meter
