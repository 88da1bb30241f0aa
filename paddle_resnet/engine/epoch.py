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
from paddle_resnet.engine.meters import EpochTimer, format_for_log
from paddle_resnet.engine.objective import METRIC_NAMES
from paddle_resnet.engine.profiler import Profiler
from paddle_resnet.engine.program import Trainer


def train_one_epoch(
    trainer: Trainer,
    batches: Iterator[Batch],
    steps_per_epoch: int,
    tracker: Steps,
    save: Callable[[], None],
) -> dict[str, float]:
    """Train the steps that are left of the epoch. Return its mean loss and accuracies, and speed.

    `tracker` knows the position in the run, and says when to `save` a checkpoint between two steps.

    With --ema-decay, the network holds the moving average of the weights between epochs. So the
    trained weights are swapped in before the first step, and out again after the last.
    """
    config = trainer.config
    epoch = tracker.progress.next_epoch
    images_per_step = trainer.images_per_step
    timer = EpochTimer(tracker.progress.step)
    profiler = Profiler(on_gpu=trainer.group.has_gpu)
    # The tracker times the wait for the run's curves, and the timer for the lines of the log.
    batches = timer.time_batches(tracker.time_batches(batches))

    trainer.set_training_mode()
    trainer.swap_average()  # the network now holds the trained weights
    metric_sums = paddle.zeros([len(METRIC_NAMES)])
    updates = 0  # the steps that AMP has not skipped
    if saved := tracker.restore_replica_state():  # the run resumes inside this epoch
        trainer.set_rank_statistics(saved["statistics"])
        metric_sums = paddle.to_tensor(saved["total"], "float32")
        updates = int(saved["updates"][0])

    # The schedule counts only epochs that use the optimiser, which are the `gradient_epochs`.
    steps_before = (epoch - config.gradient_epochs.start) * steps_per_epoch
    remaining_steps = tracker.begin(profiler.limit_steps(steps_per_epoch), images_per_step)
    for step in remaining_steps:
        with profiler.mark_step(step, "Training"):
            with profiler.mark_range(step, "LR Step"):
                lr = optimizers.compute_learning_rate(config, steps_before + step, steps_per_epoch)
                trainer.optimizer.set_lr(lr)
            metrics = trainer.step(batches)
            if trainer.average:
                trainer.average.update(weight_average.compute_decay(config, steps_before + step))

        if metrics is not None:  # None if the step overflowed in float16 and was skipped
            metric_sums = metric_sums + metrics
            updates += 1
            if (step + 1) % config.print_interval == 0:  # reading the metrics makes a GPU wait
                values = _average_over_ranks(metrics, trainer.group, epoch)
                values["lr"] = lr
                values |= timer.end_lap(step + 1, images_per_step)
                tracker.log.record([epoch, step + 1], format_for_log("train", values))
                # Shows the loss beside the progress bar, and moves the bar by 0 images.
                tracker.log.advance(0, values["loss"])

        loss = np.nan if metrics is None else metrics[METRIC_NAMES.index("loss")]
        is_time_to_save = tracker.end(loss, lr)
        if is_time_to_save:
            rank_state = {
                "statistics": trainer.get_rank_statistics(),
                "total": metric_sums.numpy(),
                "updates": np.array([updates]),
            }
            tracker.save(rank_state, partial(_save_inside_epoch, trainer, epoch, save))

    trainer.average_statistics_over_ranks()
    trainer.swap_average()  # the network now holds the moving average
    means = _average_over_ranks(metric_sums / updates, trainer.group, epoch)
    _check_weights_are_finite(trainer, epoch)
    return means | timer.end_epoch(len(remaining_steps) * images_per_step)


def _save_inside_epoch(trainer: Trainer, epoch: int, save: Callable[[], None]) -> None:
    """Call `save` between two steps, with any moving average swapped into the network.

    The checkpoint then has the same form as one that is written between epochs.
    """
    _check_weights_are_finite(trainer, epoch)
    if trainer.average:
        trainer.average.swap()
    save()
    if trainer.average:
        trainer.average.swap()


def _check_weights_are_finite(trainer: Trainer, epoch: int) -> None:
    weights = trainer.network.copy_weights()
    if not all(np.isfinite(values).all() for values in weights.values()):
        raise _create_divergence_error("a weight", epoch)


def _average_over_ranks(
    metrics: paddle.Tensor, group: ProcessGroup, epoch: int
) -> dict[str, float]:
    """Return the ranks' mean of each metric by its name, and stop the run if one is not finite."""
    means = group.all_reduce_sum(metrics) / group.size
    if not np.isfinite(means).all():
        raise _create_divergence_error("the loss", epoch)
    return dict(zip(METRIC_NAMES, means.tolist(), strict=True))


def _create_divergence_error(what: str, epoch: int) -> RunError:
    return RunError(
        f"{what} is not finite in epoch {epoch}, so training stopped; earlier checkpoints are "
        "kept. Start a run with a lower --lr or more --warmup-epochs (with --amp: a lower "
        "--scale-loss)."
    )
