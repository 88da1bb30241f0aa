"""Layers and their gradients in NumPy, channels last, to hold the frameworks against."""

import itertools

import numpy as np


class Tape:
    """Each layer records how to pass its output's gradient back to its inputs."""

    def __init__(self):
        self.records = []

    def _record(self, output, inputs, backward):
        self.records.append((output, inputs, backward))
        return output

    def gradients(self, of_output, variables):
        found = {id(self.records[-1][0]): of_output}
        for output, inputs, backward in reversed(self.records):
            for value, gradient in zip(inputs, backward(found.pop(id(output))), strict=True):
                found[id(value)] = found.get(id(value), 0) + gradient
        return [found[id(variable)] for variable in variables]

    def linear(self, x, weight, bias):
        return self._record(
            x @ weight.T + bias, (x, weight, bias), lambda g: (g @ weight, g.T @ x, g.sum(0))
        )

    def add(self, x, y):
        """`y` is as large as `x`, or a bias."""
        axes = tuple(range(x.ndim - y.ndim))
        return self._record(x + y, (x, y), lambda g: (g, g.sum(axes)))

    def join(self, x, y):
        return self._record(
            np.concatenate([x, y], -1), (x, y), lambda g: np.split(g, [x.shape[-1]], -1)
        )

    def relu(self, x):
        return self._record(np.maximum(x, 0), (x,), lambda g: (g * (x > 0),))

    def average(self, x):
        share = np.ones_like(x) / (x.shape[1] * x.shape[2])
        return self._record(x.mean((1, 2)), (x,), lambda g: (g[:, None, None] * share,))

    def normalise(self, x, gamma, beta, epsilon):
        axes = tuple(range(x.ndim - 1))
        deviation = np.sqrt(x.var(axes) + epsilon)
        unit = (x - x.mean(axes)) / deviation

        def backward(g):
            centred = g - g.mean(axes) - unit * (g * unit).mean(axes)
            return centred * gamma / deviation, (g * unit).sum(axes), g.sum(axes)

        return self._record(unit * gamma + beta, (x, gamma, beta), backward)

    def pad(self, x, margin):
        inner = (slice(None), *(slice(margin, margin + side) for side in x.shape[1:-1]))
        padded = np.pad(x, [(0, 0), *[(margin, margin)] * (x.ndim - 2), (0, 0)])
        return self._record(padded, (x,), lambda g: (g[inner],))

    def convolve(self, x, kernel, stride=1):
        """`kernel` is [*sides, inputs, outputs]. Sides that are odd are padded."""
        x = self.pad(x, (len(kernel) - 1) // 2)
        taps, axes = _taps(x.shape, len(kernel), stride), [range(x.ndim - 1)] * 2

        def backward(g):
            of_x, of_kernel = np.zeros_like(x), np.zeros_like(kernel)
            for tap, part in taps.items():
                of_x[part] += np.tensordot(g, kernel[tap].T, 1)
                of_kernel[tap] = np.tensordot(x[part], g, axes)
            return of_x, of_kernel

        output = sum(np.tensordot(x[part], kernel[tap], 1) for tap, part in taps.items())
        return self._record(output, (x, kernel), backward)

    def upsample(self, x, kernel):
        """A transposed convolution of size and stride 2. `kernel` is [*sides, outputs, inputs]."""
        output = np.zeros((len(x), *(2 * side for side in x.shape[1:-1]), kernel.shape[-2]))
        taps, axes = _taps(output.shape, 2, 2), [range(x.ndim - 1)] * 2
        for tap, part in taps.items():
            output[part] = x @ kernel[tap].T

        def backward(g):
            of_kernel = np.array([np.tensordot(g[part], x, axes) for part in taps.values()])
            return sum(g[part] @ kernel[tap] for tap, part in taps.items()), of_kernel.reshape(
                kernel.shape
            )

        return self._record(output, (x, kernel), backward)

    def max_pool(self, x):
        """Of size 3 and stride 2, for values that are not negative."""
        x = self.pad(x, 1)
        parts = list(_taps(x.shape, 3, 2).values())
        stacked = np.stack([x[part] for part in parts])

        def backward(g):
            of_x, winners = np.zeros_like(x), stacked.argmax(0)
            for index, part in enumerate(parts):
                of_x[part] += g * (winners == index)
            return (of_x,)

        return self._record(stacked.max(0), (x,), backward)


def _taps(shape, size, stride):
    """For each place in a kernel, the part of the input that it meets."""
    taps = {}
    for tap in itertools.product(range(size), repeat=len(shape) - 2):
        pairs = zip(tap, shape[1:-1], strict=True)
        taps[tap] = (slice(None), *(slice(at, side - size + at + 1, stride) for at, side in pairs))
    return taps
