"""Which cases are held out: a share or a fold, of cases or of whole patients."""

import csv
import itertools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np

from common.errors import UsageError
from common.files import read_text
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import volumes
from tensorflow_vnet.dataloading.task import FIRST_CHANNEL, Case, Task

FOLDS = 5
_PATIENT = re.compile(r"(patient|subject)([ _]?id)?", re.IGNORECASE)
Sides = tuple[list[Case], list[Case]]


def _plain(name: str) -> str:
    return volumes.stem(name.strip()).removesuffix(FIRST_CHANNEL)


def _patients_in_table(path: Path, names: Collection[str]) -> dict[str, str]:
    """The cases' column is known by their names, and among several the patients' by its title."""
    lines = read_text(path).splitlines()
    rows = csv.reader(lines, delimiter=max(",;\t", key="".join(lines).count))
    cells = ([cell.strip() for cell in row] for row in rows)
    columns = [column for column in itertools.zip_longest(*cells, fillvalue="") if any(column)]
    cases = max(columns, key=lambda c: sum(_plain(cell) in names for cell in c), default=())
    others = [column for column in columns if column is not cases]
    if len(others) > 1:
        others = [column for column in others if any(map(_PATIENT.fullmatch, column))]
    if len(others) != 1:
        raise UsageError(f"{path} needs a column of cases, and one with the title patient.")
    patients: dict[str, str] = {}
    for case, patient in zip(map(_plain, cases), others[0], strict=True):
        if case in names and patients.setdefault(case, patient) != patient:
            raise UsageError(f"{path} gives {case} two patients. Keep one.")
    return patients


def _patients(group_by: str, cases: Sequence[Case]) -> list[str]:
    names = [_plain(case.name) for case in cases]
    if group_by.lower().endswith(".csv"):
        found = _patients_in_table(Path(group_by), set(names))
        way = "Give each case a row, with its name and its patient"
    else:
        try:
            matches = {name: re.search(group_by, name) for name in names}
        except re.error as error:
            raise UsageError(f"--group-by is not a regular expression: {error}.") from error
        found = {name: m[1 if m.lastindex else 0] for name, m in matches.items() if m}
        way = "Give a pattern that matches the patient's part of each name, as '^[^_]+' may"
    if lost := [name for name in names if not found.get(name)]:
        raise UsageError(f"--group-by finds no patient for {lost[0]} ({len(lost)} in all). {way}.")
    return [found[name] for name in names]


def _held_out(config: Config, units: list[str]) -> set[str]:
    if config.fold is not None:  # scikit-learn's KFold(5, shuffle=True, random_state=12345)
        by_name = np.array(sorted(units), object)
        np.random.RandomState(12345).shuffle(by_name)
        return set(np.array_split(by_name, FOLDS)[_fold(config, FOLDS)])
    order = list(range(len(units)))
    if config.shuffle_split:
        order = np.random.default_rng([3, config.split_seed]).permutation(order).tolist()
    return {units[index] for index in order[int(round(len(units) * config.train_split, 6)) :]}


def _fold(config: Config, count: int) -> int:
    if not isinstance(config.fold, int) or config.fold >= count:
        raise UsageError(f"--fold takes 0 to {count - 1} here, not {config.fold}.")
    return config.fold


def _by_units(config: Config, cases: Sequence[Case], units: list[str]) -> Sides:
    held_out = _held_out(config, list(dict.fromkeys(units)))
    pairs = list(zip(cases, units, strict=True))
    return [c for c, u in pairs if u not in held_out], [c for c, u in pairs if u in held_out]


def split(config: Config, cases: Sequence[Case]) -> Sides:
    """Return the training and the validation cases, each in the task's order."""
    names = [case.name for case in cases]
    if all(name.endswith(FIRST_CHANNEL) for name in names):
        names = [name.removesuffix(FIRST_CHANNEL) for name in names]  # nnU-Net sorts without it
    return _by_units(config, cases, _patients(config.group_by, cases) if config.group_by else names)


def _listed(path: Path) -> list[Mapping[str, set[str]]]:
    try:
        listed = json.loads(read_text(path))
        return [{side: set(map(_plain, one[side])) for side in ("train", "val")} for one in listed]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(
            f'{path} must hold [{{"train": [NAMES], "val": [NAMES]}}, ...].'
        ) from error


def count(config: Config, found: Task) -> int:
    return len(_listed(found.folds)) if found.folds and not config.group_by else FOLDS


def divide(config: Config, found: Task) -> Sides:
    """Split a task, by its own folds if it has them and --group-by does not ask for others."""
    if config.fold is None or config.group_by or not found.folds:
        return split(config, found.cases)
    listed = _listed(found.folds)
    fold, names = listed[_fold(config, len(listed))], {_plain(case.name) for case in found.cases}
    if both := sorted(fold["train"] & fold["val"]):
        raise UsageError(f"{found.folds} has {both[0]} on both sides of fold {config.fold}.")
    if (lost := sorted((fold["train"] | fold["val"]) - names)) and not config.skip_bad_files:
        raise UsageError(
            f"{found.folds} names {len(lost)} cases that the task lacks, such as {lost[0]}. "
            "Mend or remove that file, or pass --skip-bad-files."
        )
    train, val = ([c for c in found.cases if _plain(c.name) in fold[s]] for s in ("train", "val"))
    return train, val
