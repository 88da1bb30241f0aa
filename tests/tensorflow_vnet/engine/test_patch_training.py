"""The light network, its loss and optimiser, sliding windows and surface scores."""

import numpy as np
import pytest
import surface_distance
import tensorflow as tf
from scipy import ndimage

from tensorflow_vnet.config import Config
from tensorflow_vnet.engine import optimizers, surfaces
from tensorflow_vnet.imaging import windows
from tensorflow_vnet.modeling import losses
from tensorflow_vnet.modeling.networks import build_network
from tests.tensorflow_vnet.scans import indexed, labels_of

RANDOM = np.random.default_rng(0)


def everywhere(logits):
    return np.ones(logits.shape[:3])


def test_a_kernel_of_one_along_an_axis_keeps_its_slices_apart():
    config = Config(fit="patch", widths=(4, 4, 8), strides=("212",) * 2, kernels=("313",) * 3)
    network, volumes = (
        build_network(config, 2, labels_of("a", "b")),
        RANDOM.standard_normal((1, 8, 5, 12, 2), "f4"),
    )
    before = network(tf.constant(volumes)).numpy()
    volumes[0, 4, 2, 6] += 5
    changed = np.abs(network(tf.constant(volumes)).numpy() - before) > 1e-5
    assert before.shape == (1, 8, 5, 12, 3)
    assert np.flatnonzero(changed.any((0, 1, 3, 4))).tolist() == [2]


def test_the_dice_loss_is_pooled_over_the_batch_and_leaves_out_the_background():
    logits = RANDOM.standard_normal((2, 3, 4, 5, 3), np.float32)
    masks = RANDOM.integers(3, size=(2, 3, 4, 5), dtype=np.uint8)
    p, t = np.exp(logits) / np.exp(logits).sum(-1, keepdims=True), np.eye(3)[masks]
    dice = (2 * (p * t).sum((0, 1, 2, 3)) + 1) / ((p + t).sum((0, 1, 2, 3)) + 1)
    expected = 1 - dice[1:].mean() - np.log((p * t).sum(-1)).mean()
    found = losses.compute_case_losses(
        "batch_dice_ce", tf.constant(logits + 100), tf.constant(masks)
    )
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-4)


def test_muon_moves_a_kernel_along_its_gradients_singular_vectors_alike():
    variables = [tf.Variable(tf.zeros((3, 3, 1, 8, 16))), tf.Variable(tf.zeros(4))]
    gradient = (RANDOM.standard_normal((72, 16)) * np.geomspace(1, 30, 16)).astype(np.float32)
    gradients = [tf.reshape(gradient, variables[0].shape), tf.fill([4], 7.0)]
    optimizers.Muon(Config(), variables).apply(variables, gradients, tf.constant(0.1))
    left, _, right = np.linalg.svd(gradient, full_matrices=False)
    step = left.T @ -variables[0].numpy().reshape(72, 16) @ right.T / (0.1 * 0.2 * 72**0.5)
    np.testing.assert_allclose(step, np.diag(np.diag(step)), atol=5e-3)
    assert np.diag(step).min() > 0.6 and np.diag(step).max() < 1.25
    np.testing.assert_allclose(variables[1], -0.1, rtol=1e-4)  # AdamW's first step


@pytest.mark.parametrize("shape", [(3, 20, 9), (8, 6, 4), (31, 5, 13), (60, 50, 30)], ids=str)
def test_windows_cover_a_scan_with_weights_that_sum_to_one(shape):
    scan, seen = RANDOM.standard_normal((*shape, 2), np.float32), []

    def forward(batch, mirrored):
        seen.extend(own.shape for own in batch)
        return 2 * batch

    logits = np.stack(
        list(windows.predict_logit_planes(windows.Network(forward, everywhere, 3), scan, (8, 6, 4)))
    )
    np.testing.assert_allclose(logits, 2 * scan, atol=1e-5)
    assert seen == [(8, 6, 4, 2)] * windows.count(shape, (8, 6, 4))


def test_a_windows_edge_counts_for_little():
    edges = np.zeros((1, 16, 1, 1, 1), np.float32)
    edges[0, [0, -1]] = 1
    scan = np.arange(40, dtype=np.float32).reshape(40, 1, 1, 1)
    logits = np.ravel(
        list(
            windows.predict_logit_planes(
                windows.Network(lambda *_: edges, everywhere), scan, (16, 1, 1)
            )
        )
    )
    assert logits[0] == 1 and logits[1:-1].max() < 0.01


def test_only_the_largest_part_of_the_foreground_stays():
    mask = indexed([[[1, 0, 1, 2, 2, 0, 2, 2]]], 3)
    mask.keep_largest_part()
    assert mask.codes.ravel().tolist() == [0, 0, 1, 2, 2, 0, 0, 0]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # of the library's own imports
@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (0.7, 1.3, 5.0), (3.0, 0.5, 1.0)], ids=str)
def test_surface_scores_are_those_of_deepminds_library(spacing):
    noise = ndimage.gaussian_filter(RANDOM.standard_normal((2, 24, 20, 16)), (0.7, 2, 2, 2))
    truth, predicted = noise > 0.02
    theirs = surface_distance.compute_surface_distances(truth, predicted, spacing)
    expected = [
        surface_distance.compute_robust_hausdorff(theirs, 95),
        surface_distance.compute_surface_dice_at_tolerance(theirs, 2.0),
        *(mask.sum() * np.prod(spacing) / 1000 for mask in (truth, predicted)),
    ]
    found = surfaces.score_labels(indexed(predicted, 2), indexed(truth, 2), spacing, 2.0)
    np.testing.assert_allclose(found, [expected], rtol=1e-5)


def test_a_label_that_a_mask_lacks():
    truth, predicted = indexed([[[1, 1, 0, 0]]], 4), indexed([[[0, 0, 2, 0]]], 4)
    expected = [[np.inf, 0, 2, 0], [np.inf, 0, 0, 1], [np.nan, np.nan, 0, 0]]
    np.testing.assert_equal(surfaces.score_labels(predicted, truth, (10, 10, 10), 2), expected)


def test_windows_run_again_only_near_a_label_and_give_it_the_same_logits():
    scan, runs = RANDOM.uniform(-1, 0, (40, 30, 20, 1)).astype(np.float32), []
    scan[:, :, 12:], scan[15:18, 5:8, 3:5] = -1, 1

    def logits_with(foreground):
        def forward(batch, mirrored):
            runs[-1] += len(batch)
            return batch + batch.mean((1, 2, 3), keepdims=True) + 0.1 * mirrored

        runs.append(0)
        network = windows.Network(forward, foreground, 2, mirror=True)
        return np.stack(list(windows.predict_logit_planes(network, scan, (8, 8, 8))))[scan > 0]

    found = logits_with(lambda logits: logits[..., 0] > 0)
    np.testing.assert_allclose(found, logits_with(everywhere), atol=0.005)
    assert runs[0] < runs[1] / 5
