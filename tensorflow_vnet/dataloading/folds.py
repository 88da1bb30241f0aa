"""Which cases are held out: those that the task names, or a share or a fold of whole patients."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from common import settings, watchdog
from common.data import copies, digests, groups, separation
from common.data.seen import Overlap, Seen
from common.data.separation import WAYS_ON, Examples, Mask
from common.errors import UsageError
from tensorflow_vnet.config import SPLIT, Config
from tensorflow_vnet.dataloading.task import Case, Fold, Task, plain_name
from tensorflow_vnet.imaging.files import dicom
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL
from tensorflow_vnet.imaging.files.volumes import BadFileError

FOLDS = 5
_READERS = 2  # each holds two whole scans


class Sides(NamedTuple):
    train: list[Case]
    val: list[Case]
    record: Seen = Seen()  # of weights that have trained on this
    overlap: Overlap = Overlap()
    notes: Sequence[str] = ()


def own_folds(config: Config, found: Task) -> list[Fold]:
    """Return the task's own splits, unless flags or a recipe's figure ask for another."""
    flagged = {name for name in SPLIT if config.origins.get(name) in ("flags", "fallback")}
    is_regrouped = config.group_by and config.group_by.lower() != groups.NONE
    wants_share = config.fold is None and (flagged or config.expected or found.rules.is_literal)
    if found.validation and not wants_share and not ("fold" in flagged and found.folds):
        val = frozenset(plain_name(case.name) for case in found.validation)
        own = Fold(frozenset(plain_name(case.name) for case in found.cases) - val, val)
        return [] if "fold" in flagged else [own]
    return [] if wants_share or is_regrouped else found.folds


def count(config: Config, found: Task) -> int:
    return len(own_folds(config, found)) or FOLDS


@watchdog.busy()
def examine(config: Config, found: Task, record: Seen) -> Examples:
    """Relate the cases, which have been hashed."""
    cases = found.cases

    def read(item: int) -> copies.Values | None:
        try:
            return np.ascontiguousarray(cases[item].source.read(True).voxels[..., :1])
        except BadFileError:
            return None  # it is reported where it is used

    def look(is_exact: bool) -> copies.Looks:
        looks = copies.find(cases[0].image.parent, contents, read, _READERS)
        return copies.unlooked(len(cases))._replace(values=looks.values) if is_exact else looks

    contents = ["" if digests.UNREADABLE in case.digest else case.digest for case in cases]
    patients = {"PatientID": [dicom.patient_of((*case.slices, case.image)[0]) for case in cases]}
    clues = groups.Clues([plain_name(case.name) for case in cases], [""] * len(cases), patients)
    is_divided = bool(own_folds(config, found))
    return separation.examine(contents, clues, config.group_by, record, look, is_divided)


def _fold(config: Config, count: int) -> int:
    fold = config.fold or 0
    if not isinstance(fold, int) or fold >= count:
        raise UsageError(f"--fold takes 0 to {count - 1} here, not {config.fold}.")
    return fold


def _held_out(config: Config, units: list[str]) -> set[str]:
    if config.fold is not None:  # scikit-learn's KFold(5, shuffle=True, random_state=12345)
        by_name = np.array(sorted(units), object)
        np.random.RandomState(12345).shuffle(by_name)
        return set(np.array_split(by_name, FOLDS)[_fold(config, FOLDS)])
    order = list(range(len(units)))
    if config.shuffle_split:
        order = np.random.default_rng([3, config.split_seed]).permutation(order).tolist()
    return {units[index] for index in order[int(round(len(units) * config.train_split, 6)) :]}


def _by_units(config: Config, found: Task, examples: Examples) -> tuple[Mask, Mask]:
    names = [case.name for case in found.cases]
    if all(name.endswith(FIRST_CHANNEL) for name in names):
        names = [name.removesuffix(FIRST_CHANNEL) for name in names]  # nnU-Net sorts without it
    by_case = config.score_seen or _has_figure(config, found)
    firsts = examples.named_units() if by_case else examples.units
    keys = examples.groups.keys if examples.rule else [""] * len(names)
    units = [keys[first] or names[first] for first in firsts]
    is_used = np.arange(len(units)) < len(units) - len(found.validation)
    held = _held_out(config, list(dict.fromkeys(units[: is_used.sum()])))
    is_val = np.array([unit in held for unit in units])
    return is_used & ~is_val, is_used & is_val


def _has_figure(config: Config, found: Task) -> bool:
    """Then the split is the one that the figure is stated for, whatever else is known."""
    return bool(config.expected and sum(config.expected.examples.values()) == len(found.cases))


def asked_for(config: Config, found: Task, examples: Examples) -> tuple[Mask, Mask]:
    """Return the training and the validation cases as the task or the settings have them."""
    if not (listed := own_folds(config, found)):
        return _by_units(config, found, examples)
    fold, names = listed[_fold(config, len(listed))], [plain_name(c.name) for c in found.cases]
    if both := sorted(fold.train & fold.val):
        raise UsageError(f"the task has {both[0]} on both sides of fold {config.fold or 0}.")
    if (lost := sorted((fold.train | fold.val) - set(names))) and not config.skip_bad_files:
        raise UsageError(
            f"splits_final.json names {len(lost)} cases that the task lacks, such as {lost[0]}. "
            "Mend or remove that file, or pass --skip-bad-files."
        )
    train, val = (np.array([name in side for name in names]) for side in fold)
    return train, val


def _chosen(found: Task, mask: Mask) -> list[Case]:
    return [case for case, is_in in zip(found.cases, mask, strict=True) if is_in]


def divide(
    config: Config,
    found: Task,
    record: Seen,
    keeps_sides: bool = True,
    own: tuple[Mask, Mask] | None = None,
) -> Sides:
    """Divide a task for a training from weights with that `record`.

    If it `keeps_sides`, what they held out is held out again. A run that resumes has its `own`.
    """
    examples = examine(config, found, record)
    train, val = own or asked_for(config, found, examples)
    seen, is_whole = examples.seen_in(record), config.score_seen or _has_figure(config, found)
    if not (own or is_whole or own_folds(config, found)) and val.any():
        is_used, held = train | val, examples.related_to(examples.held_out_in(record))
        keeps_sides &= bool(held.mean() <= max(0.6, val.mean() + 0.1))  # or little would train
        val = is_used & ~seen & (val | (held & keeps_sides))
        train = is_used & ~val
    leaks = val & (seen | examples.related_to(train))
    overlap = Overlap(scored=int(leaks.sum())) if is_whole else Overlap(int(leaks.sum()))
    val = val if is_whole else val & ~leaks
    if not train.any() or not (val.any() or (config.train_split == 1 and config.fold is None)):
        cause = f"The starting weights have seen {seen.sum()}. " if seen.any() else ""
        raise UsageError(
            f"{len(found.cases)} cases leave {train.sum()} to train on and {val.sum()} to score. "
            f"{cause}{' '.join(examples.describe())}\nAdd cases, or choose another --train-split "
            f"or --fold. {WAYS_ON}."
        )
    notes = [*examples.describe(), *overlap.notes()]
    if unused := int((~(train | val | leaks)).sum()):
        notes.append(f"{unused} cases are on neither side of this split, and are left out.")
    record = examples.record(train | leaks, val, record)
    return Sides(_chosen(found, train), _chosen(found, val), record, overlap, notes)


def to_score(config: Config, found: Task, records: Sequence[Seen]) -> Sides:
    """Return the cases that none of the weights has seen. Split flags choose among them.

    In the result, `train` has the cases that were not held out in the weights' own training.
    """
    examples = examine(config, found, records[0])
    seen = np.logical_or.reduce([examples.seen_in(record) for record in records])
    held = np.logical_and.reduce([examples.held_out_in(record) for record in records])
    is_split = settings.given(config) & set(SPLIT) and config.fold != "all"
    chosen = asked_for(config, found, examples)[1] if is_split else np.ones(len(seen), bool)
    # A run that scored related cases, as an old one or a vendor's may have, keeps its own split.
    is_own_run = (
        (held & seen).any() and (seen | held).all() and examples.are_held_out(held, records[0])
    )
    chosen = held if is_own_run and not (is_split or config.score_seen) else chosen
    count = int((chosen & seen).sum())
    if config.score_seen or (is_own_run and np.array_equal(chosen, held)):
        return Sides(_chosen(found, ~held), _chosen(found, chosen), overlap=Overlap(scored=count))
    if not (chosen & ~seen).any():
        pooled = " The summary of a run with --fold all has its held-out scores." * (
            len(records) > 1
        )
        raise UsageError(
            f"all {count} cases have trained these weights, or are related to one that has. Give "
            f"other data.{pooled} {WAYS_ON}."
        )
    return Sides(_chosen(found, ~held), _chosen(found, chosen & ~seen), overlap=Overlap(count))
