"""From float weights to low-bit ones, layer by layer and without gradients, in NumPy.

Each layer gets the inputs that the low-bit layers before it give, and is to give the float
network's outputs. Activations are [images, height, width, channels].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from common import watchdog
from mindspore_slb.modeling import rounding
from mindspore_slb.packed.slb_file import BN_EPSILON, Arrays, Unit, layers_of

Array = NDArray[Any]

_PATCHES, _PATCHES_PER_INPUT = 20_000, 6  # that a layer is fitted to, at least
_DAMPING = 0.01  # draws the fit to the float weights, in directions that the images hardly show
_CHUNK = 4


class _Pair(NamedTuple):
    exact: Array
    low_bit: Array


def _windows(x: Array, size: int, stride: int) -> Array:
    """Return a view [images, rows, columns, size, size, channels] of the padded `x`."""
    padded = np.pad(x, [(0, 0), (size // 2,) * 2, (size // 2,) * 2, (0, 0)]) if size > 1 else x
    axes: Any = (1, 2)
    windows = sliding_window_view(padded, (size, size), axes)
    return np.moveaxis(windows[:, ::stride, ::stride], 3, 5)


def _folded(weights: Arrays, unit: Unit) -> tuple[Array, Array]:
    """Return the rows that multiply a window, and the bias, with batch normalisation in them."""
    kernel, (gain, bias) = weights[f"{unit.conv}.weight"], unit.affine(weights)
    return kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1) * gain[:, None], bias


def _apply(weights: Arrays, unit: Unit, x: Array, then: Callable[[Array], Array]) -> Array:
    (rows, bias), size = _folded(weights, unit), weights[f"{unit.conv}.weight"].shape[-1]
    outputs = []
    for start in range(0, len(x), _CHUNK):
        windows = _windows(x[start : start + _CHUNK], size, unit.stride)
        flat = windows.reshape(-1, rows.shape[1]) @ rows.T
        flat += bias
        outputs.append(then(flat.reshape(*windows.shape[:3], -1)))
    return np.concatenate(outputs)


def _relu(x: Array) -> Array:
    return np.asarray(np.maximum(x, 0, out=x))


def _relu_and_pool(x: Array) -> Array:
    return np.asarray(_windows(_relu(x), 3, 2).max((3, 4)))


class _Conversion:
    def __init__(self, weights: Arrays, bits: int, is_plain: bool) -> None:
        self.exact, self.low_bit = weights, dict(weights)
        self.bits, self.is_plain = bits, is_plain
        self.random = np.random.default_rng(0)

    def run(self, images: Array) -> Arrays:
        stem, blocks = layers_of(self.exact)
        x = self._layer(stem, _Pair(images, images), _relu_and_pool if stem.stride > 1 else _relu)
        for block in blocks:
            branch = x
            for unit in block.branch[:-1]:
                branch = self._layer(unit, branch, _relu)
            if block.shortcut:
                x = self._layer(block.shortcut, x, np.asarray)
            branch = self._layer(block.branch[-1], branch, np.asarray, shortcut=x)
            x = _Pair(*(_relu(np.add(a, b, out=a)) for a, b in zip(branch, x, strict=True)))
        return self.low_bit

    def _layer(
        self, unit: Unit, x: _Pair, then: Callable[[Array], Array], shortcut: _Pair | None = None
    ) -> _Pair:
        watchdog.heartbeat()
        self._fit(unit, *self._sample(unit, x, shortcut))
        return _Pair(
            _apply(self.exact, unit, x.exact, then), _apply(self.low_bit, unit, x.low_bit, then)
        )

    def _sample(self, unit: Unit, x: _Pair, shortcut: _Pair | None) -> tuple[Array, Array]:
        """Return windows of the low-bit input at random places, and the outputs wanted there."""
        rows, bias = _folded(self.exact, unit)
        size = self.exact[f"{unit.conv}.weight"].shape[-1]
        shape = _windows(x.exact[:1], size, unit.stride).shape[1:3]
        total = len(x.exact) * shape[0] * shape[1]
        count = min(total, max(_PATCHES, _PATCHES_PER_INPUT * rows.shape[1]))
        chosen = np.sort(self.random.choice(total, count, replace=False))
        places = np.unravel_index(chosen, (len(x.exact), *shape))

        def windows(inputs: Array) -> Array:
            return np.asarray(_windows(inputs, size, unit.stride)[places].reshape(count, -1))

        wanted = windows(x.exact) @ rows.T + bias
        if shortcut and not self.is_plain:  # the branch also makes up for the shortcut's errors
            wanted += shortcut.exact[places] - shortcut.low_bit[places]
        return windows(x.low_bit), wanted

    def _fit(self, unit: Unit, inputs: Array, wanted: Array) -> None:
        """Choose the levels, and the batch normalisation that scales them to the outputs."""
        centre, offset = inputs.mean(0), wanted.mean(0)
        inputs, wanted = np.subtract(inputs, centre, out=inputs), wanted - offset
        kernel, rows = self.exact[f"{unit.conv}.weight"], _folded(self.exact, unit)[0]
        if self.is_plain:
            levels = rounding.nearest(rows, self.bits)
        else:
            covariance: Array = inputs.T @ inputs
            damping = float(_DAMPING * covariance.diagonal().mean() + 1e-6)
            covariance[np.diag_indices_from(covariance)] += damping
            levels = rounding.best_fit(covariance, inputs.T @ wanted + damping * rows.T, self.bits)
        outputs = inputs @ levels.T
        variance = outputs.var(0)
        slope = (outputs * wanted).mean(0) / np.sqrt(variance + BN_EPSILON)
        found = {
            f"{unit.conv}.weight": levels.reshape(len(rows), *kernel.shape[2:], -1).transpose(
                0, 3, 1, 2
            ),
            f"{unit.bn}.moving_mean": levels @ centre,
            f"{unit.bn}.moving_variance": variance,
            f"{unit.bn}.gamma": wanted.std(0) if self.is_plain else slope,
            f"{unit.bn}.beta": offset,
        }
        self.low_bit |= {name: np.ascontiguousarray(a, np.float32) for name, a in found.items()}


def fit(weights: Arrays, images: Array, bits: int) -> Arrays:
    """Return low-bit weights that reproduce the float network on `images`, [N, 3, H, W]."""
    return _Conversion(weights, bits, is_plain=False).run(images.transpose(0, 2, 3, 1))


def round_plainly(weights: Arrays, images: Array, bits: int) -> Arrays:
    """Return each weight's nearest level, with batch normalisation measured again on `images`."""
    return _Conversion(weights, bits, is_plain=True).run(images.transpose(0, 2, 3, 1))
