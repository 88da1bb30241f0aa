"""Holding a warm start to its parent's score, and reporting both.

The *parent* is the network that a warm start begins from. The two are compared on a sample of the
training cases after the last epoch. The held-out cases decide nothing, so their score is unbiased.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from common.errors import RunError
from tensorflow_vnet.dataloading import relations
from tensorflow_vnet.dataloading.task import Case
from tensorflow_vnet.engine import parent_comparison
from tensorflow_vnet.engine.checkpointing import State
from tensorflow_vnet.engine.parent_comparison import Comparison, Floats, ParentSummary
from tensorflow_vnet.engine.scores import SegmentationMetrics
from tensorflow_vnet.engine.warm_start import Scorer
from tensorflow_vnet.imaging.predictor import Predictor


def _list_patients(state: State, chosen: Sequence[Case]) -> list[str]:
    data = state.data
    patients = relations.find_patients(data.task.cases, state.config.group_by, data.record)
    return [patients[case.name] for case in chosen]


def _compare_on_training_cases(state: State, predictor: Predictor) -> dict[str, Comparison]:
    """Score the network on the training cases that its parent was scored on, and compare them."""
    assert state.parent
    task = state.data.task
    stored = state.parent.training
    train = state.data.train.cases
    trial_cases = [case for case in train if parent_comparison.is_stored(stored, case)]
    names = task.labels.names[1:]
    case_digests = [case.digest for case in trial_cases]
    parent_dice = parent_comparison.look_up(stored, case_digests, len(names))
    if not np.isfinite(parent_dice).any():
        return {}
    dice = Scorer(predictor, task.modalities, task, state.group).score(trial_cases)
    patients = _list_patients(state, trial_cases)
    return parent_comparison.compare(parent_dice, dice, patients, names)


def undo_if_worse(state: State, predictor: Predictor, starting: Predictor) -> State:
    """Put the starting weights back if the trained ones are clearly worse than the parent.

    The returned state's `parent` then says why. If the starting weights are no substitute, because
    they lack a label or have another grid than the parent, the run fails. Every rank calls this.

    Both predictors run the state's network. `starting` has the postprocessing that it began with.
    """
    if state.parent is None or state.config.allow_worse:
        return state
    loss = parent_comparison.find_clear_loss(_compare_on_training_cases(state, predictor))
    if loss is None:
        return state
    if state.starting_weights:
        variables = state.step.network.variables
        for variable, value in zip(variables, state.starting_weights, strict=True):
            variable.assign(value)
        if not parent_comparison.find_clear_loss(_compare_on_training_cases(state, starting)):
            return replace(state, parent=replace(state.parent, undone_for=loss))
    raise RunError(
        f"the network is clearly worse than its parent on training cases, with {loss}. So it is "
        "not exported. Train for longer or with a lower --base-lr, or run the command again with "
        "--allow-worse."
    )


def look_up_held_out(state: State) -> Floats:
    """Return the parent's Dice by held-out case and foreground label."""
    assert state.parent
    case_digests = [case.digest for case in state.data.val.cases]
    label_count = len(state.data.task.labels) - 1
    return parent_comparison.look_up(state.parent.held_out, case_digests, label_count)


def summarise(state: State, meter: SegmentationMetrics | None) -> ParentSummary | None:
    """Return the parent's part of the summary, or None if the run has no parent's scores.

    `meter` has the run's scores on the held-out cases, or is None if it has no such cases.
    """
    if state.parent is None:
        return None
    summary = ParentSummary(state.parent.weights_sha256, {}, state.parent.undone_for)
    if meter is None:
        return summary
    parent_dice = look_up_held_out(state)
    patients = _list_patients(state, state.data.val.cases)
    return replace(
        summary,
        scores=parent_comparison.compare(parent_dice, meter.dice, patients, meter.labels[1:]),
        identical_masks=parent_comparison.count_identical_masks(parent_dice),
    )
