"""Choosing the cases to score, so that none of them and none of their relatives has trained.

A *record* (`Seen`) is stored with weights, and lists the cases and groups that trained them and the
cases that were held out.

A `Selection` is a boolean array with an entry for each case. Relatives are *proven* by equal
content or an equal id, and only *likely* by their names or looks. A *leak* is a validation case
that has trained, or is a proven relative of a training case.
"""

from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np

from common import settings
from common.data.seen import Overlap, Seen
from common.errors import UsageError
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading import folds, uncorrected
from tensorflow_vnet.dataloading.folds import Assignment
from tensorflow_vnet.dataloading.relations import Relations, Selection, knows_training, relate
from tensorflow_vnet.dataloading.task import Case, Task

# A parent's held-out cases are held out again only if they leave enough to train on.
_MAX_INHERITED_SHARE = 0.6
_INHERITED_MARGIN = 0.1  # over the share that the settings ask for


class TrainingCases(NamedTuple):
    train: list[Case]
    val: list[Case]
    record: Seen  # of weights that have trained on this
    overlap: Overlap
    notes: Sequence[str]


class ScoredCases(NamedTuple):
    cases: list[Case]
    unfamiliar: list[Case]  # those of the task that the weights' own training did not score
    overlap: Overlap
    notes: Sequence[str] = ()
    warnings: Sequence[str] = ()


def _select(task: Task, selection: Selection) -> list[Case]:
    return list(compress(task.cases, selection))


def _describe_suspects(task: Task, suspects: Selection) -> list[str]:
    """Return a note on scored cases that may be related to training data, if any are."""
    if not suspects.any():
        return []
    return [
        f"By their names or their looks, {suspects.sum()} of the scored cases may be related to "
        f"training data, such as {_select(task, suspects)[0].name}. That is no proof, so they are "
        "scored. If they are the same patients, name the patients with --group-by."
    ]


def _describe_look_alikes(task: Task, look_alikes: Selection) -> list[str]:
    """Return a warning about scored cases that look like training scans, if any do."""
    if not look_alikes.any():
        return []
    return [
        f"{look_alikes.sum()} of the scored cases look like training scans, such as "
        f"{_select(task, look_alikes)[0].name}. If they are resampled copies, the score is too "
        "high: remove them, or give the training's --fold or --train-split."
    ]


def _adapt_to_weights(
    config: Config, split: Assignment, relations: Relations, record: Seen, *, inherit_val: bool
) -> Assignment:
    """Return the split with the cases that trained the starting weights moved to the training.

    With `inherit_val`, the cases that those weights held out join the validation, unless they are
    too many. Cases that are only suspected of having trained are moved too, where that is safe.
    """
    is_used = split.train | split.val
    val = split.val
    held_out = relations.with_likely_relatives(relations.find_held_out(record))
    # The mean of a selection is its share of all cases.
    if inherit_val and held_out.mean() <= max(_MAX_INHERITED_SHARE, val.mean() + _INHERITED_MARGIN):
        val = val | (held_out & is_used)
    val = val & ~relations.with_likely_relatives(relations.find_seen(record))
    # Suspects stay if they are most of the validation, since equal names are then more likely
    # another hospital's numbering. They also stay with --fold, as the folds must cover all cases.
    unsuspected = val & ~relations.find_suspects(record)
    if 2 * unsuspected.sum() >= val.sum() and config.origins.get("fold") != "flags":
        val = unsuspected
    return Assignment(is_used & ~val, val)


def _require_both_splits(
    config: Config, split: Assignment, seen: Selection, notes: Sequence[str]
) -> None:
    """Refuse a split with nothing to train on or, unless that was asked for, to score.

    `seen` marks the cases that trained the starting weights. `notes` are added to the error.
    """
    wants_no_validation = config.train_split == 1 and config.fold is None
    if split.train.any() and (split.val.any() or wants_no_validation):
        return
    case_count = len(seen)  # it has an entry for every case
    causes = [f"The starting weights have seen {seen.sum()}."] if seen.any() else []
    raise UsageError(
        f"{case_count} cases leave {split.train.sum()} to train on and {split.val.sum()} to score. "
        f"{' '.join([*causes, *notes])}\n"
        "Add cases of other patients, or choose another --train-split or --fold."
    )


def divide_for_training(
    config: Config,
    task: Task,
    record: Seen,
    *,
    inherit_val: bool = True,
    resumed: Assignment | None = None,
) -> TrainingCases:
    """Divide a task's cases into training and validation, and leave out the leaks.

    `record` is that of the starting weights. With `inherit_val`, the cases that they held out are
    held out again. `resumed` is the split of a run that resumes. Such a split, like one that the
    settings fix, is kept whole, and its leaks are only counted.
    """
    relations = relate(task, config.group_by, record)
    is_listed = bool(folds.find_listed_folds(config, task))
    keeps_whole = resumed is not None or folds.is_fixed(config, task)
    is_predicted = uncorrected.find(task.cases)
    split = resumed or folds.assign(config, task, relations, is_predicted)
    if not (keeps_whole or is_listed) and split.val.any():
        split = _adapt_to_weights(config, split, relations, record, inherit_val=inherit_val)
    if resumed is None:
        split = Assignment(split.train, split.val & ~is_predicted)

    seen = relations.find_seen(record)
    leaks = split.val & (seen | relations.with_proven_relatives(split.train))
    if keeps_whole:
        # An `Overlap` counts the leaks, as either scored or left out.
        overlap = Overlap(scored=int(leaks.sum()))
    else:
        overlap = Overlap(left_out=int(leaks.sum()))
        split = Assignment(split.train, split.val & ~leaks)
    notes = relations.describe(with_guesses=not is_listed)
    notes += uncorrected.describe(task.cases, is_predicted & ~split.val)
    _require_both_splits(config, split, seen, notes)

    suspects = relations.find_suspects(record) | relations.with_likely_relatives(split.train)
    notes += [*overlap.notes(), *_describe_suspects(task, split.val & suspects & ~leaks)]
    if unused := int((~(split.train | split.val | leaks)).sum()):
        notes.append(f"{unused} cases are in neither split, and are left out.")
    record = relations.extend_record(record, trained=split.train | leaks, held_out=split.val)
    return TrainingCases(
        _select(task, split.train), _select(task, split.val), record, overlap, notes
    )


def _refuse_all_seen(count: int, *, is_ensemble: bool) -> UsageError:
    """Return the error for an evaluation in which all `count` cases have trained the weights."""
    pooled = " The summary of a run with --fold all has its held-out scores." if is_ensemble else ""
    return UsageError(
        f"all {count} cases have trained these weights, or share their content or their patient's "
        f"id with one that has. Give other data.{pooled} --score-seen scores them all the same."
    )


def select_for_evaluation(config: Config, task: Task, records: Sequence[Seen]) -> ScoredCases:
    """Return the cases to score: those that trained none of the networks.

    `records` has a record for each network of the ensemble. Flags such as --fold narrow the choice.
    Cases that have trained are scored only with --score-seen, or to repeat the score of a run whose
    own split had leaks.
    """
    relations = relate(task, config.group_by, records[0])
    seen = np.any([relations.find_seen(record) for record in records], axis=0)
    held_out = np.all([relations.find_held_out(record) for record in records], axis=0)
    unfamiliar = _select(task, ~held_out)
    is_predicted = uncorrected.find(task.cases)
    # A run that scored related cases, as an old one or a vendor's may have, keeps its own split.
    has_own_split = held_out.any() and records[0].has_held_out_exactly(
        list(compress(relations.contents, held_out))
    )
    is_data_of_leaky_run = has_own_split and (held_out & seen).any() and (seen | held_out).all()
    if has_own_split and not knows_training(records[0]):
        seen = ~held_out  # this is their run's data, so any other case may have trained them
    # The user has asked for a split, as with --fold or --train-split.
    if settings.get_given_names(config) & set(SPLIT) and config.fold != "all":
        chosen = folds.assign(config, task, relations, is_predicted).val
    elif is_data_of_leaky_run and not config.score_seen:
        chosen = held_out
    else:
        chosen = np.ones(len(task.cases), bool)

    repeats_leaky_run = is_data_of_leaky_run and np.array_equal(chosen, held_out)
    notes = uncorrected.describe(task.cases, chosen & is_predicted)
    chosen = chosen & ~is_predicted
    if is_predicted.any() and not chosen.any():
        raise UsageError(uncorrected.NOTHING_TO_SCORE)
    seen_count = int((chosen & seen).sum())
    if config.score_seen or repeats_leaky_run:
        return ScoredCases(_select(task, chosen), unfamiliar, Overlap(scored=seen_count), notes)
    scored = chosen & ~seen
    if not scored.any():
        raise _refuse_all_seen(seen_count, is_ensemble=len(records) > 1)
    suspects = np.any([relations.find_suspects(record) for record in records], axis=0)
    look_alikes = np.any([relations.find_look_alikes(record) for record in records], axis=0)
    return ScoredCases(
        _select(task, scored),
        unfamiliar,
        Overlap(left_out=seen_count),
        notes=notes + _describe_suspects(task, scored & suspects & ~look_alikes),
        warnings=_describe_look_alikes(task, scored & look_alikes),
    )
