"""An epoch of training steps.

With --ema-decay, the trainer keeps a moving average of the weights. Between epochs the network
holds that average, and during the steps the trained weights.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from common.errors import RunError
from common.images.tuning import weight_average
from common.logging import Log
from common.run.steps import Steps
from pytorch_fixres_npu.dataloading.batches import Batch
from pytorch_fixres_npu.engine import optimizers
from pytorch_fixres_npu.engine.trainer import Trainer


def train_one_epoch(
    trainer: Trainer,
    batches: Iterator[Batch],
    step_count: int,
    steps: Steps,
    save_checkpoint: Callable[[], None],
) -> dict[str, float]:
    """Do what is left of an epoch, and return its mean loss, its top-1 and the images per second.

    `steps` is the run's counter: it knows where a resumed epoch stopped, and when to save.
    """
    config = trainer.config
    epoch = steps.progress.next_epoch
    batches = steps.time_batches(batches)
    printer = _ProgressPrinter(trainer, steps.log, epoch, steps.progress.step)
    step_scores: list[torch.Tensor] = []  # [loss, top-1] of each step, left on the device
    trainer.set_training()
    trainer.swap_average()  # now the network has the trained weights
    # If the run resumes inside this epoch, this is the `rank_state` that is saved below.
    if rank_state := steps.restore_replica_state():
        trainer.restore_rank_statistics(rank_state["statistics"])
        earlier_scores = torch.from_numpy(rank_state["results"]).float()
        step_scores.extend(earlier_scores.to(trainer.group.device.place))

    for step in steps.begin(step_count, trainer.images_per_step):
        global_step = (epoch - config.gradient_epochs.start) * step_count + step
        lr = optimizers.learning_rate(config, global_step, step_count)
        # A seed for each step gives a resumed run the same dropout.
        torch.manual_seed(hash((config.seed, global_step, trainer.group.rank)))
        step_scores.append(trainer.step(batches, lr))
        if trainer.average:
            trainer.average.update(weight_average.compute_decay(config, global_step))
        if (step + 1) % config.print_interval == 0:  # reading the loss makes the device wait
            printer.print_line(step + 1, step_scores[-config.print_interval :], lr)
        loss = step_scores[-1][0]
        is_save_due = steps.end(loss, lr)
        if is_save_due:
            rank_state = {
                "statistics": trainer.pack_rank_statistics(),
                "results": torch.stack(step_scores).cpu().numpy(),
            }
            steps.save(rank_state, partial(_save_inside_epoch, trainer, epoch, save_checkpoint))

    trainer.average_statistics()
    trainer.swap_average()  # now it has their average again
    means = _average_scores(step_scores, trainer, epoch)
    _require_finite_weights(trainer, epoch)
    return means | {"ips": steps.speed()}


class _ProgressPrinter:
    """Logs the reference's line of progress, with the loss and the speed since the last line."""

    def __init__(self, trainer: Trainer, log: Log, epoch: int, steps_done: int) -> None:
        self._trainer = trainer
        self._log = log
        self._epoch = epoch
        self._last_step = steps_done
        self._last_time = time.perf_counter()

    def print_line(self, steps_done: int, recent_scores: list[torch.Tensor], lr: float) -> None:
        """Log the mean loss of the `recent_scores`, which has each step's [loss, top-1]."""
        loss = _average_scores(recent_scores, self._trainer, self._epoch)["loss"]
        step_seconds = (time.perf_counter() - self._last_time) / (steps_done - self._last_step)
        speed = self._trainer.images_per_step / step_seconds
        values = {"train.loss": loss, "train.lr": lr, "train.ips": speed}
        line = f"[{self._epoch:02}, {steps_done - 1:05}] loss: {loss:.3f} time: {step_seconds:.3f}"
        self._log.record([self._epoch, steps_done], values, line)
        self._log.advance(0, loss)  # shows the loss, and moves the progress bar by 0 images
        self._last_step = steps_done
        self._last_time = time.perf_counter()


def _save_inside_epoch(trainer: Trainer, epoch: int, save_checkpoint: Callable[[], None]) -> None:
    """Save with the moving average in the network, as a checkpoint between epochs has it."""
    _require_finite_weights(trainer, epoch)
    if trainer.average:
        trainer.average.swap()
    save_checkpoint()
    if trainer.average:
        trainer.average.swap()


def _require_finite_weights(trainer: Trainer, epoch: int) -> None:
    if not all(tensor.isfinite().all() for tensor in trainer.network.state_dict().values()):
        raise _make_divergence_error("a weight", epoch)


def _average_scores(
    step_scores: list[torch.Tensor], trainer: Trainer, epoch: int
) -> dict[str, float]:
    """Return the mean loss and top-1 of these steps over all ranks. Every rank must call it."""
    rows = torch.stack(step_scores).cpu().numpy()  # [steps, 2]: the loss and the top-1
    if trainer.scaler.is_enabled():  # the scaler skipped, and counted, the steps that overflowed
        rows = rows[np.isfinite(rows[:, 0])]
    sums_and_count = np.array([*rows.sum(axis=0), len(rows)])
    loss_sum, top1_sum, count = trainer.group.all_reduce_sum(sums_and_count)
    if count == 0 or not np.isfinite(loss_sum):
        raise _make_divergence_error("the loss", epoch)
    return {"loss": float(loss_sum / count), "top1": float(top1_sum / count)}


def _make_divergence_error(what: str, epoch: int) -> RunError:
    return RunError(
        f"{what} is not finite in epoch {epoch}, so training stopped; earlier checkpoints are "
        "kept. Start a run with a lower --lr or more --warmup-epochs."
    )
