"""Building the ResNet that a config describes: to train, to teach, to run or to export.

`weights` are arrays by parameter name. `end_point` is the classifier, the network's last layer.

The *search* is the training that chooses a level for each low-bit weight.
"""

from typing import Any

import numpy as np
from mindspore import nn, ops

from mindspore_slb.config import FLOAT, Config
from mindspore_slb.modeling import initialisers, slb
from mindspore_slb.modeling.parameters import assign, find_cells, load_parameters
from mindspore_slb.modeling.resnet import BN_DECAY, POOL_PADDING, ResNet
from mindspore_slb.packed.structure import Arrays

_WEIGHTS_STREAM = 2  # joins the seed, so that no other use of it draws the same numbers
_CLASSIFIER_DEVIATION = 0.01


def build_for_training(config: Config, classes: int) -> Any:
    """Create the network with initial weights that depend only on the seed, alike on all ranks."""
    network = ResNet(config.model, classes)
    _initialise_weights(network, config)
    if config.quant_type == FLOAT:
        _freeze_stages(network, config.frozen_stages)
        if config.freeze_bn:
            _freeze_statistics(network)
    # A low-bit convolution trains a score for each level that a weight can take. `draw_scores`
    # gives the scores their first values. For a float network, `apply` changes nothing.
    draw_scores: initialisers.Initialiser = initialisers.draw_normal_scores
    if config.score_init == "conv_init":
        draw_scores = initialisers.CONV_INITIALISERS[config.conv_init]
    algorithm = slb.create_slb(config.quant_type, config.seed, draw_scores, config.search)
    return algorithm.apply(network)


def build_for_inference(config: Config, weights: Arrays, bn_momentum: float = BN_DECAY) -> Any:
    """Create the network in evaluation mode, with convolutions that use `weights` as they are.

    `bn_momentum` matters only to a caller that goes on to measure new batch statistics with it.
    """
    network = ResNet(config.model, len(weights["end_point.bias"]), bn_momentum)
    network = slb.create_slb(config.quant_type).apply_for_inference(network)
    load_parameters(network, weights)
    return network.set_train(False)


def build_teacher(architecture: str, weights: Arrays) -> Any:
    """Create a frozen float network, whose parameters' names do not clash with its student's."""
    network = build_for_inference(Config(model=architecture, quant_type=FLOAT), weights)
    # `stage_ends` has an entry for each stage, so all are frozen.
    _freeze_stages(network, len(network.stage_ends))
    _freeze_statistics(network)
    network.update_parameters_name("teacher.")
    return network


def build_for_export(config: Config, weights: Arrays) -> Any:
    """Create the network for inference, in a form that can be exported for any batch size.

    MindSpore's standard operator replaces our faster padding cell, which reads the batch's size.
    """
    network = build_for_inference(config, weights)
    del network.pad  # MindSpore lets no operator replace a cell
    network.pad = ops.Pad(POOL_PADDING)
    return network


def _initialise_weights(network: ResNet, config: Config) -> None:
    """Draw the weights of the classifier, and then those of the convolutions."""
    random = np.random.default_rng([_WEIGHTS_STREAM, config.seed])
    shape = network.end_point.weight.shape
    if config.dense_init == "TruncatedNormal":
        classifier: Any = initialisers.draw_truncated_normal(random, shape)
    else:
        classifier = random.standard_normal(shape)
    assign(network.end_point.weight, (_CLASSIFIER_DEVIATION * classifier).astype(np.float32))
    draw_kernel = initialisers.CONV_INITIALISERS[config.conv_init]
    for conv in find_cells(network, nn.Conv2d):
        assign(conv.weight, draw_kernel(random, conv.weight.shape))


def _freeze_stages(network: ResNet, stage_count: int) -> None:
    """Fix the weights and statistics of the stem and the first stages. With 0, nothing is fixed."""
    if stage_count == 0:
        return
    # `stage_ends` has the number of blocks up to the end of each stage.
    block_count = network.stage_ends[:stage_count][-1]  # the network may have fewer stages
    for cell in [network.conv1, network.bn1, *list(network.blocks)[:block_count]]:
        for parameter in cell.get_parameters():
            parameter.requires_grad = False
        _freeze_statistics(cell)


def _freeze_statistics(cell: nn.Cell) -> None:
    """Make each batch normalisation in `cell` use its stored statistics, in training too."""
    for norm in find_cells(cell, nn.BatchNorm2d):
        norm.use_batch_statistics = False
