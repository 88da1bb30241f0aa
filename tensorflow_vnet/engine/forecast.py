"""How long a training on patches will take, from a few timed steps that leave no trace."""

import itertools
import time

import numpy as np

from common import watchdog
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.imaging import resampling, windows
from tensorflow_vnet.imaging.files import profiles, volumes

_WARM_UP, _TIMED = 2, 6
_FORWARD = 1 / 3  # of a step


def _step_seconds(state: State) -> float:
    step, ends = state.step, []
    variables = [*step.network.variables, *step.optimizer.variables, *step.loss_scale.variables]
    before = [variable.numpy() for variable in variables]
    endless = itertools.chain.from_iterable(map(state.batches, itertools.count()))
    for batch in itertools.islice(endless, _WARM_UP + _TIMED):
        float(step(*batch, 0.0))
        ends.append(time.perf_counter())
        watchdog.heartbeat()
    for variable, value in zip(variables, before, strict=True):
        variable.assign(value)
    return float(np.median(np.diff(ends[_WARM_UP - 1 :])))


def _windows(state: State) -> int:
    config, val, total = state.step.config, state.data.val, 0
    assert isinstance(val, SurveyedCases)
    for one in val.measures:
        axes = volumes.slice_axis(one.spacing), config.slice_axis
        shape, spacing = (profiles.swap_axes(values, *axes) for values in (one.shape, one.spacing))
        total += windows.count(resampling.planned_shape(config, shape, spacing), config.input_shape)
    return total * (1 + config.mirror)


def describe(state: State) -> str:
    config, epochs = state.step.config, range(state.progress.next_epoch, state.step.config.epochs)
    evaluations = sum((e + 1) % config.eval_interval == 0 or e == epochs[-1] for e in epochs)
    steps, seconds = len(epochs) * state.steps_per_epoch, _step_seconds(state)
    batches = evaluations * _windows(state) / (config.batch_size * state.step.group.size)
    minutes = (steps + batches * _FORWARD) * seconds / 60
    return (
        f"Expected time: {max(1, round(minutes))} min, for {steps:,} steps of {seconds:.2f} s and "
        "the evaluations. --budget scales the steps."
    )
