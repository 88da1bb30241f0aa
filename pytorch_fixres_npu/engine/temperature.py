"""--fit-temperature: one factor on the logits, so that the probabilities can be trusted.

This is temperature scaling (Guo et al., 2017). It changes no image's most likely class.
"""

import numpy as np
import torch

from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.engine import evaluation
from pytorch_fixres_npu.engine.trainer import Trainer
from pytorch_fixres_npu.modeling import calibration, networks


def _collect_logits(trainer: Trainer, split: Split, log: Log) -> np.ndarray:
    """Return the logits of all the split's images, on every rank."""
    config = trainer.config
    group = trainer.group
    network = trainer.network
    table = np.zeros((len(split), networks.count_classes(config.model, network)))
    loader = Loader(config, group, split)
    for items, logits in evaluation.compute_logits(config, group, network, loader, log):
        table[items] = logits
    return group.all_reduce_sum(table)  # the rows of other ranks are zero here


def fit(trainer: Trainer, held_out: Split | None, log: Log) -> None:
    """Fit the factor to images that the network has not learnt, and scale its classifier by it.

    The checkpoint and the export then need no step of their own for it.
    """
    if not held_out:
        log.info("Too few images could be held out, so the probabilities are not calibrated.")
        return
    logits = _collect_logits(trainer, held_out, log)
    targets = held_out.targets(logits.shape[1])
    scale = calibration.fit_scaling(logits, targets, multi_label=False).scale
    with torch.no_grad():
        for classifier in networks.get_classifiers(trainer.config.model, trainer.network):
            for parameter in classifier.parameters():
                parameter.mul_(scale)
    log.info(f"Calibrated on {len(held_out)} held-out images: the temperature is {1 / scale:.2f}.")
