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
from tensorflow_epl_resnet.distributed.process_group import ProcessGroup
from tensorflow_epl_resnet.engine import optimizers

CLASSES, _IMAGES = 10000, 64


def batches(config: Config, group: ProcessGroup) -> Iterator[tuple[tf.Tensor, tf.Tensor]]:
    random = np.random.default_rng([config.seed, group.rank // config.stages])
    pixels = 255 * random.random((_IMAGES, config.image_size, config.image_size, 3), np.float32)
    labels = random.integers(config.class_num or CLASSES, size=_IMAGES)
    for start in itertools.count(0, config.batch_size):
        chosen = np.arange(start, start + config.batch_size) % _IMAGES
        yield tf.constant(pixels[chosen]), tf.constant(labels[chosen])


def train(config: Config, group: ProcessGroup) -> None:
    trainer = optimizers.build(config, config.class_num or CLASSES)
    group.info(
        f"{config.model} on mock data (random images; --data DIR trains on real ones): "
        f"{group.size} x {group.device}, {optimizers.describe(config)}"
    )
    for index, batch in zip(range(config.steps), batches(config, group), strict=False):
        started = time.perf_counter()
        loss = float(trainer.step(*batch))
        watchdog.heartbeat()
        group.info(f"[Iteration {index} ], Time: {time.perf_counter() - started:.4} .")
        group.info(f"loss {loss:.4f}")
        if not (math.isfinite(loss) or trainer.may_overflow):
            raise RunError("the loss is not finite. Lower --lr.")
    if trainer.may_overflow:
        skipped = int(trainer.loss_scale.skipped_steps)
        group.info(f"{skipped} of {config.steps} steps overflowed in float16 and were skipped.")
    group.info("[Finished]")
