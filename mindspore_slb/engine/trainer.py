"""The training loop: `ms.Model` runs the search, and another one the epochs after the end flag."""

from collections.abc import Callable, Iterator

import numpy as np

from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.logging import Log
from mindspore_slb.config import FLOAT
from mindspore_slb.dataloading import loader
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.engine import accumulation, callbacks, checkpointing, evaluation, optimizers
from mindspore_slb.engine.calibration import Calibrator
from mindspore_slb.engine.checkpointing import Run
from mindspore_slb.modeling import resnet, slb
from mindspore_slb.modeling.quant_types import Arrays


class Trainer:
    def __init__(self, run: Run, log: Log) -> None:
        self.run, self.log, self.calibrator = run, log, Calibrator(run)
        self.classifier = evaluation.Classifier(run.config, slb.hard_weights(run.network))
        replicas = run.config.replicas or run.group.size
        self.batches = replicas // run.group.size  # of this process in a step
        self.per_epoch = run.schedule.steps_per_epoch * run.config.batch_size * replicas
        has_teacher = run.config.distill and run.teacher
        self.teacher = resnet.as_teacher(run.config.model, run.teacher) if has_teacher else None

    def train(self) -> None:
        """Train and save the remaining epochs, for a program that has no `TrainingRun`."""

        def end_epoch(losses: dict[str, float]) -> None:
            weights, scores = self.evaluate(losses)
            self.run.progress.finish_epoch(self.per_epoch, **scores)
            if self.run.group.is_main:
                checkpointing.save_checkpoint(self.run, weights)
            self.log.epoch(self.run.progress.history[-1], self.run.config.epochs)

        for epochs, boost in self.phases():
            self.train_epochs(epochs, boost, end_epoch)

    def phases(self) -> Iterator[tuple[range, str]]:
        """Yield the epochs and the boost mode of the search, end it, then yield those after it."""
        run, epochs = self.run, self.run.config.epochs
        end_flag = max(run.schedule.search_epochs, run.first_epoch)
        done = run.progress.next_epoch * self.per_epoch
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
        if left == epochs:
            run.optimizer_state = checkpointing.only_momentum(run.optimizer_state)
        optimizers.restore(model, run.optimizer_state)

        def after_epoch(losses: dict[str, float]) -> None:
            run.optimizer_state = optimizers.optimizer_state(model)
            end_epoch(losses)

        hooks = [
            callbacks.SearchSchedule(run.network, run.schedule, left.start * steps, self.batches),
            callbacks.Monitor(
                run.schedule, left.start * steps, self.log, after_epoch, self.batches
            ),
        ]
        if self.batches > 1:
            hooks.insert(0, accumulation.Accumulation(model.train_network, run.network))
        count = len(left) * steps * self.batches
        plan = loader.training_plan(config, run.group, len(run.data.tuned), left)
        outside = Teacher(config.teacher, run.data.classes) if config.teacher else None
        with loader.dataset(config, run.data.tuned, plan, count, outside) as batches:
            if run.group.device == "cpu" or config.data_sink is False:
                model.train(1, batches, hooks, dataset_sink_mode=False)
            else:  # a step at a time, since callbacks run only between sunk parts
                model.train(count, batches, hooks, dataset_sink_mode=True, sink_size=1)

    def evaluate(self, results: dict[str, float]) -> tuple[Arrays, dict[str, dict[str, float]]]:
        """Return the quantised weights after an epoch, and its scores by split."""
        run, epoch = self.run, self.run.progress.next_epoch
        is_searching = run.config.quant_type != FLOAT and epoch < run.schedule.search_epochs
        is_fitted = epoch < run.schedule.fitted_epochs
        is_due = (epoch + 1) % run.config.eval_interval == 0 or epoch + 1 == run.config.epochs
        is_scored = len(run.data.val) and (is_due or is_fitted)
        self._average_statistics()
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

    def _average_statistics(self) -> None:
        """Average BN's statistics and A8's ranges, which each rank measured on its own batches."""
        own = {
            p.name: p.asnumpy()
            for p in self.run.network.get_parameters()
            if accumulation.is_statistic(p.name)
        }
        resnet.load(self.run.network, self.run.group.mean(own), whole=False)

    def _score(
        self, weights: Arrays, epoch: int, mode: str, may_overflow: bool = False
    ) -> dict[str, float]:
        resnet.load(self.classifier.network, weights)
        val, group = self.run.data.val, self.run.group
        scores = self.classifier.score(val, group, self.log, may_overflow).scores()
        self.log.record([epoch], {f"{mode}.{key}": value for key, value in scores.items()})
        return scores
