"""The training loop: `ms.Model` runs the search, and another one the epochs after the end flag."""

import numpy as np

from common.log import Log
from mindspore_slb import callbacks, evaluation, loader, model, slb, state, step
from mindspore_slb.calibration import Calibrator, is_bn_statistic
from mindspore_slb.quant_types import FLOAT, Arrays
from mindspore_slb.state import Run


class Trainer:
    def __init__(self, run: Run, log: Log) -> None:
        self.run, self.log, self.calibrator = run, log, Calibrator(run)
        self.classifier = evaluation.Classifier(run.config, slb.hard_weights(run.network))
        self.per_epoch = run.schedule.steps_per_epoch * run.config.batch_size * run.group.size

    def train(self) -> None:
        run, epochs = self.run, self.run.config.epochs
        end_flag = max(run.schedule.search_epochs, run.first_epoch)
        done = run.progress.next_epoch * self.per_epoch
        with self.log.progress("training", epochs * self.per_epoch, done):
            self._phase(range(run.first_epoch, end_flag), run.config.boost_mode)
            slb.end_search(run.network)
            self._phase(range(end_flag, epochs), "O0")  # no convolution is left to freeze

    def _phase(self, epochs: range, boost: str) -> None:
        run, steps = self.run, self.run.schedule.steps_per_epoch
        config, left = run.config, range(run.progress.next_epoch, epochs.stop)
        if not left:
            return
        rates = run.schedule.learning_rates()[epochs.start * steps : epochs.stop * steps]
        trainer = step.build(config, run.network, rates.tolist(), boost)
        if left == epochs:
            run.optimizer_state = state.only_momentum(run.optimizer_state)
        step.restore(trainer, run.optimizer_state)

        def end_epoch(results: dict[str, float]) -> None:
            run.optimizer_state = step.optimizer_state(trainer)
            self._end_epoch(results)

        hooks = [
            callbacks.SearchSchedule(run.network, run.schedule, left.start * steps),
            callbacks.Monitor(run.schedule, left.start * steps, self.log, end_epoch),
        ]
        plan = loader.training_plan(config, run.group, len(run.data.train), left)
        with loader.dataset(config, run.data.train, plan, len(left) * steps) as batches:
            if run.group.device == "cpu" or config.data_sink is False:
                trainer.train(1, batches, hooks, dataset_sink_mode=False)
            else:  # a step at a time, since callbacks run only between sunk parts
                trainer.train(
                    len(left) * steps, batches, hooks, dataset_sink_mode=True, sink_size=1
                )

    def _end_epoch(self, results: dict[str, float]) -> None:
        run, epoch = self.run, self.run.progress.next_epoch
        is_searching = run.config.quant_type != FLOAT and epoch < run.schedule.search_epochs
        self._agree_between_ranks()
        scores = {"train": results | {"loss": self._mean_over_ranks(results["loss"])}}
        if is_searching and len(run.data.val):
            scores["soft"] = self._score(slb.soft_weights(run.network), epoch, "soft")
        weights = slb.hard_weights(run.network)
        is_warm = run.config.quant_type != FLOAT and epoch >= run.schedule.cold_epochs
        if run.config.enable_bn_calibration and is_warm:
            weights |= self.calibrator.measure(weights, epoch)
            model.load(run.network, weights, whole=False)
        if len(run.data.val):
            scores["val"] = self._score(weights, epoch, "val", may_overflow=is_searching)
        run.progress.finish_epoch(self.per_epoch, **scores)
        if run.group.leads:
            state.save(run, weights)
        self.log.epoch(run.progress.history[-1], run.config.epochs)

    def _mean_over_ranks(self, value: float) -> float:
        return float(self.run.group.sum(np.array([value]))[0] / self.run.group.size)

    def _agree_between_ranks(self) -> None:
        """Each rank has measured BN's statistics and A8's ranges on its own batches."""
        own = {
            p.name: p.asnumpy()
            for p in self.run.network.get_parameters()
            if is_bn_statistic(p.name) or p.name.endswith(("minimum", "maximum"))
        }
        model.load(self.run.network, self.run.group.mean(own), whole=False)

    def _score(
        self, weights: Arrays, epoch: int, mode: str, may_overflow: bool = False
    ) -> dict[str, float]:
        model.load(self.classifier.network, weights)
        val, group = self.run.data.val, self.run.group
        scores = self.classifier.score(val, group, self.log, may_overflow).scores()
        self.log.record([epoch], {f"{mode}.{key}": value for key, value in scores.items()})
        return scores
