"""Random initial weights, drawn with NumPy so that they depend on the seed alone.

A convolution's shape is [outputs, inputs, height, width]. That of its scores has the levels as a
fifth axis.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Initialiser = Callable[[np.random.Generator, Shape], NDArray[np.float32]]

_TRUNCATION = 2  # standard deviations
_DEVIATION_AFTER_TRUNCATION = 0.87962566


def draw_truncated_normal(random: np.random.Generator, shape: Shape) -> NDArray[np.float32]:
    """Draw standard normal values, and draw again those beyond two standard deviations."""
    values = random.standard_normal(shape, dtype=np.float32)
    is_outside = np.abs(values) > _TRUNCATION
    while is_outside.any():
        values[is_outside] = random.standard_normal(int(is_outside.sum()), dtype=np.float32)
        is_outside = np.abs(values) > _TRUNCATION
    return values


def draw_xavier_uniform(random: np.random.Generator, shape: Shape) -> NDArray[np.float32]:
    """Draw uniform values whose variance is 2 / (fan-in + fan-out), as Glorot and Bengio do."""
    outputs, inputs, height, width = shape[:4]
    bound = math.sqrt(6 / ((outputs + inputs) * height * width))
    return (random.random(shape, dtype=np.float32) * 2 - 1) * np.float32(bound)


def draw_variance_scaling(random: np.random.Generator, shape: Shape) -> NDArray[np.float32]:
    """Draw truncated normal values whose variance is 1 / fan-in."""
    fan_in = math.prod(shape[1:4])
    scale = 1 / math.sqrt(fan_in) / _DEVIATION_AFTER_TRUNCATION
    return draw_truncated_normal(random, shape) * np.float32(scale)


def draw_normal_scores(random: np.random.Generator, shape: Shape) -> NDArray[np.float32]:
    """Draw SLB's scores as published: normal values whose variance is 2 / fan-out."""
    scores = random.standard_normal(shape, dtype=np.float32)
    inputs = shape[1]
    # The fan-out is the product of all axes but the inputs', so this is sqrt(2 / fan-out).
    scores *= math.sqrt(2 * inputs / math.prod(shape))
    return scores


CONV_INITIALISERS: dict[str, Initialiser] = {  # by the value of --conv-init
    "XavierUniform": draw_xavier_uniform,
    "TruncatedNormal": draw_variance_scaling,
}
