"""A training waits for its device, and gathers a pipeline's stages, only where it must."""

import math
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest

from tensorflow_epl_resnet.commands import train
from tensorflow_epl_resnet.config import Config
from tensorflow_epl_resnet.engine import epoch
from tensorflow_epl_resnet.engine.training import DivergedError

STEPS = 25


class UnfinishedLoss:
    """Stands for a loss on a GPU. Reading it records how many steps had been started by then."""

    def __init__(self, value, started, waits):
        self.value = value
        self.started = started
        self.waits = waits

    def __float__(self):
        self.waits.add(len(self.started))
        return self.value


def train_one_epoch(monkeypatch, device, losses, save_after=None):
    """Return the steps after which the host waited, the logged and saved losses, and the mean."""
    started = []
    waits = set()
    saved = []

    def step(_pixels, _labels):
        started.append(UnfinishedLoss(losses[len(started)], started, waits))
        return started[-1]

    training = mock.Mock(config=Config(replicas=1), average=None, group=mock.Mock(device=device))
    training.progress = SimpleNamespace(next_epoch=0, step=0)
    training.trainer = mock.Mock(step=step, num_copies=1, may_overflow=False)
    training.trainer.loss_scale.skipped_steps = 0
    steps = mock.Mock(time_batches=iter, restore_replica_state=dict)
    steps.begin.return_value = range(STEPS)
    steps.end.side_effect = lambda *_: len(started) == save_after
    monkeypatch.setattr(epoch, "_load_epoch", lambda *_, **__: [(None, None)] * STEPS)
    monkeypatch.setattr(epoch, "_save_inside_epoch", lambda *arguments: saved.extend(arguments[2]))
    mean = epoch.train_one_epoch(training, STEPS, steps)["loss"]
    logged = [(call.args[0][1], call.args[1]["train.loss"]) for call in steps.log.record.mock_calls]
    return SimpleNamespace(waits=sorted(waits), logged=logged, saved=saved, mean=mean)


@pytest.mark.parametrize(
    ("device", "waits"), [("cuda (A100)", [10, 13, 20, 25]), ("cpu", [*range(1, STEPS + 1)])]
)
def test_a_gpu_is_waited_for_every_ten_steps_and_each_loss_is_logged(monkeypatch, device, waits):
    losses = [float(step) for step in range(STEPS)]
    result = train_one_epoch(monkeypatch, device, losses, save_after=13)
    assert result.waits == waits
    assert result.logged == list(enumerate(losses))
    assert result.saved == losses[:13]
    assert result.mean == 12


def test_a_diverged_step_is_named_before_a_checkpoint_is_saved(monkeypatch):
    losses = [1.0] * 11 + [math.nan] * 2  # a further step would raise an IndexError
    with pytest.raises(DivergedError, match="step 11 is not finite"):
        train_one_epoch(monkeypatch, "cuda (A100)", losses, save_after=13)


def test_the_whole_model_is_gathered_only_after_the_epochs_that_are_scored(monkeypatch):
    trained_epochs = []
    gathered_after = []

    def whole_model():
        gathered_after.append(len(trained_epochs))
        return nullcontext()

    training = mock.MagicMock(config=Config(epochs=7, eval_interval=3, replicas=1))
    training.trainer.whole_model = whole_model
    training.data.calibration_split = None
    training.progress.needs_recalibration.return_value = False
    run = mock.MagicMock(epochs=lambda: range(7))
    monkeypatch.setattr(train, "count_steps_per_epoch", lambda *_: 1)
    monkeypatch.setattr(train, "train_one_epoch", lambda *_: trained_epochs.append(1) or {})
    monkeypatch.setattr(train, "TrainerEvaluator", mock.MagicMock())
    train._run_epochs(run, training)
    assert gathered_after == [3, 6, 7]
