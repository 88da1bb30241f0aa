"""The linear probe: fitting the classifier alone, to features that are computed once."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from common.checkpoints import Checkpoint
from common.images.splits import Split
from common.images.tuning import linear_probe
from common.logging import Log
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.deploy import torchvision_weights, weight_loader
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine.training import Training
from tensorflow_epl_resnet.modeling import resnet
from tensorflow_epl_resnet.parallel import shards


def fit_classifier(training: Training, epoch: int, log: Log) -> dict[str, float]:
    """Fit the classifier to the backbone's features, and return its training scores.

    The features are of the training images under the test transform. If the classifier is split,
    each worker takes the rows of its own classes.
    """
    config = training.config
    group = training.group
    extractor = _make_extractor(config, group, training.trainer.model, log)
    probe = linear_probe.fit_to_data(config, group, training.data, extractor, epoch)
    classifier = training.trainer.loss  # one layer holds its weights and computes the loss
    classifier.kernel.assign(probe.weight[classifier.local_classes])
    classifier.bias.assign(probe.bias[classifier.local_classes])
    return probe.scores


def make_extractor_from_weights(
    config: Config, group: ProcessGroup, weights: Checkpoint | torchvision_weights.StateDict | None
) -> linear_probe.FeatureExtractor:
    """Return the feature extractor of a new backbone with these weights, before any training."""
    backbone = resnet.create_float32_backbone(config)
    if isinstance(weights, Checkpoint):
        shards.restore(weight_loader.get_prefix(weights), shards.collect_weight_entries(backbone))
    elif weights:
        torchvision_weights.load(backbone, weights)
    return _make_extractor(config, group, backbone, Log(active=group.is_main))


def _make_extractor(
    config: Config, group: ProcessGroup, backbone: resnet.Backbone, log: Log
) -> linear_probe.FeatureExtractor:
    """Return a function that computes the backbone's features of a split's images.

    For each of this worker's batches, it yields the images' indices and their features.
    """
    traced_backbone = tf.function(backbone, autograph=False)

    def extract_features(split: Split) -> Iterator[tuple[list[int], Any]]:
        with log.progress("features", len(split)):
            for batch in loader.load_evaluation_batches(config, group, split):
                log.advance(len(batch.indices) * group.size)
                features = traced_backbone(batch.pixels).numpy()
                yield batch.indices, features[: len(batch.indices)]  # without the batch's padding

    return extract_features
