"""An epoch that fits the classifier alone, to features that are computed once."""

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
from paddle_resnet.engine.program import Program
from paddle_resnet.modeling.resnet import ResNet


def extractor(
    config: Config, group: ProcessGroup, network: ResNet, loader: Loader, log: Log
) -> linear_probe.FeatureExtractor:
    features = cache(lambda: evaluation.frozen(config, group, network, features=True))

    def features_of(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        plan = order.evaluation_batches(len(split), config.batch_size, group.rank, group.size)
        with log.progress("features", len(split)):
            for batch in loader.batches(split, plan):
                log.advance(len(batch.items) * group.size)
                yield batch.items, features()(batch.images)

    return features_of


def fit_classifier(
    trainer: Program, loader: Loader, data: ImageData, epoch: int, log: Log
) -> dict[str, float]:
    """Fit it under the test transform, and return its training scores."""
    config, group, fc = trainer.config, trainer.group, trainer.network.fc
    features_of = extractor(config, group, trainer.network, loader, log)
    probe = linear_probe.fit_to_data(config, group, data, features_of, epoch)
    for parameter, values in ((fc.weight, probe.weight.T.copy()), (fc.bias, probe.bias)):
        parameter.set_value(values.astype(parameter.numpy().dtype))
    return probe.scores
