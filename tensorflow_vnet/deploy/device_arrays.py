"""Logits as TensorFlow's tensors, so that a GPU sums the windows that it has computed.

The host then gets each voxel's mean logits once, and not those of every window and mirror image.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common import watchdog
from tensorflow_vnet.distributed import device
from tensorflow_vnet.imaging import windows
from tensorflow_vnet.imaging.arrays import HOST, Arrays, Floats, Sums
from tensorflow_vnet.imaging.labels import Labels
from tensorflow_vnet.imaging.predictor import Device

_MEMORY_SHARE = 1 / 8  # of a GPU's, for the sums; finishing planes makes a few copies of them
_MAX_BYTES = 2**32  # some kernels count a tensor's elements in 32 bits
_CHECK_SCAN_SHAPE = (20, 9, 6, 2)
_CHECK_WINDOW = (8, 6, 4)
_CHECK_LABELS = Labels(names=("background", "label"), values=(0, 1))
_CHECK_TOLERANCE = 1e-4


class _DeviceSums:
    """Has all open planes in one variable, so that a window takes a few kernels and not hundreds.

    It has a row for each voxel, with the outputs' weighted logits and then the weights. A window is
    scattered into its rows, since TensorFlow would copy the whole variable to read a slice.
    """

    def __init__(self, shape: Sequence[int]) -> None:
        self._shape = shape
        self._sums: Any = None  # made for the first window, which tells the number of outputs
        self._first_open_x = 0

    def _find_rows(self, box: Sequence[slice]) -> tf.Tensor:
        """Return the row of each voxel of a box, as int64, since int32 is computed on the host."""
        x, y, z = (tf.range(voxels.start, voxels.stop, dtype=tf.int64) for voxels in box)
        _, y_size, z_size = self._shape
        open_x = x - self._first_open_x
        return (open_x[:, None, None] * y_size + y[:, None]) * z_size + z

    def add(self, box: Sequence[slice], weighted_logits: tf.Tensor, weights: tf.Tensor) -> None:
        terms = tf.concat([weighted_logits, weights[..., None]], -1)
        if self._sums is None:
            zeros = tf.zeros([math.prod(self._shape), terms.shape[-1]])
            self._sums = tf.Variable(zeros, trainable=False)
        self._sums.scatter_add(tf.IndexedSlices(terms, self._find_rows(box)))

    def finish_planes(self, end_x: int) -> Iterator[Floats]:
        plane_count = end_x - self._first_open_x
        plane_shape = self._shape[1:]
        row_count = plane_count * math.prod(plane_shape)
        sums = self._sums.read_value()
        means = np.asarray(sums[:row_count, :-1] / sums[:row_count, -1:])
        # The planes that stay open move to the front, and zeros follow them.
        self._sums.assign(tf.pad(sums[row_count:], [(0, row_count), (0, 0)]))
        self._first_open_x = end_x
        return iter(means.reshape(plane_count, *plane_shape, -1))


class DeviceArrays:
    """The operations of `Arrays`, on TensorFlow's default device."""

    def convert(self, values: Any) -> tf.Tensor:
        return tf.convert_to_tensor(values)

    def are_finite(self, logits: tf.Tensor) -> bool:
        return bool(tf.reduce_all(tf.math.is_finite(logits)))

    def select_outputs(self, logits: tf.Tensor, outputs: NDArray[np.intp]) -> tf.Tensor:
        return tf.gather(logits, outputs, axis=-1)

    def copy(self, logits: tf.Tensor) -> tf.Tensor:
        return logits  # nothing changes a tensor in place

    def compute_foreground(self, labels: Labels, logits: tf.Tensor) -> tf.Tensor:
        if labels.are_regions:
            return tf.sigmoid(tf.reduce_max(logits, -1))
        return 1 - tf.nn.softmax(logits)[..., 0]

    def create_sums(self, shape: Sequence[int]) -> Sums:
        return _DeviceSums(shape)


def _slide_over_noise(arrays: Arrays) -> Floats:
    """Return the mean logits of a small random scan, whose windows serve as their own logits."""
    scan = np.random.default_rng(0).standard_normal(_CHECK_SCAN_SHAPE, np.float32)

    def forward(batch: Floats, _is_mirrored: bool) -> Any:  # noqa: FBT001
        return arrays.convert(batch - batch.mean((1, 2, 3), keepdims=True))

    foreground = partial(arrays.compute_foreground, _CHECK_LABELS)
    network = windows.Network(forward, foreground, arrays=arrays)
    return np.stack(list(windows.predict_logit_planes(network, scan, _CHECK_WINDOW)))


@cache
def find_device() -> Device | None:
    """Return TensorFlow's GPU as a place for logits, or None if the host is to sum them.

    The GPU first sums a small scan, and must get the host's result.
    """
    gpu = device.describe_gpu()
    if gpu is None:
        return None
    arrays = DeviceArrays()
    if not np.allclose(_slide_over_noise(arrays), _slide_over_noise(HOST), atol=_CHECK_TOLERANCE):
        watchdog.warn(["the GPU sums a test scan's windows wrongly, so the host sums them."])
        return None
    return Device(arrays, max_sum_bytes=min(int(gpu.memory * _MEMORY_SHARE), _MAX_BYTES))
