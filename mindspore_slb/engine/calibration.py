"""BN calibration: the statistics of the hard weights, measured on the training set."""

from functools import cached_property
from typing import Any

from mindspore import Tensor, nn

from mindspore_slb.dataloading import loader
from mindspore_slb.engine.checkpointing import Run
from mindspore_slb.modeling import resnet, slb
from mindspore_slb.modeling.quant_types import Arrays


def is_bn_statistic(name: str) -> bool:
    return name.endswith(("moving_mean", "moving_variance"))


class Calibrator:
    """Recomputes BN's statistics on a copy of the network, so the trained one keeps its mode."""

    def __init__(self, run: Run) -> None:
        self.run = run

    @cached_property
    def network(self) -> Any:
        # With no momentum, the stored statistics are those of the last batch.
        network = resnet.for_inference(
            self.run.config, slb.hard_weights(self.run.network), bn_momentum=0.0
        )
        pairs = zip(
            *(slb.cells_of(n, nn.BatchNorm2d) for n in (network, self.run.network)), strict=True
        )
        for norm, trained in pairs:  # frozen stages keep theirs
            norm.use_batch_statistics = trained.use_batch_statistics is not False
        return network

    def measure(self, weights: Arrays, epoch: int) -> Arrays:
        """Return BN's statistics, averaged over an epoch's batches on all ranks."""
        config, group, train = self.run.config, self.run.group, self.run.data.finetune_split
        resnet.load(self.network, weights)
        statistics = [p for p in self.network.get_parameters() if is_bn_statistic(p.name)]
        plan = list(loader.training_plan(config, group, len(train), range(epoch, epoch + 1))())
        totals: dict[str, Any] = {parameter.name: 0 for parameter in statistics}
        for _, pixels in loader.images(config, train, plan):
            self.network(Tensor(pixels))
            for parameter in statistics:
                totals[parameter.name] += parameter.asnumpy().astype("f8") / len(plan)
        return group.mean(totals)
