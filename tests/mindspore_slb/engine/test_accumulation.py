"""The running statistics of a step that has several batches."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from mindspore import Tensor

from mindspore_slb.config import Config
from mindspore_slb.engine.accumulation import AccumulationCallback
from mindspore_slb.engine.schedules import Schedule
from mindspore_slb.engine.trainer import Trainer
from mindspore_slb.modeling import networks
from mindspore_slb.modeling.parameters import assign, find_running_statistics, is_bn_statistic
from tests.mindspore_slb.commands.test_training import TINY, create_training
from tests.mindspore_slb.epochs import train_the_rest


def read_statistics(network):
    return {p.name: p.asnumpy().copy() for p in find_running_statistics(network)}


def assert_is_mean(statistics, statistics_by_batch):
    for name, values in statistics.items():
        mean = np.mean([batch[name] for batch in statistics_by_batch], axis=0)
        np.testing.assert_array_equal(values, mean, err_msg=name)


@pytest.mark.parametrize("batches_per_step", [3, 8])
def test_the_statistics_stay_on_the_device_and_become_the_batches_mean(
    batches_per_step, monkeypatch
):
    network = networks.build_for_training(Config(**TINY, quant_type="W2A8"), 3)
    accumulate = SimpleNamespace(
        batches_per_step=batches_per_step, optimizer=None, grad_reducer=None, sums=None
    )
    callback = AccumulationCallback(accumulate, network)
    updates = []
    callback.apply_gradients = lambda: updates.append(1)
    random = np.random.default_rng(0)

    def call_without_the_host(hook):
        with monkeypatch.context() as patch:
            patch.setattr(Tensor, "asnumpy", lambda _: pytest.fail("a tensor went to the host"))
            hook(None)

    for _step in range(2):
        before_step = read_statistics(network)
        statistics_by_batch = []
        for _batch in range(batches_per_step):
            call_without_the_host(callback.on_train_step_begin)
            for parameter in find_running_statistics(network):
                if is_bn_statistic(parameter.name):
                    np.testing.assert_array_equal(parameter.asnumpy(), before_step[parameter.name])
                assign(parameter, random.standard_normal(parameter.shape, np.float32))
            statistics_by_batch.append(read_statistics(network))
            call_without_the_host(callback.on_train_step_end)
    callback.store_mean_ranges()
    assert len(updates) == 2
    assert_is_mean(read_statistics(network), statistics_by_batch)


@pytest.mark.release
def test_each_checkpoint_has_the_mean_of_its_last_step(group, sample, tmp_path, monkeypatch):
    settings = {"quant_type": "W2A8", "epochs": 1, "t_end_time": 1.0, "save_minutes": 1e-9}
    training = create_training(group, sample, tmp_path, **settings)
    training.config = replace(training.config, replicas=2)
    training.schedule = Schedule(training.config, 2)
    statistics_by_batch = []
    checked_steps = []
    end_batch = AccumulationCallback.on_train_step_end
    read_for_checkpoint = Trainer._read_statistics

    def record_and_end_batch(callback, context):
        statistics_by_batch.append(read_statistics(training.network))
        end_batch(callback, context)

    def check_and_read(trainer):
        assert_is_mean(read_statistics(training.network), statistics_by_batch[-2:])
        checked_steps.append(training.progress.step)
        return read_for_checkpoint(trainer)

    monkeypatch.setattr(AccumulationCallback, "on_train_step_end", record_and_end_batch)
    monkeypatch.setattr(Trainer, "_read_statistics", check_and_read)
    train_the_rest(training)
    assert checked_steps == [1, 2]  # inside the epoch, and at its end
