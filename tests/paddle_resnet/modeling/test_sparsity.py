"""The masks against Paddle's own, and the pattern through training."""

import numpy as np
import paddle
import pytest
from paddle.incubate.asp import MaskAlgo
from paddle.incubate.asp.supported_layer_list import _default_pruning

from paddle_resnet.modeling import sparsity
from tests.paddle_resnet.engine.test_program import batches, build


@pytest.mark.parametrize("algorithm", sparsity.ALGORITHMS)
@pytest.mark.parametrize("shape", [(8, 4, 7, 7), (16, 12, 3, 3), (12, 32, 1, 1)])
def test_the_masks_are_paddles(algorithm, shape):
    weight = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    # Paddle's mask_2d_best adds signed weights, and so drops the large negative ones.
    given = np.abs(weight) if algorithm == "mask_2d_best" else weight
    _, expected = _default_pruning(given, 4, 2, MaskAlgo[algorithm.upper()], "weight")
    np.testing.assert_array_equal(sparsity.compute_mask(weight, algorithm), expected)


def test_the_pattern_holds_after_every_step_and_the_classifier_stays_dense():
    trainer = build(qat=True)
    start = sparsity.select_prunable(trainer.network.copy_weights())
    assert "conv1.weight" not in start and not sparsity.has_pattern(start)
    masks = {name: sparsity.compute_mask(weight, "mask_1d") for name, weight in start.items()}
    trainer.prune(masks)
    for _ in range(3):
        trainer.step(batches())
        weights = trainer.network.copy_weights()
        assert sparsity.has_pattern(weights) and weights["fc.weight"].all()
        for name, mask in masks.items():
            np.testing.assert_array_equal(weights[name] != 0, mask)
    assert all((weights[name] != start[name])[mask].any() for name, mask in masks.items())


def test_a_kept_weight_that_is_zero_stays_kept(tmp_path):
    weights = {"conv": paddle.zeros([4, 4, 1, 1]).numpy()}
    sparsity.save_masks({"conv": sparsity.compute_mask(weights["conv"], "mask_1d")}, tmp_path)
    assert sparsity.load_masks(tmp_path, weights)["conv"].sum() == 8
