"""resnet_dp.py and resnet_split.py as the reference has them: a few steps on random images."""

import itertools
import math
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from common import watchdog
from common.errors import RunError
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.dataloading.loader import Batch
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import strategies
from tensorflow_epl_resnet.engine.loss_log import format_iteration_line

_DEFAULT_CLASS_COUNT = 10000  # as in the reference
_IMAGE_COUNT = 64


def count_classes(config: Config) -> int:
    return config.class_num or _DEFAULT_CLASS_COUNT


def generate_batches(config: Config, group: ProcessGroup) -> Iterator[Batch]:
    """Yield endless batches that cycle through a few random images with random labels.

    Each copy of the network has images of its own. The workers that run the stages of one pipeline
    form one copy, and so get the same images.
    """
    copy_index = group.rank // config.stages
    generator = np.random.default_rng([config.seed, copy_index])
    shape = (_IMAGE_COUNT, config.image_size, config.image_size, 3)
    pixels = 255 * generator.random(shape, np.float32)
    labels = generator.integers(count_classes(config), size=_IMAGE_COUNT)
    for start in itertools.count(0, config.batch_size):
        indices = np.arange(start, start + config.batch_size) % _IMAGE_COUNT
        yield tf.constant(pixels[indices]), tf.constant(labels[indices])


def train(config: Config, group: ProcessGroup) -> None:
    """Train for --steps steps and print the reference's lines. Nothing is saved."""
    trainer = strategies.build_trainer(config, count_classes(config))
    group.info(
        f"{config.model} on mock data (random images; --data DIR trains on real ones): "
        f"{group.size} x {group.device}, {strategies.describe(config)}"
    )
    batches = itertools.islice(generate_batches(config, group), config.steps)
    for iteration, (pixels, labels) in enumerate(batches):
        started = time.perf_counter()
        loss = float(trainer.step(pixels, labels))
        watchdog.heartbeat()  # shows that this process does not hang
        group.info(format_iteration_line(iteration, time.perf_counter() - started))
        group.info(f"loss {loss:.4f}")
        # In float16 an overflow is expected now and then, and only skips its step.
        if not math.isfinite(loss) and not trainer.may_overflow:
            raise RunError("the loss is not finite. Lower --lr.")
    if trainer.may_overflow:
        skipped = int(trainer.loss_scale.skipped_steps)
        group.info(f"{skipped} of {config.steps} steps overflowed in float16 and were skipped.")
    group.info("[Finished]")
