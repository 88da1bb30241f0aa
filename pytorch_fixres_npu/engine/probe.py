"""An epoch that fits the classifier alone, to features that are computed once."""

from collections.abc import Iterator
from typing import Any

import torch
from numpy.typing import NDArray

from common.data import order
from common.images.splits import ImageData, Split
from common.images.tuning import linear_probe
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.augment import Augment
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine.trainer import Trainer


def extractor(config: Config, group: ProcessGroup, network: Any, log: Log) -> linear_probe.Features:
    """The features are taken under the test transform, in float32 as evaluation is."""
    normalise = Augment(group.device.layout).to(group.device.place)

    @torch.no_grad()
    def features_of(split: Split) -> Iterator[tuple[list[int], NDArray[Any]]]:
        plan = order.evaluation_batches(len(split), config.batch_size, group.rank, group.size)
        seen: list[torch.Tensor] = []
        hook = network.eval().fc.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
        with hook, log.progress("features", len(split)):
            for batch in Loader(config, group, split).batches(plan):
                network(normalise(batch.pixels))
                log.advance(len(batch.items) * group.size)
                yield batch.items.tolist(), seen.pop().cpu().numpy()

    return features_of


@torch.no_grad()
def fit_classifier(trainer: Trainer, data: ImageData, epoch: int, log: Log) -> dict[str, float]:
    """Fit it, and return its training scores."""
    config, group, network = trainer.config, trainer.group, trainer.network
    features_of = extractor(config, group, network, log)
    probe = linear_probe.fit_to_data(config, group, data, features_of, epoch)
    network.fc.weight.copy_(torch.from_numpy(probe.weight))
    network.fc.bias.copy_(torch.from_numpy(probe.bias))
    return probe.scores
