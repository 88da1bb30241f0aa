"""Batches through `tf.data`. Pillow decodes, so that files are read as in the other apps."""

from collections.abc import Iterator, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common import images, processes
from common.errors import RunError
from common.image_folders import Split
from common.order import Sample
from tensorflow_epl_resnet.config import Config


def batches(
    config: Config, split: Split, samples: Sequence[Sample], size: int
) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    """Pixels and labels; `size` divides the number of samples."""
    failures: list[RunError] = []

    def view(position: int) -> NDArray[np.uint8]:
        sample = samples[position]
        try:
            image = split.image(sample.item)
        except RunError as error:
            failures.append(error)
            raise
        random = None if sample.draw is None else sample.generator()
        return images.photo_view(image, config.image_size, random, config.rand_crop_scale)

    def load(position: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.numpy_function(view, [position], tf.uint8)
        return tf.ensure_shape(pixels, (config.image_size, config.image_size, 3)), label

    labels = split.labels[[sample.item for sample in samples]]
    dataset = tf.data.Dataset.from_tensor_slices((np.arange(len(samples)), labels))
    dataset = dataset.map(tf.autograph.experimental.do_not_convert(load), tf.data.AUTOTUNE)
    try:
        for pixels, own_labels in dataset.batch(size, drop_remainder=True).prefetch(2):
            processes.heartbeat()
            yield pixels, own_labels
    except tf.errors.OpError:
        if failures:  # TensorFlow wraps it in a traceback
            raise failures[0] from None
        raise
