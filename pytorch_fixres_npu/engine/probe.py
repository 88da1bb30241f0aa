"""An epoch that fits the classifier alone, to features that are computed once."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from common.data import order
from common.images.splits import Split
from common.images.tuning import linear_probe
from common.logging import Log
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.engine.trainer import Trainer


def fit_classifier(trainer: Trainer, train: Split, epoch: int, log: Log) -> dict[str, float]:
    """Fit it under the test transform, in float32 as evaluation is. Returns its training scores."""
    config, group, network = trainer.config, trainer.group, trainer.network.eval()
    normalise, fc = Augment(group.device.layout).to(group.device.place), network.fc

    def features_of(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        plan = order.evaluation_batches(len(split), config.batch_size, group.rank, group.size)
        seen: list[torch.Tensor] = []
        with fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            for batch in Loader(config, group, split).batches(plan):
                network(normalise(batch.pixels))
                log.advance(len(batch.items) * group.size)
                yield batch.items.tolist(), seen.pop().cpu().numpy()

    shape, is_final = fc.weight.shape, epoch + 1 == config.epochs
    with torch.no_grad():
        probe = linear_probe.fit_to_split(config, group, train, shape, features_of, is_final)
        fc.weight.copy_(torch.from_numpy(probe.weight))
        fc.bias.copy_(torch.from_numpy(probe.bias))
    return probe.scores
