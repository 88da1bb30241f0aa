"""The split that the task or the settings ask for: a listed one, or a share or a fold of groups.

A *cluster* is a set of related cases, such as one patient's, that stays in one split. A recipe's
*figure* is the score that it is expected to reach, in `config.expected`.
"""

from itertools import compress
from typing import NamedTuple

import numpy as np

from common.errors import UsageError
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading import groups
from tensorflow_vnet.dataloading.relations import Relations, Selection
from tensorflow_vnet.dataloading.task import Fold, Task, strip_case_name
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL

FOLDS = 5
_NNUNET_SEED = 12345
_SPLIT_STREAM = 3  # sets the split's random numbers apart from others of the same seed


class Assignment(NamedTuple):
    """The two splits, each as a boolean array with an entry for each case of the task."""

    train: Selection
    val: Selection


def find_listed_folds(config: Config, task: Task) -> list[Fold]:
    """Return the folds that the task itself lists, or none if this app is to make the split.

    Without --fold, the app makes the split if a flag sets it, if the recipe has a figure, or if the
    run is of an early release. A listed validation set counts as a single fold. Listed folds are
    not used if --group-by regroups the cases.
    """
    # The settings of the split that a flag gave, or that are main.py's own defaults ("fallback").
    flagged = {name for name in SPLIT if config.origins.get(name) in ("flags", "fallback")}
    wants_share = config.fold is None and (flagged or config.expected or task.rules.is_literal)
    if wants_share:
        return []
    if task.validation and "fold" not in flagged:
        val = frozenset(strip_case_name(case.name) for case in task.validation)
        return [Fold(frozenset(strip_case_name(case.name) for case in task.cases) - val, val)]
    is_regrouped = config.group_by and not groups.means_no_groups(config.group_by)
    return [] if is_regrouped else task.folds


def count(config: Config, task: Task) -> int:
    """Return the number of folds that --fold all trains."""
    return len(find_listed_folds(config, task)) or FOLDS


def is_fixed(config: Config, task: Task) -> bool:
    """Return whether the split must stay as the settings give it, even if it parts related cases.

    That holds with --score-seen. It also holds for the data on which a recipe's figure was
    measured, since the figure is valid for one split only.
    """
    # The data is taken for the recipe's if it has as many cases as the recipe's splits together.
    has_figure = config.expected and sum(config.expected.examples.values()) == len(task.cases)
    return bool(config.score_seen or has_figure)


def _fold_number(config: Config, fold_count: int) -> int:
    """Return the fold that --fold names, or else 0, and refuse one that does not exist."""
    fold = config.fold or 0
    if not isinstance(fold, int) or fold >= fold_count:
        raise UsageError(f"--fold takes 0 to {fold_count - 1} here, not {config.fold}.")
    return fold


def _choose_validation(config: Config, clusters: list[str]) -> set[str]:
    """Return the clusters to score, which are a fold or the share that --train-split leaves.

    A cluster is a set of related cases, such as one patient's, that must stay in one split.
    """
    if config.fold is not None:  # scikit-learn's KFold(5, shuffle=True), as nnU-Net calls it
        shuffled = np.array(sorted(clusters), object)
        np.random.RandomState(_NNUNET_SEED).shuffle(shuffled)
        return set(np.array_split(shuffled, FOLDS)[_fold_number(config, FOLDS)])
    order = np.arange(len(clusters))
    if config.shuffle_split:
        order = np.random.default_rng([_SPLIT_STREAM, config.split_seed]).permutation(order)
    # Rounding first keeps a product such as 28.999999999 from being cut to 28.
    training_count = int(round(len(clusters) * config.train_split, 6))
    return {clusters[index] for index in order[training_count:]}


def _name_clusters(config: Config, task: Task, relations: Relations) -> list[str]:
    """Return, for each case, the name of its cluster.

    That is the name of the cluster's first case or, with --group-by, that case's group.
    """
    names = [case.name for case in task.cases]
    if all(name.endswith(FIRST_CHANNEL) for name in names):
        names = [name.removesuffix(FIRST_CHANNEL) for name in names]  # nnU-Net sorts without it
    if relations.rule:
        names = [key or name for key, name in zip(relations.groups.keys, names, strict=True)]
    # A fixed split keeps only the groups of --group-by together, and any other also the guessed
    # ones and the copies. Each case's entry is the index of the first case of its cluster.
    clusters = relations.rule_clusters if is_fixed(config, task) else relations.likely_clusters
    return [names[first] for first in clusters]


def _make_split(
    config: Config, task: Task, relations: Relations, is_predicted: Selection
) -> Assignment:
    """Divide the cases that the task lists for training into two splits, keeping clusters whole.

    The new validation split takes the place of any that the task lists, so the cases of that one go
    into neither split. They are at the end of `task.cases`. A cluster whose masks are all
    uncorrected predictions has nothing to score, so it always trains.
    """
    cluster_by_case = _name_clusters(config, task, relations)
    candidate_count = len(task.cases) - len(task.validation)
    is_candidate = np.arange(len(cluster_by_case)) < candidate_count
    scorable_clusters = dict.fromkeys(compress(cluster_by_case, is_candidate & ~is_predicted))
    val_clusters = _choose_validation(config, list(scorable_clusters))
    is_val = np.array([cluster in val_clusters for cluster in cluster_by_case])
    return Assignment(train=is_candidate & ~is_val, val=is_candidate & is_val)


def _follow_fold(config: Config, task: Task, fold: Fold) -> Assignment:
    """Return the split of a fold that the task lists, and refuse one that is unsound."""
    # A fold lists names without a file's extension or a channel's number.
    names = [strip_case_name(case.name) for case in task.cases]
    if in_both := sorted(fold.train & fold.val):
        raise UsageError(f"the task has {in_both[0]} in both splits of fold {config.fold or 0}.")
    missing = sorted((fold.train | fold.val) - set(names))
    if missing and not config.skip_bad_files:
        raise UsageError(
            f"splits_final.json names {len(missing)} cases that the task lacks, such as "
            f"{missing[0]}. Mend or remove that file, or pass --skip-bad-files."
        )
    return Assignment(
        train=np.array([name in fold.train for name in names]),
        val=np.array([name in fold.val for name in names]),
    )


def assign(config: Config, task: Task, relations: Relations, is_predicted: Selection) -> Assignment:
    """Return the training and the validation cases as the task or the settings have them.

    `is_predicted` marks the cases whose masks are uncorrected predictions.
    """
    if folds := find_listed_folds(config, task):
        return _follow_fold(config, task, folds[_fold_number(config, len(folds))])
    return _make_split(config, task, relations, is_predicted)
