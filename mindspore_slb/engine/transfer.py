"""A training's first epoch under --pretrained, which takes no gradient steps.

A float network gets its classifier from a linear probe. A low-bit one is fitted to the float one,
layer by layer, and its search starts there.
"""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from mindspore import Tensor, nn
from numpy.typing import NDArray

from common import watchdog
from common.data import order
from common.data.order import Sample
from common.images.tuning import linear_probe
from common.logging import Log
from mindspore_slb.config import FLOAT, Config
from mindspore_slb.dataloading import loader
from mindspore_slb.distributed.process_group import ProcessGroup, flatten_arrays, unflatten_arrays
from mindspore_slb.engine.evaluation import Evaluator
from mindspore_slb.engine.training import Training
from mindspore_slb.modeling import layerwise, slb
from mindspore_slb.modeling.layers import ActivationQuantiser
from mindspore_slb.modeling.parameters import assign, find_cells
from mindspore_slb.packed.structure import Arrays

# The limits of the training crops that the layers are fitted to, for time and memory.
_MAX_CROPS = 512
_MAX_PIXELS = 512 * 160 * 160
_CROPS_PER_BATCH = 8
_SHARE_FOR_ROUNDING = 0.25  # of the crops; plain rounding needs them only for statistics


class _FeatureNetwork(nn.Cell):
    """A ResNet without its classifier."""

    def __init__(self, network: Any) -> None:
        super().__init__(auto_prefix=False)
        self.network = network

    def construct(self, images: Tensor) -> Any:
        last_stage = self.network.run_stages(images)[-1]
        return self.network.mean(last_stage, (2, 3))  # over height and width


def build_feature_extractor(
    config: Config, group: ProcessGroup, weights: Arrays
) -> linear_probe.FeatureExtractor:
    """Return a function that yields the float network's pooled features of a split's images."""
    evaluator = Evaluator(replace(config, quant_type=FLOAT), weights)
    evaluator.network = _FeatureNetwork(evaluator.network)
    return lambda split: evaluator.compute_outputs(split, group)


def fit_classifier(training: Training) -> dict[str, float]:
    """Give the network the classifier of a linear probe, and return its training scores.

    The probe is a linear classifier that is fitted to the network's features, which stay fixed.
    `end_point` is the network's last layer.
    """
    config = training.config
    network = training.network
    extractor = build_feature_extractor(config, training.group, slb.hard_weights(network))
    epoch = training.progress.next_epoch
    probe = linear_probe.fit_to_data(config, training.group, training.data, extractor, epoch)
    assign(network.end_point.weight, probe.weight)
    assign(network.end_point.bias, probe.bias)
    return probe.scores


def fit_levels(training: Training, log: Log) -> dict[str, dict[str, float]]:
    """Fit low-bit weights to the float network, and start the search at them.

    It returns validation scores to compare the result with: under "float" those of the float
    network, and under "rounded" those of its weights rounded to the nearest level.
    """
    config = training.config
    crops = _load_crops(training)
    baselines = {}
    if len(training.data.val):
        baselines = _score_baselines(training, crops, log)
    log.info(
        f"Fitting {config.bits}-bit weights to the float network's outputs on {len(crops)} crops"
    )
    weights = _convert_on_main_rank(training, layerwise.fit, crops)
    slb.start_search_at(training.network, weights)
    if config.has_a8:  # the activations are rounded to 8 bits
        _measure_activation_ranges(training.network, crops[: config.batch_size])
    return baselines


def _load_crops(training: Training) -> NDArray[Any]:
    """Return the normalised training crops that the layers are fitted to, [crops, 3, side, side].

    They are the first that a run on one rank would draw, so the number of ranks does not matter.
    """
    config = training.config
    split = training.data.train

    def sample_batches() -> Iterator[list[Sample]]:
        replicas = 1
        rank = 0
        rank_count = 1
        for epoch in itertools.count():  # a small split takes several
            yield from order.draw_training_batches(
                len(split), _CROPS_PER_BATCH, replicas, config.seed, epoch, rank, rank_count
            )

    crop_count = min(_MAX_CROPS, _MAX_PIXELS // config.image_size**2)
    batch_count = max(1, crop_count // _CROPS_PER_BATCH)
    batches = list(itertools.islice(sample_batches(), batch_count))
    return np.concatenate([pixels for _, pixels in loader.load_batches(config, split, batches)])


def _score_baselines(
    training: Training, crops: NDArray[Any], log: Log
) -> dict[str, dict[str, float]]:
    """Return the validation scores of the float network, and of its weights rounded plainly."""
    log.info("Scoring the float network and plain rounding, to compare with")
    fewer_crops = crops[: int(len(crops) * _SHARE_FOR_ROUNDING)]
    rounded_weights = _convert_on_main_rank(training, layerwise.round_plainly, fewer_crops)
    evaluator = Evaluator(replace(training.config, quant_type=FLOAT), training.float_weights)
    scores = {}
    for name, weights in (("float", training.float_weights), ("rounded", rounded_weights)):
        evaluator.load(weights)
        scores[name] = evaluator.score(training.data.val, training.group, log).scores()
    return scores


def _convert_on_main_rank(
    training: Training, convert: Callable[[Arrays, NDArray[Any], int], Arrays], crops: NDArray[Any]
) -> Arrays:
    """Convert the float weights to low-bit ones on the main rank, and return those on every rank.

    Another machine's BLAS might round differently, and the ranks must start alike. The broadcast is
    a sum to which the other ranks add zeros.

    `convert` takes the float weights, the crops and the number of bits.
    """
    group = training.group
    with watchdog.suspend_timeout():
        if group.is_main:
            weights = convert(training.float_weights, crops, training.config.bits)
        else:
            weights = {
                name: np.zeros_like(values) for name, values in training.float_weights.items()
            }
    group.barrier()
    weights = {name: weights[name] for name in sorted(weights)}  # the same order on all ranks
    return unflatten_arrays(group.all_reduce_sum(flatten_arrays(weights)), like=weights)


def _measure_activation_ranges(network: Any, crops: NDArray[Any]) -> None:
    """Set the ranges of the 8-bit activations to those that one batch of crops reaches.

    Only the quantisers are in training mode, so batch normalisation's statistics do not change.
    """
    slb.quantise_activations(network)
    network.set_train(False)
    for quantiser in find_cells(network, ActivationQuantiser):
        quantiser.set_train()
    network(Tensor(crops))
