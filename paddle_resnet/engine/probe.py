"""The linear probe: an epoch that fits the classifier alone, to features computed once."""

from collections.abc import Iterator
from functools import cache
from typing import Any

from numpy.typing import NDArray

from common.data import order
from common.images.splits import ImageData, Split
from common.images.tuning import linear_probe
from common.logging import Log
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import evaluation
from paddle_resnet.engine.program import Trainer
from paddle_resnet.modeling.resnet import ResNet


def create_extractor(
    config: Config, group: ProcessGroup, network: ResNet, loader: Loader, log: Log
) -> linear_probe.FeatureExtractor:
    """Return a function that yields the indices and the features of this rank's part of a split."""

    @cache  # made at first use, since that can be slow and the features may be known already
    def get_backbone() -> evaluation.Classifier:
        return evaluation.create_classifier(config, group, network, features=True)

    def extract_features(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        samples = order.list_evaluation_batches(
            len(split), config.batch_size, group.rank, group.size
        )
        with log.progress("features", len(split)):
            for batch in loader.load_batches(split, samples):
                log.advance(len(batch.items) * group.size)
                backbone = get_backbone()
                yield batch.items, backbone(batch.images)

    return extract_features


def fit_classifier(
    trainer: Trainer, loader: Loader, data: ImageData, epoch: int, log: Log
) -> dict[str, float]:
    """Fit the network's last layer to the backbone's features, and return its training scores.

    The features are of the training images, cropped as for an evaluation and not augmented.
    """
    extractor = create_extractor(trainer.config, trainer.group, trainer.network, loader, log)
    probe = linear_probe.fit_to_data(trainer.config, trainer.group, data, extractor, epoch)
    layer = trainer.network.fc
    dtype = layer.weight.numpy().dtype
    layer.weight.set_value(probe.weight.T.copy().astype(dtype))  # Paddle has inputs by outputs
    layer.bias.set_value(probe.bias.astype(dtype))
    return probe.scores
