"""An epoch of training steps."""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch

from common.errors import RunError
from common.images.tuning import weight_average
from common.run.steps import Steps
from pytorch_fixres_npu.dataloading.loader import Batch
from pytorch_fixres_npu.engine import optimizers
from pytorch_fixres_npu.engine.trainer import Trainer


def train_one_epoch(
    trainer: Trainer, batches: Iterator[Batch], count: int, steps: Steps, save: Callable[[], None]
) -> dict[str, float]:
    """Do what is left of `count` steps; return the mean loss and top-1 of all, and the speed."""
    config, group, log, epoch = trainer.config, trainer.group, steps.log, steps.progress.next_epoch
    per_step, results = config.batch_size * trainer.micro_batches * group.size, list[torch.Tensor]()
    batches, lap = steps.time_batches(batches), (steps.progress.step, time.perf_counter())
    trainer.set_training()
    trainer.swap_average()
    if own := steps.restore_replica_state():
        trainer.set_own_statistics(own["statistics"])
        results += torch.from_numpy(own["results"]).float().to(group.device.place)
    for step in steps.begin(count, per_step):
        update = (epoch - config.gradient_epochs.start) * count + step
        lr = optimizers.learning_rate(config, update, count)
        torch.manual_seed(hash((config.seed, update, group.rank)))  # for dropout, also on resuming
        results.append(trainer.step(batches, lr))
        if trainer.average:
            trainer.average.update(weight_average.compute_decay(config, update))
        if (step + 1) % config.print_interval == 0:  # reading the loss makes the device wait
            loss = _read(results[-config.print_interval :], trainer, epoch)["loss"]
            seconds = (time.perf_counter() - lap[1]) / (step + 1 - lap[0])
            values = {"train.loss": loss, "train.lr": lr, "train.ips": per_step / seconds}
            line = f"[{epoch:02}, {step:05}] loss: {loss:.3f} time: {seconds:.3f}"
            log.record([epoch, step + 1], values, line)
            log.advance(0, loss)
            lap = (step + 1, time.perf_counter())
        if steps.end(results[-1][0], lr):
            own = {"statistics": trainer.own_statistics()}
            own["results"] = torch.stack(results).cpu().numpy()
            steps.save(own, partial(_save_inside, trainer, epoch, save))
    trainer.average_statistics()
    trainer.swap_average()
    means = _read(results, trainer, epoch)
    _check_weights(trainer, epoch)
    return means | {"ips": steps.speed()}


def _save_inside(trainer: Trainer, epoch: int, save: Callable[[], None]) -> None:
    """As between epochs, the checkpoint's network is the moving average."""
    _check_weights(trainer, epoch)
    swap = trainer.average.swap if trainer.average else lambda: None
    swap()
    save()
    swap()


def _check_weights(trainer: Trainer, epoch: int) -> None:
    if not all(tensor.isfinite().all() for tensor in trainer.network.state_dict().values()):
        raise _diverged("a weight", epoch)


def _read(results: list[torch.Tensor], trainer: Trainer, epoch: int) -> dict[str, float]:
    steps = torch.stack(results).cpu().numpy()
    if trainer.scaler.is_enabled():  # the scaler skipped, and counted, the steps that overflowed
        steps = steps[np.isfinite(steps[:, 0])]
    loss, top1, count = trainer.group.all_reduce_sum(np.array([*steps.sum(axis=0), len(steps)]))
    if not (count and np.isfinite(loss)):
        raise _diverged("the loss", epoch)
    return {"loss": float(loss / count), "top1": float(top1 / count)}


def _diverged(what: str, epoch: int) -> RunError:
    return RunError(
        f"{what} is not finite in epoch {epoch}, so training stopped; earlier checkpoints are "
        "kept. Start a run with a lower --lr or more --warmup-epochs."
    )
