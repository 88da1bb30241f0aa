"""The training loop, in two phases with an `ms.Model` each.

The search trains *soft* weights, which lie between the levels. When it ends, each convolution is
fixed at its *hard* weights, the best levels, and the second phase trains only the other layers.
Scores and checkpoints are always of the hard weights.

Under --pretrained, a *fitting* epoch comes first, which sets the weights without gradient steps.
*Boost* is MindSpore's way to train faster, by freezing layers in turn.
"""

from typing import Any

import numpy as np
from mindspore import Tensor
from numpy.typing import NDArray

from common.images.results.scoring import ClassificationMetrics
from common.images.splits import Split
from common.run.steps import Steps
from mindspore_slb.config import NO_BOOST
from mindspore_slb.dataloading import loader
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.engine import callbacks, checkpointing, optimizers, train_step
from mindspore_slb.engine.accumulation import AccumulationCallback
from mindspore_slb.engine.calibration import Calibrator
from mindspore_slb.engine.callbacks import EpochEnd
from mindspore_slb.engine.evaluation import Evaluator
from mindspore_slb.engine.training import Training
from mindspore_slb.modeling import networks, slb
from mindspore_slb.modeling.parameters import (
    find_running_statistics,
    load_parameters,
    pack,
    unpack_into,
)
from mindspore_slb.modeling.resnet import BN_DECAY
from mindspore_slb.packed.structure import Arrays

ScoresByMode = dict[str, dict[str, float]]  # under "train", "val" or "soft", as in the log


class Trainer:
    """Trains and evaluates. `steps` keeps the position, the log, and the times to save."""

    def __init__(self, training: Training, steps: Steps) -> None:
        self.training = training
        self.config = training.config
        self.group = training.group
        self.schedule = training.schedule
        self.network = training.network
        self.progress = training.progress
        self.steps = steps
        self.log = steps.log
        self.calibrator = Calibrator(training)
        self.evaluator = Evaluator(self.config, slb.hard_weights(self.network))
        replicas = self.config.replicas or self.group.size  # the batches of a step, on all ranks
        self.batches_per_step = replicas // self.group.size
        self.samples_per_epoch = self.schedule.steps_per_epoch * self.config.batch_size * replicas
        self.float_teacher = None
        if self.config.distill and training.float_weights:
            self.float_teacher = networks.build_teacher(self.config.model, training.float_weights)

    def train(self, end_epoch: EpochEnd) -> None:
        """Train what is left of the search and of the phase after it.

        `end_epoch` is called after each epoch, with its training loss and speed.
        """
        first_epoch = self.training.first_epoch
        # A run that continues from --pre-trained may begin after the search has ended.
        search_end = max(self.schedule.search_epochs, first_epoch)
        epochs_done = self.progress.next_epoch + self.progress.step / self.schedule.steps_per_epoch
        samples_done = int(epochs_done * self.samples_per_epoch)
        total_samples = self.config.epochs * self.samples_per_epoch
        with self.log.progress("training", total_samples, samples_done):
            self._train_phase(range(first_epoch, search_end), self.config.boost_mode, end_epoch)
            slb.end_search(self.network)
            # No convolution is left for Boost to freeze.
            self._train_phase(range(search_end, self.config.epochs), NO_BOOST, end_epoch)

    def _train_phase(self, epochs: range, boost_level: str, end_epoch: EpochEnd) -> None:
        """Train what is left of these epochs in one call of `ms.Model`, which compiles once."""
        remaining_epochs = range(self.progress.next_epoch, epochs.stop)
        if not remaining_epochs:
            return
        steps_per_epoch = self.schedule.steps_per_epoch
        phase_steps = range(epochs.start * steps_per_epoch, epochs.stop * steps_per_epoch)
        next_step = self.progress.next_epoch * steps_per_epoch + self.progress.step
        model = self._build_model(phase_steps, next_step, boost_level)
        hooks = self._create_callbacks(model, next_step, end_epoch)
        batch_count = (phase_steps.stop - next_step) * self.batches_per_step
        self._run_model(model, hooks, remaining_epochs, batch_count)

    def _build_model(self, phase_steps: range, next_step: int, boost_level: str) -> Any:
        """Build the `ms.Model` of a phase, with the state that it had before `next_step`.

        `phase_steps` are all the phase's steps. Like `next_step`, they count from the run's start.
        """
        rates = self.schedule.compute_learning_rates()[phase_steps.start : phase_steps.stop]
        model = train_step.build_model(
            self.config,
            self.network,
            rates.tolist(),
            boost_level,
            self.float_teacher,
            self.batches_per_step,
        )
        if next_step == phase_steps.start:  # any state is that of an earlier phase's optimiser
            earlier_state = self.training.optimizer_state
            self.training.optimizer_state = optimizers.keep_only_momentum(earlier_state)
        optimizers.restore_state(model, self.training.optimizer_state)
        # What `_save_mid_epoch` stored for this rank, or {} unless the run resumes inside an epoch.
        mid_epoch_state = self.steps.restore_replica_state()
        if mid_epoch_state:
            self._write_statistics(mid_epoch_state["statistics"])
        return model

    def _create_callbacks(self, model: Any, next_step: int, end_epoch: EpochEnd) -> list[Any]:
        """Return the callbacks that accumulate gradients, set the temperature, and log and save."""
        accumulation = None
        if self.batches_per_step > 1:
            accumulation = AccumulationCallback(model.train_network, self.network)

        def save_mid_epoch(losses: list[float]) -> None:
            if accumulation:
                accumulation.store_mean_ranges()
            self._save_mid_epoch(model, losses)

        def keep_state_and_end_epoch(results: dict[str, float]) -> None:
            if accumulation:
                accumulation.store_mean_ranges()
            self.training.optimizer_state = optimizers.read_state(model)
            end_epoch(results)

        search_schedule = callbacks.SearchSchedule(
            self.network, self.schedule, next_step, self.batches_per_step
        )
        monitor = callbacks.Monitor(
            self.schedule,
            self.steps,
            save_mid_epoch=save_mid_epoch,
            end_epoch=keep_state_and_end_epoch,
            batches_per_step=self.batches_per_step,
        )
        if accumulation:  # first, so that the weights are updated before any save
            return [accumulation, search_schedule, monitor]
        return [search_schedule, monitor]

    def _run_model(self, model: Any, hooks: list[Any], epochs: range, batch_count: int) -> None:
        """Train the model on the `batch_count` remaining batches of `epochs`, as one dataset.

        `hooks` are its callbacks. On an accelerator the data is *sunk*, which is MindSpore's word
        for queueing batches on the device.
        """
        config = self.config
        split = self.training.data.finetune_split
        sampler = loader.create_training_sampler(
            config, self.group, len(split), epochs, first_step=self.progress.step
        )
        teacher = Teacher(config.teacher, self.training.data.classes) if config.teacher else None
        with loader.open_dataset(config, split, sampler, batch_count, teacher) as dataset:
            if self.group.device == "cpu" or config.data_sink is False:
                # To MindSpore, the whole dataset is one epoch.
                model.train(1, dataset, hooks, dataset_sink_mode=False)
            else:
                # With sinking, callbacks run only after each `sink_size` batches, which MindSpore
                # counts as an epoch.
                model.train(batch_count, dataset, hooks, dataset_sink_mode=True, sink_size=1)

    def _save_mid_epoch(self, model: Any, losses: list[float]) -> None:
        """Save a checkpoint inside an epoch.

        It includes each rank's running statistics and its `losses` so far, since the ranks average
        those only at the epoch's end.
        """

        def write_checkpoint() -> None:
            self.training.optimizer_state = optimizers.read_state(model)
            checkpointing.save_checkpoint(self.training, slb.hard_weights(self.network))

        rank_state: dict[str, Any] = {"statistics": self._read_statistics(), "losses": losses}
        self.steps.save(rank_state, write_checkpoint)

    def evaluate_epoch(self, train_results: dict[str, float]) -> tuple[Arrays, ScoresByMode]:
        """Return the hard weights after the current epoch, and its scores.

        First the ranks average their running statistics. Those of batch normalisation are then
        measured anew, if that is due. An epoch that fits weights may have no `train_results`.

        The scores are under "train", "val" for the hard weights, and during the search also "soft".
        """
        epoch = self.progress.next_epoch
        is_fitting = epoch < self.schedule.fitting_epochs
        is_searching = not self.config.is_float and epoch < self.schedule.search_epochs
        is_scored = self._is_scored(epoch)
        self._write_statistics(self.group.all_reduce_mean(self._read_statistics()))

        scores = {}
        if train_results:
            mean_loss = self.group.all_reduce_mean(np.array([train_results["loss"]]))
            scores["train"] = train_results | {"loss": float(mean_loss[0])}
        if is_scored and is_searching and not is_fitting:
            scores["soft"] = self._score_and_log(slb.soft_weights(self.network), epoch, "soft")
        weights = slb.hard_weights(self.network)
        if self._is_calibration_due(epoch):
            weights |= self.calibrator.measure(weights, epoch)
            load_parameters(self.network, weights, strict=False)
        if is_scored:
            scores["val"] = self._score_and_log(weights, epoch, "val", may_overflow=is_searching)
        return weights, scores

    def _is_scored(self, epoch: int) -> bool:
        """Return whether the validation split is scored after this epoch."""
        if len(self.training.data.val) == 0:
            return False
        is_fitting = epoch < self.schedule.fitting_epochs
        is_last = epoch + 1 == self.config.epochs
        return is_fitting or is_last or (epoch + 1) % self.config.eval_interval == 0

    def _is_calibration_due(self, epoch: int) -> bool:
        """Return whether to measure batch normalisation's statistics anew after this epoch.

        --enable-bn-calibration does so once the temperature rises. A short training does so at its
        end, since the running statistics lag behind the weights.
        """
        is_temperature_rising = not self.config.is_float and epoch >= self.schedule.cold_epochs
        if self.config.enable_bn_calibration and is_temperature_rising:
            return True
        if self.config.has_frozen_statistics or epoch < self.schedule.fitting_epochs:
            return False
        steps_per_epoch = self.schedule.steps_per_epoch
        # True after the last epoch, if the run had too few steps for averages that decay by
        # BN_DECAY, or if --recalibrate-bn asks for it.
        return self.progress.needs_recalibration(self.config, steps_per_epoch, BN_DECAY)

    def score(
        self, split: Split, weights: Arrays | None = None, *, may_overflow: bool = False
    ) -> ClassificationMetrics:
        """Return the metrics of `weights`, or else of the network's hard weights, on a split."""
        self.evaluator.load(slb.hard_weights(self.network) if weights is None else weights)
        return self.evaluator.score(split, self.group, self.log, may_overflow=may_overflow)

    def _score_and_log(
        self, weights: Arrays, epoch: int, mode: str, *, may_overflow: bool = False
    ) -> dict[str, float]:
        """Score `weights` on the validation split, and log the scores under the name `mode`."""
        scores = self.score(self.training.data.val, weights, may_overflow=may_overflow).scores()
        self.log.record([epoch], {f"{mode}.{name}": value for name, value in scores.items()})
        return scores

    def _read_statistics(self) -> NDArray[Any]:
        """Return as one vector the running statistics, which each rank has from its own batches."""
        return np.asarray(pack(find_running_statistics(self.network)).asnumpy())

    def _write_statistics(self, vector: NDArray[Any]) -> None:
        """Set the running statistics from a vector like that of `_read_statistics`."""
        unpack_into(Tensor(vector.astype(np.float32)), find_running_statistics(self.network))
