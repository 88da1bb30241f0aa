"""resnet_dp.py and resnet_split.py as the reference has them: a few steps on random images."""

import itertools
import math
import time
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from common import processes
from common.errors import RunError
from tensorflow_epl_resnet import step
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.runtime import Group

CLASSES, _IMAGES = 10000, 64


def batches(config: Config, group: Group) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    random = np.random.default_rng([config.seed, group.rank])
    pixels = 255 * random.random((_IMAGES, config.image_size, config.image_size, 3), np.float32)
    labels = random.integers(config.class_num or CLASSES, size=_IMAGES)
    for start in itertools.count(0, config.batch_size):
        chosen = np.arange(start, start + config.batch_size) % _IMAGES
        yield tf.constant(pixels[chosen]), tf.constant(labels[chosen])


def train(config: Config, group: Group) -> None:
    trainer = step.build(config, config.class_num or CLASSES)
    group.say(
        f"ResNet-{config.depth} on mock data (random images; --data DIR trains on real ones): "
        f"{group.size} x {group.device}, {step.describe(config)}"
    )
    for index, batch in zip(range(config.steps), batches(config, group), strict=False):
        started = time.perf_counter()
        loss = float(trainer.step(*batch))
        processes.heartbeat()
        group.say(f"[Iteration {index} ], Time: {time.perf_counter() - started:.4} .")
        group.say(f"loss {loss:.4f}")
        if not (math.isfinite(loss) or trainer.may_overflow):
            raise RunError("the loss is not finite. Lower --learning-rate.")
    if trainer.may_overflow:
        skipped = int(trainer.loss_scale.skipped_steps)
        group.say(f"{skipped} of {config.steps} steps overflowed in float16 and were skipped.")
    group.say("[Finished]")
