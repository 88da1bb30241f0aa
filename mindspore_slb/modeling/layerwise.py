"""From float weights to low-bit ones, layer by layer and without gradients, in NumPy.

A batch of images runs through the float network and the low-bit one side by side. Each layer of the
low-bit network gets the inputs that the low-bit layers before it give, and is fitted to give the
float network's outputs, so that it also makes up for their errors.

A convolution is taken as a matrix product. A *patch* is the part of the input that gives one output
pixel, and a *filter* the weights of one output channel; both are flattened to rows. Activations are
[images, height, width, channels].
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from common import watchdog
from mindspore_slb.modeling import rounding
from mindspore_slb.packed.structure import BN_EPSILON, Arrays, Block, ConvBn, list_layers

Array = NDArray[Any]
Nonlinearity = Callable[[Array], Array]

_MIN_PATCHES = 20_000  # that a layer is fitted to, if the images have as many
_MIN_PATCHES_PER_WEIGHT = 6  # for each weight of a filter
_DAMPING = 0.01  # draws the fit to the float weights, in directions that the images hardly show
_MIN_DAMPING = 1e-6  # keeps the covariance invertible when all inputs are zero
_IMAGES_AT_ONCE = 4  # bounds the memory that their patches take


class _Activations(NamedTuple):
    """The same layer's activations in the two networks."""

    exact: Array  # in the float network
    low_bit: Array


def fit(weights: Arrays, images: Array, bits: int) -> Arrays:
    """Return low-bit weights that reproduce the float network on `images`, [N, 3, H, W]."""
    conversion = _Conversion(weights, bits, rounds_plainly=False)
    return conversion.run(images.transpose(0, 2, 3, 1))


def round_plainly(weights: Arrays, images: Array, bits: int) -> Arrays:
    """Return each weight's nearest level, with batch normalisation measured again on `images`."""
    conversion = _Conversion(weights, bits, rounds_plainly=True)
    return conversion.run(images.transpose(0, 2, 3, 1))


class _Conversion:
    """Replaces a float network's layers by low-bit ones, from the first to the last."""

    def __init__(self, weights: Arrays, bits: int, *, rounds_plainly: bool) -> None:
        """With `rounds_plainly`, each weight takes its nearest level instead of being fitted."""
        self.float_weights = weights
        self.low_bit_weights = dict(weights)
        self.bits = bits
        self.rounds_plainly = rounds_plainly
        self.random = np.random.default_rng(0)

    def run(self, images: Array) -> Arrays:
        """Convert all layers on `images`, [N, height, width, 3], and return the low-bit weights."""
        stem, blocks = list_layers(self.float_weights)
        # Only ImageNet's stem has a stride, and only it is followed by max pooling.
        after_stem = _relu_and_pool if stem.stride > 1 else _relu
        x = self._convert_layer(stem, _Activations(images, images), after_stem)
        for block in blocks:
            x = self._convert_block(block, x)
        return self.low_bit_weights

    def _convert_block(self, block: Block, x: _Activations) -> _Activations:
        """Convert a residual block's layers, and return its outputs."""
        *inner_layers, last_layer = block.branch
        branch = x
        for layer in inner_layers:
            branch = self._convert_layer(layer, branch, _relu)
        if block.shortcut:
            x = self._convert_layer(block.shortcut, x)
        branch = self._convert_layer(last_layer, branch, shortcut=x)
        # In place, since these are the largest arrays.
        exact_sum = np.add(branch.exact, x.exact, out=branch.exact)
        low_bit_sum = np.add(branch.low_bit, x.low_bit, out=branch.low_bit)
        return _Activations(_relu(exact_sum), _relu(low_bit_sum))

    def _convert_layer(
        self,
        layer: ConvBn,
        x: _Activations,
        nonlinearity: Nonlinearity | None = None,
        shortcut: _Activations | None = None,
    ) -> _Activations:
        """Fit a layer and return its outputs. `shortcut` is what will be added to them."""
        watchdog.heartbeat()
        self._fit_layer(layer, *self._sample_patches(layer, x, shortcut))
        return _Activations(
            exact=_run_layer(self.float_weights, layer, x.exact, nonlinearity),
            low_bit=_run_layer(self.low_bit_weights, layer, x.low_bit, nonlinearity),
        )

    def _sample_patches(
        self, layer: ConvBn, x: _Activations, shortcut: _Activations | None
    ) -> tuple[Array, Array]:
        """Return patches of the low-bit input at random positions, and the target outputs there.

        Both have a row for each position. The targets are the float layer's outputs. If a block's
        `shortcut` will be added to this layer's outputs, the targets include the shortcut's error.
        """
        filters, bias = _fold_bn(self.float_weights, layer)
        kernel_size = layer.get_kernel(self.float_weights).shape[-1]
        height, width = _view_patches(x.exact[:1], kernel_size, layer.stride).shape[1:3]
        available = len(x.exact) * height * width
        needed = max(_MIN_PATCHES, _MIN_PATCHES_PER_WEIGHT * filters.shape[1])
        count = min(available, needed)
        flat_positions = np.sort(self.random.choice(available, count, replace=False))
        positions = np.unravel_index(flat_positions, (len(x.exact), height, width))

        def take_patches(activations: Array) -> Array:
            """Return the patches at the chosen positions, [count, weights of a filter]."""
            patches = _view_patches(activations, kernel_size, layer.stride)[positions]
            return np.asarray(patches.reshape(count, -1))

        targets = take_patches(x.exact) @ filters.T + bias
        if shortcut and not self.rounds_plainly:
            # The branch also makes up for the shortcut's errors.
            targets += shortcut.exact[positions] - shortcut.low_bit[positions]
        return take_patches(x.low_bit), targets

    def _fit_layer(self, layer: ConvBn, patches: Array, targets: Array) -> None:
        """Choose a layer's levels, and the batch normalisation that scales them to the targets.

        Batch normalisation standardises each output, so the least-squares fit has the targets' mean
        as beta, and their covariance with the standardised output as gamma.
        """
        patch_mean = patches.mean(0)
        target_mean = targets.mean(0)
        patches -= patch_mean
        targets = targets - target_mean
        levels = self._choose_levels(layer, patches, targets)

        outputs = patches @ levels.T
        variance = outputs.var(0)
        if self.rounds_plainly:
            gamma = targets.std(0)
        else:
            gamma = (outputs * targets).mean(0) / np.sqrt(variance + BN_EPSILON)
        channels, _, height, width = layer.get_kernel(self.float_weights).shape
        # From a row for each filter back to [outputs, inputs, height, width].
        kernel = levels.reshape(channels, height, width, -1).transpose(0, 3, 1, 2)
        parameters = {
            f"{layer.conv}.weight": kernel,
            f"{layer.bn}.moving_mean": levels @ patch_mean,
            f"{layer.bn}.moving_variance": variance,
            f"{layer.bn}.gamma": gamma,
            f"{layer.bn}.beta": target_mean,
        }
        for name, values in parameters.items():
            self.low_bit_weights[name] = np.ascontiguousarray(values, np.float32)

    def _choose_levels(self, layer: ConvBn, patches: Array, targets: Array) -> Array:
        """Return the low-bit filters for these centred patches and targets.

        The fit is a ridge regression whose penalty is the distance from the float filters.
        """
        filters, _ = _fold_bn(self.float_weights, layer)
        if self.rounds_plainly:
            return rounding.round_to_nearest(filters, self.bits)
        covariance: Array = patches.T @ patches
        damping = float(_DAMPING * covariance.diagonal().mean() + _MIN_DAMPING)
        covariance[np.diag_indices_from(covariance)] += damping
        cross_covariance = patches.T @ targets + damping * filters.T
        return rounding.fit_levels(covariance, cross_covariance, self.bits)


def _view_patches(x: Array, size: int, stride: int) -> Array:
    """Return a view [images, rows, columns, size, size, channels] of the zero-padded `x`."""
    padding = size // 2
    if padding:
        x = np.pad(x, [(0, 0), (padding, padding), (padding, padding), (0, 0)])
    spatial_axes: Any = (1, 2)
    patches = sliding_window_view(x, (size, size), spatial_axes)
    return np.moveaxis(patches[:, ::stride, ::stride], 3, 5)  # the channels go last


def _fold_bn(weights: Arrays, layer: ConvBn) -> tuple[Array, Array]:
    """Return a layer's filters and bias, with its batch normalisation folded into them."""
    kernel = layer.get_kernel(weights)
    gain, bias = layer.compute_gain_and_bias(weights)
    filters = kernel.transpose(0, 2, 3, 1).reshape(len(kernel), -1)
    return filters * gain[:, None], bias


def _run_layer(
    weights: Arrays, layer: ConvBn, x: Array, nonlinearity: Nonlinearity | None
) -> Array:
    """Return the outputs of a convolution, its batch normalisation and the nonlinearity."""
    filters, bias = _fold_bn(weights, layer)
    kernel_size = layer.get_kernel(weights).shape[-1]
    outputs = []
    for start in range(0, len(x), _IMAGES_AT_ONCE):
        patches = _view_patches(x[start : start + _IMAGES_AT_ONCE], kernel_size, layer.stride)
        flat_output = patches.reshape(-1, filters.shape[1]) @ filters.T
        flat_output += bias
        output = flat_output.reshape(*patches.shape[:3], -1)
        outputs.append(nonlinearity(output) if nonlinearity else output)
    return np.concatenate(outputs)


def _relu(x: Array) -> Array:
    """Apply ReLU in place."""
    return np.asarray(np.maximum(x, 0, out=x))


def _relu_and_pool(x: Array) -> Array:
    """Apply ReLU, then the stem's max pooling over 3 x 3 pixels."""
    patches = _view_patches(_relu(x), size=3, stride=2)
    return np.asarray(patches.max((3, 4)))
