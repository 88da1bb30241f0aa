"""One epoch of training."""

import itertools
import math
import statistics
import time

from common.data import order
from common.errors import RunError
from common.logging import Log
from tensorflow_epl_resnet.dataloading import loader
from tensorflow_epl_resnet.engine import checkpointing
from tensorflow_epl_resnet.engine.checkpointing import Run


def train_one_epoch(run: Run, epoch: int, steps: int, log: Log) -> dict[str, float]:
    config, group, trainer, train = run.config, run.group, run.trainer, run.data.train
    replicas, skipped = config.replicas or 1, int(trainer.loss_scale.skipped_steps)
    shape = (len(train), config.batch_size, replicas)
    plan = order.training_batches(*shape, config.seed, epoch, group.rank, group.size)
    samples, per_step = list(itertools.chain(*plan)), config.batch_size * replicas
    losses, marks = [], [time.perf_counter()]
    batches = loader.batches(config, train, samples, per_step // group.size)
    for index, batch in enumerate(batches, epoch * steps):
        loss = float(trainer.step(*batch))
        if math.isfinite(loss):
            losses.append(loss)
        elif not trainer.may_overflow:
            raise checkpointing.diverged(f"the loss of step {index} is")
        marks.append(time.perf_counter())
        line = f"[Iteration {index} ], Time: {marks[-1] - marks[-2]:.4} ."
        log.record([epoch, index % steps], {"train.loss": loss}, line)
        log.advance(per_step, loss)
    if not losses:
        raise checkpointing.diverged("every loss of an epoch was")
    is_stuck = not (config.amp_level and trainer.loss_scale.is_dynamic)
    if is_stuck and int(trainer.loss_scale.skipped_steps) - skipped == steps:
        raise RunError(
            "every step of an epoch overflowed in float16. Start a run with --amp-loss-scale "
            "dynamic, or a lower --communication-fp16-scale."
        )
    return {"loss": statistics.fmean(losses), "ips": steps * per_step / (marks[-1] - marks[0])}
