"""Evaluating a network on the images of a split, each exactly once."""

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
from mindspore_slb.modeling import networks
from mindspore_slb.modeling.parameters import load_parameters
from mindspore_slb.packed.structure import Arrays

_MAX_LOGIT = 1e30  # keeps the loss of an overflowed network finite


class Evaluator:
    """A network for inference. It is compiled once, and `load` gives it other weights.

    Outputs that are not finite are an error, unless the caller says that they `may_overflow`. That
    happens early in a search: batch normalisation's statistics then come from the soft weights of
    training, which are far smaller than the low-bit weights that are scored.
    """

    def __init__(self, config: Config, weights: Arrays) -> None:
        self.config = config
        self.network = networks.build_for_inference(config, weights)

    def load(self, weights: Arrays) -> None:
        load_parameters(self.network, weights)

    def compute_outputs(
        self, split: Split, group: ProcessGroup, *, may_overflow: bool = False
    ) -> Iterator[tuple[list[int], NDArray[Any]]]:
        """Yield, for each batch of this rank's share, the images' indices and their outputs."""
        batch_size = min(self.config.batch_size, len(split))
        batches = order.list_evaluation_batches(len(split), batch_size, group.rank, group.size)
        for indices, pixels in loader.load_batches(self.config, split, batches):
            # A shorter batch is padded, or the network would be compiled anew.
            missing = batch_size - len(indices)
            padded = np.pad(pixels, [(0, missing), (0, 0), (0, 0), (0, 0)])
            outputs = self.network(Tensor(padded)).asnumpy()[: len(indices)]
            if not may_overflow and not np.isfinite(outputs).all():
                raise RunError(
                    "the network's outputs are not finite. Its training has diverged (lower "
                    "--lr), or its search had not ended (take a later checkpoint)."
                )
            yield indices, np.nan_to_num(outputs).astype(np.float64).clip(-_MAX_LOGIT, _MAX_LOGIT)

    def score(
        self, split: Split, group: ProcessGroup, log: Log, *, may_overflow: bool = False
    ) -> ClassificationMetrics:
        """Return the metrics of the whole split. Every rank must call it."""
        metrics = ClassificationMetrics(split.labels)
        with log.progress("evaluating", len(split)):
            for indices, logits in self.compute_outputs(split, group, may_overflow=may_overflow):
                batch_scores = metrics.add(indices, logits)
                log.advance(len(indices) * group.size, batch_scores["loss"])
        # Each rank has filled in only its own images' results, so the sum holds those of all.
        metrics.table = group.all_reduce_sum(metrics.table)
        return metrics
