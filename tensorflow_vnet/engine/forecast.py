"""How long a training on patches will take, from a few timed steps that leave no trace."""

import itertools
import math
import time

import numpy as np

from common import watchdog
from tensorflow_vnet.dataloading.auto.survey import SurveyedCases
from tensorflow_vnet.engine import evaluation
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.imaging import resampling, windows
from tensorflow_vnet.imaging.files import profiles, volumes

_WARM_UP_STEPS = 2
_TIMED_STEPS = 6
_FORWARD_SHARE = 1 / 3  # of a training step's time


def _time_one_step(state: State) -> float:
    """Return the median seconds of a few training steps, and then undo those steps."""
    step = state.step
    variables = [*step.network.variables, *step.optimizer.variables, *step.loss_scale.variables]
    values_before = [variable.numpy() for variable in variables]
    batches = itertools.chain.from_iterable(map(state.load_batches, itertools.count()))
    end_times = []
    for scans, masks in itertools.islice(batches, _WARM_UP_STEPS + _TIMED_STEPS):
        float(step(scans, masks, rate=0.0))  # reading the loss waits for the device
        end_times.append(time.perf_counter())
        watchdog.heartbeat()
    for variable, value in zip(variables, values_before, strict=True):
        variable.assign(value)
    # The timed steps start where the last warm-up step ends.
    return float(np.median(np.diff(end_times[_WARM_UP_STEPS - 1 :])))


def count_windows(state: State) -> float:
    """Return how many patches' worth of windows an evaluation takes at most."""
    config = state.config
    assert isinstance(state.data.val, SurveyedCases)
    total = 0.0
    for case in state.data.val.measures:
        # A scan is turned so that its thick slices lie along the same axis as the plan's.
        axes = volumes.find_slice_axis(case.shape, case.spacing), config.slice_axis
        shape = profiles.swap_axes(case.shape, *axes)
        spacing = profiles.swap_axes(case.spacing, *axes)
        planned_shape = resampling.compute_planned_shape(config, shape, spacing)
        window = windows.choose_shape(config, planned_shape)
        patches_per_window = math.prod(window) / math.prod(config.input_shape)
        total += windows.count(planned_shape, window) * patches_per_window
    # With --mirror, each window also runs as its mirror image.
    return 2 * total if config.mirror else total


def describe(state: State) -> str:
    """Return a line with the expected time of the remaining epochs and their evaluations."""
    config = state.config
    epochs = range(state.progress.next_epoch, config.epochs)
    evaluations = len([epoch for epoch in epochs if evaluation.is_due(config, epoch)])
    steps = len(epochs) * state.steps_per_epoch
    seconds = _time_one_step(state)
    forward_passes = evaluations * count_windows(state) / (config.batch_size * state.group.size)
    minutes = (steps + forward_passes * _FORWARD_SHARE) * seconds / 60
    return (
        f"Expected time: {max(1, round(minutes))} min, for {steps:,} steps of {seconds:.2f} s and "
        "the evaluations. --budget scales the steps."
    )
