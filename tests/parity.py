"""Three updates of torchvision's ResNet-18 in NumPy, which each classifier app has to repeat."""

import functools

import numpy as np

from common.images.results.scoring import log_softmax
from tests.numpy_networks import Tape

RATE, MOMENTUM, CLASSES = 0.002, 0.9, 5
PIXELS = np.random.default_rng(0).integers(256, size=(3, 8, 64, 64, 3), dtype=np.uint8)
IMAGES = ((PIXELS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype(np.float32)
LABELS = np.random.default_rng(1).integers(CLASSES, size=(3, 8))
_BLOCKS = {f"layer{stage + 1}.{n}": 64 << stage for stage in range(4) for n in range(2)}


def first_weights():
    """Under torchvision's names, and in its layout."""
    random, shapes, inputs = np.random.default_rng(2), {("conv1", "bn1"): (64, 3, 7, 7)}, 64
    for at, width in _BLOCKS.items():
        shapes[f"{at}.conv1", f"{at}.bn1"] = (width, inputs, 3, 3)
        shapes[f"{at}.conv2", f"{at}.bn2"] = (width, width, 3, 3)
        if width != inputs:
            shapes[f"{at}.downsample.0", f"{at}.downsample.1"] = (width, inputs, 1, 1)
        inputs = width
    weights = {"fc.weight": random.normal(0, 0.02, (CLASSES, 512)), "fc.bias": np.zeros(CLASSES)}
    for (conv, bn), shape in shapes.items():
        weights[f"{conv}.weight"] = random.normal(0, np.prod(shape[1:]) ** -0.5, shape)
        weights[f"{bn}.weight"] = random.uniform(0.2, 0.6, shape[0])
        weights[f"{bn}.bias"] = random.uniform(0, 0.5, shape[0])
    return {name: values.astype(np.float32) for name, values in weights.items()}


def _logits(tape, weights, images):
    def unit(x, conv, bn, stride=1):
        x = tape.convolve(x, weights[f"{conv}.weight"], stride)
        return tape.normalise(x, weights[f"{bn}.weight"], weights[f"{bn}.bias"], 1e-5)

    x = tape.max_pool(tape.relu(unit(images, "conv1", "bn1", 2)))
    for at, width in _BLOCKS.items():
        stride = width // x.shape[-1]
        branch = tape.relu(unit(x, f"{at}.conv1", f"{at}.bn1", stride))
        if stride > 1:
            x = unit(x, f"{at}.downsample.0", f"{at}.downsample.1", stride)
        x = tape.relu(tape.add(x, unit(branch, f"{at}.conv2", f"{at}.bn2")))
    return tape.linear(tape.average(x), weights["fc.weight"], weights["fc.bias"])


@functools.cache
def _reference():
    weights = {n: w.T.swapaxes(0, 1) if w.ndim == 4 else w for n, w in first_weights().items()}
    weights = {name: np.ascontiguousarray(values, np.float64) for name, values in weights.items()}
    velocity, losses = dict.fromkeys(weights, 0), []
    for images, labels in zip(IMAGES.astype(np.float64), LABELS, strict=True):
        tape, targets = Tape(), np.eye(CLASSES)[labels]
        logs = log_softmax(_logits(tape, weights, images))
        losses.append(-(targets * logs).sum(1).mean())
        gradients = tape.gradients((np.exp(logs) - targets) / len(labels), weights.values())
        velocity = {n: MOMENTUM * velocity[n] + g for n, g in zip(weights, gradients, strict=True)}
        weights = {name: values - RATE * velocity[name] for name, values in weights.items()}
    return losses, {n: w.swapaxes(0, 1).T if w.ndim == 4 else w for n, w in weights.items()}


def check(losses, weights):
    """Each tensor's error is held against the way that it moved, since the start is the same."""
    expected_losses, expected = _reference()
    np.testing.assert_allclose(losses, expected_losses, rtol=1e-3)
    errors = {
        name: np.linalg.norm(weights[name] - expected[name])
        / np.linalg.norm(first - expected[name])
        for name, first in first_weights().items()
    }
    assert max(errors.values()) < 0.03, errors
