"""Evaluating a network on the validation images, each exactly once."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from mindspore import Tensor
from numpy.typing import NDArray

from common.data import order
from common.errors import RunError
from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.logging import Log
from mindspore_slb.config import Config
from mindspore_slb.dataloading import loader
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.modeling import resnet
from mindspore_slb.modeling.quant_types import Arrays


class Classifier:
    def __init__(self, config: Config, weights: Arrays) -> None:
        self.config, self.network = config, resnet.for_inference(config, weights)

    def logits(
        self, split: Split, group: ProcessGroup, may_overflow: bool = False
    ) -> Iterator[tuple[list[int], NDArray[Any]]]:
        """This rank's share, batch by batch.

        Early hard weights `may_overflow`: BN has only seen the soft ones, which are far smaller.
        """
        size = min(self.config.batch_size, len(split))
        plan = order.evaluation_batches(len(split), size, group.rank, group.size)
        for items, pixels in loader.images(self.config, split, plan):
            # A shorter batch would be compiled anew.
            filled = np.pad(pixels, [(0, size - len(items)), (0, 0), (0, 0), (0, 0)])
            logits = self.network(Tensor(filled)).asnumpy()[: len(items)]
            if not (may_overflow or np.isfinite(logits).all()):
                raise RunError(
                    "the network's outputs are not finite. Its training has diverged (lower "
                    "--lr), or its search had not ended (take a later checkpoint)."
                )
            yield items, np.nan_to_num(logits).astype(np.float64).clip(-1e30, 1e30)

    def score(
        self, val: Split, group: ProcessGroup, log: Log, may_overflow: bool = False
    ) -> ClassificationMetrics:
        meter = ClassificationMetrics(val.labels)
        with log.progress("evaluating", len(val)):
            for items, logits in self.logits(val, group, may_overflow):
                log.advance(len(items) * group.size, meter.add(items, logits)["loss"])
        meter.table = group.all_reduce_sum(meter.table)
        return meter
