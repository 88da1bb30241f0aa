"""Batches through `tf.data`. Pillow decodes, so that files are read as in the other apps."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from common import watchdog
from common.data import order
from common.data.order import Sample
from common.errors import RunError
from common.images.splits import Split
from common.images.transform import draw_random_view
from common.images.tuning.augmentation import Augmentation
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup


def batches(
    config: Config, split: Split, samples: Sequence[Sample], size: int, with_pixels: bool = True
) -> Iterator[tuple[tf.Tensor, Any]]:
    """Pixels and labels; `size` divides the number of samples. A later stage needs no pixels.

    Mixed images have a tuple for labels: the first ones, the second ones and their weights.
    """
    is_training = bool(samples and samples[0].draw)
    side = config.train_size if is_training and config.train_size else config.image_size
    more = Augmentation(config, side)
    failures: list[RunError] = []

    def view(position: int) -> NDArray[np.uint8]:
        sample = samples[position]
        if not with_pixels:
            return np.zeros((side, side, 3), np.uint8)
        try:
            image = split.image(sample.item)
        except RunError as error:
            failures.append(error)
            raise
        if sample.draw is None:
            return config.test_transform.view(image)
        return more.apply(draw_random_view(image, side, sample.generator(), config), sample)

    def load(position: tf.Tensor, label: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        pixels = tf.numpy_function(view, [position], tf.uint8)
        return tf.ensure_shape(pixels, (side, side, 3)), label

    def mix_batch(first: int, pixels: Any, labels: Any) -> tuple[Any, ...]:
        own = samples[first : first + len(labels)]
        return more.mix(pixels, own), *(more.targets(labels, own) or ())[1:]

    def mix(number: tf.Tensor, batch: Any) -> tuple[tf.Tensor, Any]:
        inputs, types = [number * config.batch_size, *batch], (tf.uint8, tf.int64, tf.float32)
        shapes = (batch[0].shape, batch[1].shape, batch[1].shape)
        pixels, *second = map(tf.ensure_shape, tf.numpy_function(mix_batch, inputs, types), shapes)
        return pixels, (batch[1], *second)

    labels = split.labels[[sample.item for sample in samples]]
    dataset = tf.data.Dataset.from_tensor_slices((np.arange(len(samples)), labels))
    dataset = dataset.map(tf.autograph.experimental.do_not_convert(load), tf.data.AUTOTUNE)
    if is_training and more.mixes:  # within each replica's batch, whatever `size` is
        by_replica = dataset.batch(config.batch_size, drop_remainder=True).enumerate()
        dataset = by_replica.map(tf.autograph.experimental.do_not_convert(mix)).unbatch()
    try:
        for pixels, own_labels in dataset.batch(size, drop_remainder=True).prefetch(2):
            watchdog.heartbeat()
            yield pixels, own_labels
    except tf.errors.OpError:
        if failures:  # TensorFlow wraps it in a traceback
            raise failures[0] from None
        raise


def padded_batches(
    config: Config, group: ProcessGroup, split: Split
) -> Iterator[tuple[list[int], Any, Any]]:
    """Yield this worker's items, pixels and labels, padded to batches of one size on all."""
    size = min(config.batch_size, len(split))
    plan = order.evaluation_batches(len(split), size, group.rank, group.size)
    plan += [[]] * (order.steps_per_epoch(len(split), size, group.size) - len(plan))
    filled = [sample for own in plan for sample in own + [Sample(0)] * (size - len(own))]
    for own, (pixels, labels) in zip(plan, batches(config, split, filled, size), strict=True):
        yield [sample.item for sample in own], pixels, labels
