"""A task from a dataset.json, as the Decathlon, nnU-Net and MONAI write it.

Its content is called the index here. An *entry* is one case in a list of the index.
"""

import json
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.files import read_text
from tensorflow_vnet.dataloading import pairing
from tensorflow_vnet.dataloading.task import Case, Fold, Task, parse_index_labels, strip_case_name
from tensorflow_vnet.imaging.channels import parse_index_names
from tensorflow_vnet.imaging.files import reading, volumes
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL

_FOLDS_FILE = "splits_final.json"  # nnU-Net's
_LATER_CHANNEL = re.compile(r"(.*)_000[1-9]")


def _lower_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    """Return the entry with its keys in lower case and without surrounding spaces."""
    return {key.strip().lower(): value for key, value in entry.items()}


def _to_path(folder: Path, listed: Any) -> Path:
    """Return the file that a text names, or the first of a list with a file for each channel."""
    text: str = listed[0] if isinstance(listed, list) else listed
    return folder / text.strip().replace("\\", "/")


def _locate_scan(folder: Path, entry: Any) -> Path:
    """Return the file of a scan that is listed bare, or under the key "image"."""
    path = _to_path(folder, _lower_keys(entry)["image"] if isinstance(entry, dict) else entry)
    # nnU-Net v1 lists scans without their channel's number.
    stem = volumes.strip_extension(path.name)
    extension = path.name.removeprefix(stem)
    numbered = path.parent / f"{stem}{FIRST_CHANNEL}{extension}"
    return numbered if not path.exists() and numbered.exists() else path


def _list_cases(index_path: Path, entries: list[Any]) -> list[Case]:
    """Return a case for each entry, named by its scan's path below the folder that all share."""
    folder = index_path.parent
    images = [_locate_scan(folder, entry) for entry in entries]
    for image, count in Counter(images).items():
        if count > 1:  # it could be trained on and scored
            raise UsageError(f"{index_path} lists {image} {count} times. Keep one.")

    cases = []
    for entry, image, name in zip(
        entries, images, reading.list_relative_names(images), strict=True
    ):
        fields = _lower_keys(entry)
        # "image" is one path, or a list with a path for each channel.
        later_channels = fields["image"][1:] if isinstance(fields["image"], list) else []
        channels = tuple(_locate_scan(folder, listed) for listed in later_channels)
        cases.append(
            Case(volumes.strip_extension(name), image, _to_path(folder, fields["label"]), channels)
        )
    return cases


def _find_folds_in_entries(cases: list[Case], entries: list[Any]) -> list[Fold]:
    """Return the folds of a list of MONAI's, in which each entry has its fold's number."""
    fold_by_name = {
        strip_case_name(case.name): _lower_keys(entry).get("fold")
        for case, entry in zip(cases, entries, strict=True)
    }
    numbers = sorted({number for number in fold_by_name.values() if number is not None}, key=int)
    if len(numbers) < 2:
        return []
    folds = []
    for number in numbers:
        val = frozenset(name for name, fold in fold_by_name.items() if fold == number)
        folds.append(Fold(train=frozenset(fold_by_name) - val, val=val))
    return folds


def _read_folds_file(path: Path) -> list[Fold]:
    """Return the training and validation names of each fold in nnU-Net's splits_final.json."""
    try:
        return [
            Fold(
                train=frozenset(map(strip_case_name, fold["train"])),
                val=frozenset(map(strip_case_name, fold["val"])),
            )
            for fold in json.loads(read_text(path))
        ]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    except (AttributeError, KeyError, TypeError) as error:
        form = '[{"train": [NAMES], "val": [NAMES]}, ...]'
        raise UsageError(f"{path} must hold {form}.") from error


def _list_named_cases(index_path: Path, entry_by_name: Mapping[str, Any]) -> list[Case]:
    """Return the cases under nnU-Net's key "dataset", whose files may lie anywhere."""
    entries = [
        {"image": entry["images"], "label": entry["label"]} for entry in entry_by_name.values()
    ]
    cases = _list_cases(index_path, entries)
    return [case._replace(name=name) for case, name in zip(cases, entry_by_name, strict=True)]


def _add_folder_cases(task: Task, folder: Path, missing_masks: str) -> Task:
    """Return the task with the files in nnU-Net's folders, which its index does not list."""
    channels = len(task.modalities)
    cases, notes = pairing.pair_folders(
        folder / "imagesTr", folder / "labelsTr", channels, missing_masks=missing_masks
    )
    # nnU-Net ends each file's name with its channel's number, from _0000 on.
    cases = [case._replace(name=case.name.removesuffix(FIRST_CHANNEL)) for case in cases]
    test_folder = folder / "imagesTs"
    test_files = pairing.index_by_stem(test_folder) if test_folder.is_dir() else {}
    tests = [file for stem, file in test_files.items() if not _LATER_CHANNEL.fullmatch(stem)]
    return replace(task, cases=cases, tests=tests, notes=notes)


def _parse_index(path: Path, missing_masks: str, *, is_literal: bool) -> Task:
    """Return the task that a dataset.json describes.

    With `is_literal`, as for runs of early releases, its validation list and its folds are ignored.
    """
    folder = path.parent
    index = _lower_keys(json.loads(read_text(path)))
    task = Task(
        name=folder.name,
        labels=parse_index_labels(index, path),
        modalities=parse_index_names(index),
        cases=[],
        tests=[_locate_scan(folder, entry) for entry in index.get("test") or ()],
    )
    if missing_masks != "skip" and ("training" in index or "dataset" in index):
        raise UsageError(f"{path} lists its masks, and {pairing.ONLY_FOR_TWO_FOLDERS}")
    # Only nnU-Net's layouts lack this list. In any other, the KeyError below reports it.
    if "training" not in index:
        if "dataset" in index:
            return replace(task, cases=_list_named_cases(path, index["dataset"]))
        if (folder / "imagesTr").is_dir():
            return _add_folder_cases(task, folder, missing_masks)

    training = index["training"]
    validation = [] if is_literal else index.get("validation") or index.get("val") or []
    cases = _list_cases(path, training + validation)
    folds = [] if is_literal else _find_folds_in_entries(cases[: len(training)], training)
    return replace(task, cases=cases, folds=folds, validation=cases[len(training) :])


def read(path: Path, *, is_literal: bool, missing_masks: str = "skip") -> Task:
    """Return the task of a dataset.json, with the folds of a splits_final.json beside it.

    With `is_literal`, as for runs of early releases, the index's own split is passed over.
    `missing_masks` is the value of --missing-masks.
    """
    try:
        task = _parse_index(path, missing_masks, is_literal=is_literal)
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        missing = f"has no {error} and " if isinstance(error, KeyError) else ""
        raise UsageError(
            f'{path} {missing}must hold "labels": {{"0": "background", ...}}, "modality": '
            '{"0": "MRI", ...} and "training": [{"image": PATH, "label": PATH}, ...]. '
            "nnU-Net's needs no list if imagesTr and labelsTr lie beside it."
        ) from error
    folds_path = path.parent / _FOLDS_FILE
    if folds_path.exists():
        task = replace(task, folds=_read_folds_file(folds_path))
    return task
