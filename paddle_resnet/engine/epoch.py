"""An epoch of training steps."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import paddle

from common.errors import RunError
from common.images.tuning import weight_average
from common.run.steps import Steps
from paddle_resnet.dataloading.loader import Batch
from paddle_resnet.distributed.process_group import ProcessGroup
from paddle_resnet.engine import optimizers
from paddle_resnet.engine.meters import Clock, keyed
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.engine.program import FETCHES, Program


def train_one_epoch(
    program: Program, batches: Iterator[Batch], count: int, steps: Steps, save: Callable[[], None]
) -> dict[str, float]:
    """Do what is left of `count` steps; return the mean fetches of all, and the speed."""
    config, group, log, epoch = program.config, program.group, steps.log, steps.progress.next_epoch
    clock, profiler = Clock(steps.progress.step), Profiler(group.gpu is not None)
    batches = clock.waiting_for(steps.time_batches(batches))
    per_step = config.batch_size * program.micro_batches * group.size
    total, updates = paddle.zeros([len(FETCHES)]), 0
    program.set_training()
    program.swap_average()
    if own := steps.restore_replica_state():
        program.set_own_statistics(own["statistics"])
        total, updates = paddle.to_tensor(own["total"], "float32"), int(own["updates"][0])
    for step in (left := steps.begin(profiler.steps(count), per_step)):
        update = (epoch - config.gradient_epochs.start) * count + step
        with profiler.step(step, "Training"):
            with profiler.range(step, "LR Step"):
                lr = optimizers.learning_rate(config, update, count)
                program.optimizer.set_lr(lr)
            fetched = program.step(batches)
            if program.average:
                program.average.update(weight_average.compute_decay(config, update))
        if fetched is not None:
            total, updates = total + fetched, updates + 1
        if fetched is not None and (step + 1) % config.print_interval == 0:  # it makes a GPU wait
            latest = _read(fetched, group, epoch) | {"lr": lr} | clock.lap(step + 1, per_step)
            log.record([epoch, step + 1], keyed("train", latest))
            log.advance(0, latest["loss"])
        if steps.end(np.nan if fetched is None else fetched[0], lr):
            own = {"statistics": program.own_statistics(), "total": total.numpy()}
            steps.save(own | {"updates": [updates]}, partial(_save_inside, program, epoch, save))
    program.average_statistics()
    program.swap_average()
    means = _read(total / updates, group, epoch)
    _check_weights(program, epoch)
    return means | clock.total(len(left) * per_step)


def _save_inside(program: Program, epoch: int, save: Callable[[], None]) -> None:
    """As between epochs, the checkpoint's network is the moving average."""
    _check_weights(program, epoch)
    swap = program.average.swap if program.average else lambda: None
    swap()
    save()
    swap()


def _check_weights(program: Program, epoch: int) -> None:
    if not all(np.isfinite(values).all() for values in program.network.weights().values()):
        raise _diverged("a weight", epoch)


def _read(fetched: paddle.Tensor, group: ProcessGroup, epoch: int) -> dict[str, float]:
    values = group.all_reduce_sum(fetched) / group.size
    if not np.isfinite(values).all():
        raise _diverged("the loss", epoch)
    return dict(zip(FETCHES, values.tolist(), strict=True))


def _diverged(what: str, epoch: int) -> RunError:
    return RunError(
        f"{what} is not finite in epoch {epoch}, so training stopped; earlier checkpoints are "
        "kept. Start a run with a lower --lr or more --warmup-epochs (with --amp: a lower "
        "--scale-loss)."
    )
