"""An epoch that fits the classifier alone, to features that are computed once."""

from collections.abc import Iterator
from typing import Any

from numpy.typing import NDArray

from common.data import order
from common.images.splits import Split
from common.images.tuning import linear_probe
from common.logging import Log
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.engine import evaluation
from paddle_resnet.engine.program import Program


def fit_classifier(trainer: Program, loader: Loader, train: Split, log: Log) -> dict[str, float]:
    """Fit it under the test transform, and return its training scores."""
    config, group, fc = trainer.config, trainer.group, trainer.network.fc
    features = evaluation.frozen(config, group, trainer.network, features=True)

    def features_of(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        plan = order.evaluation_batches(len(split), config.batch_size, group.rank, group.size)
        for batch in loader.batches(split, plan):
            log.advance(len(batch.items) * group.size)
            yield batch.items, features(batch.images)

    inputs, classes = fc.weight.shape
    shape, is_final = (classes, inputs), config.epochs == 1
    probe = linear_probe.fit_to_split(config, group, train, shape, features_of, is_final)
    for parameter, values in ((fc.weight, probe.weight.T.copy()), (fc.bias, probe.bias)):
        parameter.set_value(values.astype(parameter.numpy().dtype))
    return probe.scores
