"""Batches through `tf.data`. Pillow decodes, so that files are read as in the other apps.

A `Sample` is an image's index in its split and, in training, the seed of its augmentation.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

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

PREFETCHED_BATCHES = 2

# Pixels and labels. After mixup or CutMix the labels are a tuple: the first ones, the second ones,
# and the weights of the second ones.
Batch = tuple[tf.Tensor, Any]


class EvaluationBatch(NamedTuple):
    indices: list[int]  # in the split, of the first images; any further ones are padding
    pixels: tf.Tensor
    labels: tf.Tensor


def load_batches(
    config: Config,
    split: Split,
    samples: Sequence[Sample],
    batch_size: int,
    *,
    with_pixels: bool = True,
) -> Iterator[Batch]:
    """Yield the samples' pixels and labels in order, in batches of `batch_size`.

    That size must divide the number of samples. Training samples, which have a `draw` to seed their
    augmentation, are augmented; others get the test transform. If `with_pixels` is false the images
    are zeros, which spares a pipeline's later stages the decoding.
    """
    is_training = bool(samples) and samples[0].draw is not None
    image_size = config.training_image_size if is_training else config.image_size
    image_shape = (image_size, image_size, 3)
    augmentation = Augmentation(config, image_size)
    read_errors: list[RunError] = []

    def read_pixels(position: int) -> NDArray[np.uint8]:
        if not with_pixels:
            return np.zeros(image_shape, np.uint8)
        sample = samples[position]
        try:
            image = split.image(sample.item)
        except RunError as error:
            read_errors.append(error)
            raise
        if not is_training:
            return config.test_transform.view(image)
        crop = draw_random_view(image, image_size, sample.generator(), config)
        return augmentation.apply(crop, sample)

    @tf.autograph.experimental.do_not_convert
    def load_example(position: tf.Tensor, label: tf.Tensor) -> Batch:
        pixels = tf.numpy_function(read_pixels, [position], tf.uint8)
        return tf.ensure_shape(pixels, image_shape), label

    labels = split.labels[[sample.item for sample in samples]]
    dataset = tf.data.Dataset.from_tensor_slices((np.arange(len(samples)), labels))
    dataset = dataset.map(load_example, tf.data.AUTOTUNE)
    if is_training and augmentation.mixes:  # by mixup or CutMix
        dataset = _mix_images(dataset, samples, augmentation, config.batch_size)
    dataset = dataset.batch(batch_size, drop_remainder=True).prefetch(PREFETCHED_BATCHES)
    try:
        for batch in dataset:
            watchdog.heartbeat()  # shows that this process does not hang
            yield batch
    except tf.errors.OpError:
        if read_errors:  # TensorFlow has buried that message in a traceback
            raise read_errors[0] from None
        raise


def _mix_images(
    dataset: Any, samples: Sequence[Sample], augmentation: Augmentation, replica_batch_size: int
) -> Any:
    """Apply mixup or CutMix to a dataset of single examples.

    Images are mixed within each replica's batch, so the result is the same for any worker count.
    """

    def mix_arrays(start: int, pixels: Any, labels: Any) -> tuple[Any, Any, Any]:
        """Mix the batch that begins at `samples[start]`.

        It returns the mixed pixels, and for each image the label and the weight of the second image
        that went into it.
        """
        batch_samples = samples[start : start + len(labels)]
        mixed_pixels = augmentation.mix(pixels, batch_samples)
        targets = augmentation.targets(labels, batch_samples)
        assert targets is not None, "these are training samples, and the augmentation mixes"
        _, second_labels, second_weights = targets
        return mixed_pixels, second_labels, second_weights

    @tf.autograph.experimental.do_not_convert
    def mix_batch(batch_index: tf.Tensor, batch: Batch) -> Batch:
        """Run `mix_arrays` inside the dataset, and give its results their static shapes."""
        pixels, labels = batch
        mixed_pixels, second_labels, second_weights = tf.numpy_function(
            mix_arrays,
            [batch_index * replica_batch_size, pixels, labels],
            (tf.uint8, tf.int64, tf.float32),
        )
        mixed_pixels = tf.ensure_shape(mixed_pixels, pixels.shape)
        second_labels = tf.ensure_shape(second_labels, labels.shape)
        second_weights = tf.ensure_shape(second_weights, labels.shape)
        return mixed_pixels, (labels, second_labels, second_weights)

    replica_batches = dataset.batch(replica_batch_size, drop_remainder=True)
    return replica_batches.enumerate().map(mix_batch).unbatch()


def load_evaluation_batches(
    config: Config, group: ProcessGroup, split: Split
) -> Iterator[EvaluationBatch]:
    """Yield this worker's share of a split, padded with the split's first image.

    All workers get as many batches of one size, as a split classifier's collectives require.
    """
    batch_size = min(config.batch_size, len(split))
    real_batches = order.list_evaluation_batches(len(split), batch_size, group.rank, group.size)
    # A worker whose share has ended early gets empty batches, which become all padding.
    while len(real_batches) < order.count_steps_per_epoch(len(split), batch_size, group.size):
        real_batches.append([])

    padded_samples = []
    for real_samples in real_batches:
        padding = [Sample(0)] * (batch_size - len(real_samples))
        padded_samples += real_samples + padding

    batches = load_batches(config, split, padded_samples, batch_size)
    for real_samples, (pixels, labels) in zip(real_batches, batches, strict=True):
        yield EvaluationBatch([sample.item for sample in real_samples], pixels, labels)
