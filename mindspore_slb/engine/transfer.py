"""A training's first epoch under --pretrained, which takes no gradient steps.

A float network gets its classifier from a linear probe. A low-bit one is fitted to the float one.
"""

import itertools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from numpy.typing import NDArray

from common import watchdog
from common.data import order
from common.images.tuning import linear_probe
from common.logging import Log
from mindspore_slb.config import FLOAT, QUANT_TYPES, Config
from mindspore_slb.dataloading import loader
from mindspore_slb.distributed.process_group import ProcessGroup
from mindspore_slb.engine.checkpointing import Run
from mindspore_slb.engine.evaluation import Classifier
from mindspore_slb.modeling import layerwise, resnet, slb
from mindspore_slb.modeling.layers import ActivationQuantiser
from mindspore_slb.modeling.quant_types import Arrays

Scores = dict[str, dict[str, float]]

_CROPS, _PIXELS = 512, 512 * 160 * 160  # the limits of what the layers are fitted to
_SHARE_FOR_STATISTICS = 4


class _Features(nn.Cell):
    def __init__(self, network: Any) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, images: Tensor) -> Any:
        return self.network.mean(self.network.stages(images)[-1], (2, 3))


def extractor(
    config: Config, group: ProcessGroup, weights: Arrays
) -> linear_probe.FeatureExtractor:
    classifier = Classifier(replace(config, quant_type=FLOAT), weights)
    classifier.network = _Features(classifier.network)
    return lambda split: classifier.logits(split, group)


def fit_classifier(run: Run) -> dict[str, float]:
    features_of = extractor(run.config, run.group, slb.hard_weights(run.network))
    epoch = run.progress.next_epoch
    probe = linear_probe.fit_to_data(run.config, run.group, run.data, features_of, epoch)
    slb.assign(run.network.end_point.weight, probe.weight)
    slb.assign(run.network.end_point.bias, probe.bias)
    return probe.scores


def _crops(run: Run) -> NDArray[Any]:
    """Return training crops that are the same at any number of ranks."""
    config, train = run.config, run.data.train
    count = max(8, min(_CROPS, _PIXELS // config.image_size**2))
    epochs = (order.training_batches(len(train), 8, 1, config.seed, e, 0, 1) for e in range(count))
    plan = list(itertools.islice(itertools.chain.from_iterable(epochs), count // 8))
    return np.concatenate([pixels for _, pixels in loader.images(config, train, plan)])


def _from_main_rank(run: Run, compute: Callable[[], Arrays]) -> Arrays:
    """Another machine's BLAS might round differently, and the ranks must start alike."""
    with watchdog.suspend_timeout():
        own = compute() if run.group.is_main else {n: 0 * a for n, a in run.teacher.items()}
    run.group.barrier()
    names = sorted(own)
    joined = run.group.all_reduce_sum(np.concatenate([own[name].ravel() for name in names]))
    parts = np.split(joined.astype(np.float32), np.cumsum([own[n].size for n in names])[:-1])
    return {name: part.reshape(own[name].shape) for name, part in zip(names, parts, strict=True)}


def fit_levels(run: Run, log: Log) -> Scores:
    """Start the search, and return the scores of the float network and of plain rounding."""
    bits, crops, scores = QUANT_TYPES[run.config.quant_type].bits, _crops(run), {}
    if len(run.data.val):
        log.info("Scoring the float network and plain rounding, to compare with")
        few = crops[: len(crops) // _SHARE_FOR_STATISTICS]
        rounded = _from_main_rank(run, lambda: layerwise.round_plainly(run.teacher, few, bits))
        plain = Classifier(replace(run.config, quant_type=FLOAT), run.teacher)
        for name, weights in (("float", run.teacher), ("rounded", rounded)):
            resnet.load(plain.network, weights)
            scores[name] = plain.score(run.data.val, run.group, log).scores()
    log.info(f"Fitting {bits}-bit weights to the float network's outputs on {len(crops)} crops")
    slb.start_search_at(
        run.network, _from_main_rank(run, lambda: layerwise.fit(run.teacher, crops, bits))
    )
    if QUANT_TYPES[run.config.quant_type].activations:
        _measure_ranges(run.network, crops[: run.config.batch_size])
    return scores


def _measure_ranges(network: Any, crops: NDArray[Any]) -> None:
    """Start A8 at the ranges of one batch, as a training step would."""
    slb.quantise_activations(network)
    network.set_train(False)
    for quantiser in slb.cells_of(network, ActivationQuantiser):
        quantiser.set_train()
    network(Tensor(crops))
