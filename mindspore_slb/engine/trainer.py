"""The training loop: `ms.Model` runs the search, and another one the epochs after the end flag."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.run.steps import Steps
from mindspore_slb.config import FLOAT
from mindspore_slb.dataloading import loader
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.engine import accumulation, callbacks, checkpointing, evaluation, optimizers
from mindspore_slb.engine.calibration import Calibrator
from mindspore_slb.engine.checkpointing import Run
from mindspore_slb.modeling import resnet, slb
from mindspore_slb.modeling.quant_types import Arrays


class Trainer:
    def __init__(self, run: Run, steps: Steps) -> None:
        self.run, self.steps, self.log, self.calibrator = run, steps, steps.log, Calibrator(run)
        self.classifier = evaluation.Classifier(run.config, slb.hard_weights(run.network))
        replicas = run.config.replicas or run.group.size
        self.batches = replicas // run.group.size  # of this process in a step
        self.per_epoch = run.schedule.steps_per_epoch * run.config.batch_size * replicas
        has_teacher = run.config.distill and run.teacher
        self.teacher = resnet.as_teacher(run.config.model, run.teacher) if has_teacher else None

    def phases(self) -> Iterator[tuple[range, str]]:
        """Yield the epochs and the boost mode of the search, end it, then yield those after it."""
        run, epochs = self.run, self.run.config.epochs
        end_flag = max(run.schedule.search_epochs, run.first_epoch)
        done = int(
            (run.progress.next_epoch + run.progress.step / run.schedule.steps_per_epoch)
            * self.per_epoch
        )
        with self.log.progress("training", epochs * self.per_epoch, done):
            yield range(run.first_epoch, end_flag), run.config.boost_mode
            slb.end_search(run.network)
            yield range(end_flag, epochs), "O0"  # no convolution is left to freeze

    def train_epochs(
        self, epochs: range, boost: str, end_epoch: Callable[[dict[str, float]], None]
    ) -> None:
        """Run what is left of a phase in one call of `ms.Model`, so that it compiles once."""
        run, steps = self.run, self.run.schedule.steps_per_epoch
        config, left = run.config, range(run.progress.next_epoch, epochs.stop)
        if not left:
            return
        rates = run.schedule.learning_rates()[epochs.start * steps : epochs.stop * steps]
        model = optimizers.build(
            config, run.network, rates.tolist(), boost, self.teacher, self.batches
        )
        if (first := left.start * steps + run.progress.step) == epochs.start * steps:
            run.optimizer_state = checkpointing.only_momentum(run.optimizer_state)
        optimizers.restore(model, run.optimizer_state)
        if own := self.steps.restore_replica_state():
            self._set_statistics(own["statistics"])

        def after_epoch(losses: dict[str, float]) -> None:
            run.optimizer_state = optimizers.optimizer_state(model)
            end_epoch(losses)

        save = partial(self._save_inside, model)
        hooks = [
            callbacks.SearchSchedule(run.network, run.schedule, first, self.batches),
            callbacks.Monitor(run.schedule, self.steps, save, after_epoch, self.batches),
        ]
        if self.batches > 1:
            hooks.insert(0, accumulation.Accumulation(model.train_network, run.network))
        count = (epochs.stop * steps - first) * self.batches
        plan = loader.training_plan(
            config, run.group, len(run.data.finetune_split), left, run.progress.step
        )
        outside = Teacher(config.teacher, run.data.classes) if config.teacher else None
        with loader.dataset(config, run.data.finetune_split, plan, count, outside) as batches:
            if run.group.device == "cpu" or config.data_sink is False:
                model.train(1, batches, hooks, dataset_sink_mode=False)
            else:  # a step at a time, since callbacks run only between sunk parts
                model.train(count, batches, hooks, dataset_sink_mode=True, sink_size=1)

    def _save_inside(self, model: Any, losses: list[float]) -> None:
        def write() -> None:
            self.run.optimizer_state = optimizers.optimizer_state(model)
            checkpointing.save_checkpoint(self.run, slb.hard_weights(self.run.network))

        self.steps.save({"statistics": self._statistics(), "losses": losses}, write)

    def evaluate(self, results: dict[str, float]) -> tuple[Arrays, dict[str, dict[str, float]]]:
        """Return the quantised weights after an epoch, and its scores by split."""
        run, epoch = self.run, self.run.progress.next_epoch
        is_searching = run.config.quant_type != FLOAT and epoch < run.schedule.search_epochs
        is_fitted = epoch < run.schedule.fitted_epochs
        is_due = (epoch + 1) % run.config.eval_interval == 0 or epoch + 1 == run.config.epochs
        is_scored = len(run.data.val) and (is_due or is_fitted)
        self._set_statistics(run.group.all_reduce_sum(self._statistics()) / run.group.size)
        scores = {}
        if results:
            scores["train"] = results | {"loss": self._mean_over_ranks(results["loss"])}
        if is_searching and is_scored and not is_fitted:
            scores["soft"] = self._score(slb.soft_weights(run.network), epoch, "soft")
        weights = slb.hard_weights(run.network)
        is_warm = run.config.quant_type != FLOAT and epoch >= run.schedule.cold_epochs
        steps = run.schedule.steps_per_epoch
        lags = run.progress.needs_recalibration(run.config, steps, resnet.BN_DECAY)
        lags = lags and not (run.config.keeps_statistics or is_fitted)
        if lags or (run.config.enable_bn_calibration and is_warm):
            weights |= self.calibrator.measure(weights, epoch)
            resnet.load(run.network, weights, whole=False)
        if is_scored:
            scores["val"] = self._score(weights, epoch, "val", may_overflow=is_searching)
        return weights, scores

    def score(self, split: Split) -> ClassificationMetrics:
        resnet.load(self.classifier.network, slb.hard_weights(self.run.network))
        return self.classifier.score(split, self.run.group, self.log)

    def _mean_over_ranks(self, value: float) -> float:
        return float(self.run.group.all_reduce_sum(np.array([value]))[0] / self.run.group.size)

    def _statistics(self) -> Any:
        """Return BN's statistics and A8's ranges, which each rank measures on its own batches."""
        return np.concatenate([p.asnumpy() for p in accumulation.statistics(self.run.network)])

    def _set_statistics(self, values: Any) -> None:
        for parameter in accumulation.statistics(self.run.network):
            own, values = np.split(values, [parameter.size])
            slb.assign(parameter, own.astype(np.float32))

    def _score(
        self, weights: Arrays, epoch: int, mode: str, may_overflow: bool = False
    ) -> dict[str, float]:
        resnet.load(self.classifier.network, weights)
        val, group = self.run.data.val, self.run.group
        scores = self.classifier.score(val, group, self.log, may_overflow).scores()
        self.log.record([epoch], {f"{mode}.{key}": value for key, value in scores.items()})
        return scores
