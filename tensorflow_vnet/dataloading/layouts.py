"""Listing a task's cases from the folder layouts that people keep them in."""

import json
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import watchdog
from common.data.folders import describe_others, list_entries, walk
from common.data.names import NameIndex
from common.errors import UsageError
from common.files import read_text
from tensorflow_vnet.config import INDEX, ORGANS, Config
from tensorflow_vnet.dataloading import dicom_task, task
from tensorflow_vnet.dataloading.task import Case, Fold, Task
from tensorflow_vnet.imaging.channels import names_in_index
from tensorflow_vnet.imaging.files import dicom, reading, volumes
from tensorflow_vnet.imaging.files.reading import FIRST_CHANNEL, Rules

FOLDS = "splits_final.json"
_MASK_ENDING = re.compile(r"[_.-](seg|segmentation|masks?|labels?|gt)$", re.I)
_PREDICTION_ENDING = re.compile(r"[_.-](pred|prediction|seg|segmentation|masks?|labels?)$", re.I)
_SCAN_ENDING = re.compile(r"(_0000|[_.-](image|img))$", re.I)
_CHANNELS = 10  # the most that are looked for
_LATER_CHANNEL = re.compile(r"(.*)_000[1-9]")


@watchdog.suspend_timeout()
def read(config: Config) -> Task:
    found, rules = _list(config), Rules.of(config)
    labels = found.labels if rules.is_literal else found.labels.with_ignore()
    return replace(found, labels=labels, rules=rules)


def _list(config: Config) -> Task:
    drawn = _structure_sets(config.masks) if config.masks else []
    if drawn and config.images and (series := dicom_task.files_in(config.images)):
        return dicom_task.read(config, config.images.name, list(dict.fromkeys(series + drawn)))
    if config.masks:
        if (
            not config.images
            and config.masks.is_dir()
            and any(map(os.DirEntry.is_dir, list_entries(config.masks)))
        ):
            raise UsageError(f"{config.masks} holds folders. Give --images too, to name the cases.")
        return _pair(config, config.images or config.masks, config.masks)
    if config.data is None:
        raise UsageError(f"give --data DIR, a folder with a {INDEX}; or --images and --masks.")
    found = [config.data] if config.data.is_file() else sorted(config.data.glob("*"))
    for path in found:
        if path == config.data or path.name.lower() == INDEX:
            return _read_index(path, config.case_rules == "literal")
    if folders := [folder for folder in (config.data, *found) if (folder / ORGANS).is_dir()]:
        return _by_organ(config, config.data, folders)
    if config.data.is_dir() and (files := dicom_task.files_in(config.data)):
        return dicom_task.read(config, config.data.name, files)
    cause = f"has no {INDEX} and no DICOM files" if config.data.exists() else "does not exist"
    raise UsageError(f"{config.data} {cause}. Give a task's folder, or --images DIR --masks DIR.")


def _structure_sets(place: Path) -> list[Path]:
    """Return the DICOM files at a place of masks, unless it holds masks of another format."""
    has_volumes = place.is_dir() and any(walk(place, volumes.SUFFIXES, Counter()))
    return [] if has_volumes else dicom_task.files_in(place)


def _lower_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()}


def _listed_file(folder: Path, entry: Any, key: str) -> Path:
    is_bare = key == "image" and not isinstance(entry, dict)
    text = entry if is_bare else _lower_keys(entry)[key]
    text = text[0] if isinstance(text, list) else text  # a file for each channel
    path: Path = folder / text.strip().replace("\\", "/")
    stem = volumes.stem(path.name)  # nnU-Net v1 lists scans without their channel's number
    numbered = path.parent / f"{stem}{FIRST_CHANNEL}{path.name[len(stem) :]}"
    return numbered if key == "image" and not path.exists() and numbered.exists() else path


def _listed_cases(path: Path, listed: list[Any]) -> list[Case]:
    files = [[_listed_file(path.parent, one, key) for key in ("image", "label")] for one in listed]
    for image, count in Counter(image for image, _ in files).most_common(1):
        if count > 1:  # it could be trained on and scored
            raise UsageError(f"{path} lists {image} {count} times. Keep one.")
    names = map(volumes.stem, reading.relative_names([image for image, _ in files]))
    scans = (_lower_keys(one)["image"] for one in listed)
    later = (
        [_listed_file(path.parent, f, "image") for f in own[1:]] if isinstance(own, list) else ()
        for own in scans
    )
    return [Case(n, a, b, tuple(c)) for n, (a, b), c in zip(names, files, later, strict=True)]


def _entry_folds(cases: list[Case], listed: list[Any]) -> list[Fold]:
    """MONAI's lists give each case its fold."""
    folds = [_lower_keys(one).get("fold") for one in listed]
    own = {task.plain_name(case.name): fold for case, fold in zip(cases, folds, strict=False)}
    numbers = sorted({fold for fold in folds if fold is not None}, key=int)
    sides = [frozenset(name for name, fold in own.items() if fold == number) for number in numbers]
    return [Fold(frozenset(own) - val, val) for val in sides] if numbers[1:] else []


def _listed_folds(path: Path) -> list[Fold]:
    try:
        listed = json.loads(read_text(path))
        return [
            Fold(*(frozenset(map(task.plain_name, one[s])) for s in Fold._fields)) for one in listed
        ]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise UsageError(
            f'{path} must hold [{{"train": [NAMES], "val": [NAMES]}}, ...].'
        ) from error


def _read_index(path: Path, is_literal: bool) -> Task:
    folder, notes, held, folds = path.parent, list[str](), list[Any](), list[Fold]()
    try:
        index = _lower_keys(json.loads(read_text(path)))
        labels = task.labels_of_index(index, path)
        modalities = names_in_index(index)
        tests = [_listed_file(folder, entry, "image") for entry in index.get("test") or ()]
        if "dataset" in index and "training" not in index:  # nnU-Net's, for files that lie anywhere
            own = [
                {"image": one["images"], "label": one["label"]} for one in index["dataset"].values()
            ]
            named = zip(_listed_cases(path, own), index["dataset"], strict=True)
            cases = [case._replace(name=name) for case, name in named]
        elif "training" in index or not (folder / "imagesTr").is_dir():
            held = [] if is_literal else index.get("validation") or index.get("val") or []
            cases = _listed_cases(path, index["training"] + held)
            folds = [] if is_literal else _entry_folds(cases, index["training"])
        else:
            cases, notes = _paired_cases(folder / "imagesTr", folder / "labelsTr", len(modalities))
            cases = [case._replace(name=case.name.removesuffix(FIRST_CHANNEL)) for case in cases]
            listed = by_stem(folder / "imagesTs") if (folder / "imagesTs").is_dir() else {}
            tests = [file for name, file in listed.items() if not _LATER_CHANNEL.fullmatch(name)]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        missing = f"has no {error} and " if isinstance(error, KeyError) else ""
        raise UsageError(
            f'{path} {missing}must hold "labels": {{"0": "background", ...}}, "modality": '
            '{"0": "MRI", ...} and "training": [{"image": PATH, "label": PATH}, ...]. '
            "nnU-Net's needs no list if imagesTr and labelsTr lie beside it."
        ) from error
    folds = _listed_folds(folder / FOLDS) if (folder / FOLDS).exists() else folds
    return Task(
        folder.name, labels, modalities, cases, tests, notes, folds, cases[len(cases) - len(held) :]
    )


def by_stem(folder: Path, others: Counter[str] | None = None) -> dict[str, Path]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give a folder of NIfTI, NRRD or MHA files.")
    files: dict[str, Path] = {}
    for name in walk(folder, volumes.SUFFIXES, Counter() if others is None else others):
        stem = volumes.stem(name)  # Slicer saves CASE.seg.nrrd beside CASE.nrrd
        if volumes.is_segmentation(Path(name)) and not _MASK_ENDING.search(stem):
            stem += "_seg"
        if (first := files.setdefault(stem, folder / name)) != folder / name:
            raise UsageError(f"{first} and {folder / name} have the same name. Keep one.")
    return files


def _series_in(folder: Path, others: Counter[str]) -> dict[str, Path]:
    others.clear()  # they were counted as files of unknown types
    places = dict.fromkeys((folder / name).parent for name in walk(folder, ("",), Counter()))
    return {str(place.relative_to(folder)): place for place in places if dicom.is_series(place)}


class MaskFinder:
    """Finds a case's mask: of its name, with an ending such as _seg, or in a folder of its name."""

    def __init__(
        self, folder: Path, files: Mapping[str, Path], are_predictions: bool = False
    ) -> None:
        ending = _PREDICTION_ENDING if are_predictions else _MASK_ENDING
        if are_predictions:  # segments keep the overlaps that the mask beside them has lost
            layered = {name for name, file in files.items() if volumes.is_segmentation(file)}
            files = {name: file for name, file in files.items() if f"{name}_seg" not in layered}
        plain = {ending.sub("", name): file for name, file in files.items()}
        claims = Counter(ending.sub("", name) for name in files)
        self._doubtful = {name for name in plain if claims[name] > 1 and name not in files}
        # Folders of one file each hold masks of values, and others a file for each organ.
        parents = {str(Path(name).parent): file for name, file in files.items()}
        if len(parents) < len(files) or any(name.endswith(ORGANS) for name in parents):
            parents = {name.removesuffix(f"/{ORGANS}"): f.parent for name, f in parents.items()}
        self._files, self._folder = parents | plain | dict(files), folder
        self._index, self._names = NameIndex(list(self._files)), list(self._files)
        self._are_predictions = are_predictions

    def find(self, name: str) -> Path | None:
        plain = _SCAN_ENDING.sub("", name)
        names = [name, plain]
        if self._are_predictions:  # they are named after scans, and the case may be after its mask
            plain = _MASK_ENDING.sub("", plain)
            names += [plain, plain + FIRST_CHANNEL]
        for wanted in names:
            if (found := self._index.find(wanted)) is not None:
                if self._names[found] in self._doubtful:
                    raise UsageError(f"{self._folder} has several masks for {name}. Keep one.")
                return self._files[self._names[found]]
        return None


def _channel_files(case: Case, most: int) -> list[Path]:
    """Where the mask is numbered too, the numbers count cases and not channels."""
    is_numbered = case.mask.name.count(FIRST_CHANNEL) >= case.image.name.count(FIRST_CHANNEL)
    return [] if is_numbered else list(filter(Path.exists, reading.channel_files(case.image, most)))


def _paired_cases(
    image_folder: Path, mask_folder: Path, channels: int
) -> tuple[list[Case], list[str]]:
    """`channels` is 0 if their number is not known."""
    others: Counter[str] = Counter()
    images = by_stem(image_folder, others) or _series_in(image_folder, others)
    masks = by_stem(mask_folder, others)
    ended = {name: file for name, file in masks.items() if _MASK_ENDING.search(name)}
    if image_folder == mask_folder and 0 < len(ended) < len(masks):  # both kinds in one folder
        images, masks = {name: file for name, file in images.items() if name not in ended}, ended
    finder = MaskFinder(mask_folder, masks)
    pairs = ((name, image, finder.find(name)) for name, image in images.items())
    cases = [Case(name, image, mask) for name, image, mask in pairs if mask]
    if not cases:
        raise UsageError(f"no scan in {image_folder} has a mask of its name in {mask_folder}.")
    for mask, count in Counter(case.mask for case in cases).most_common(1):
        if count > 1:  # it could be trained on and scored
            raise UsageError(f"{mask} is the mask of {count} scans in {image_folder}. Keep one.")
    paired = {path for case in cases for path in (case.image, case.mask)}
    paired |= {file for case in cases for file in _channel_files(case, channels or _CHANNELS)}
    notes = describe_others(others, "NIfTI, NRRD or MHA")
    for kind, files in (("Scans with no mask", images), ("Masks with no scan", masks)):
        if alone := [path.name for path in files.values() if not {path, path.parent} & paired]:
            notes.append(f"{kind}, left out ({len(alone)}): {', '.join(alone)}")
    return cases, notes


def _pair(config: Config, images: Path, masks: Path) -> Task:
    modalities = config.channel_names
    if images.is_file() or dicom.is_series(images):
        cases, notes = [Case(volumes.stem(images.name), images, masks)], list[str]()
    else:
        cases, notes = _paired_cases(images, masks, len(modalities))
    channels = len(_channel_files(cases[0], _CHANNELS))
    is_assumed = channels > 1 and not modalities
    return Task(
        images.name,
        task.parse_labels(config.labels),
        ["MRI"] * channels if is_assumed else modalities,
        cases,
        notes=notes,
        are_modalities_assumed=is_assumed,
    )


def _by_organ(config: Config, root: Path, folders: list[Path]) -> Task:
    """TotalSegmentator's: each case's folder holds its scan, and a folder of one mask an organ."""
    cases = []
    for folder in folders:
        files = [Path(e) for e in list_entries(folder) if e.name.lower().endswith(volumes.SUFFIXES)]
        scans = [f for f in files if volumes.stem(f.name).lower() in ("ct", "mr", "mri")] or files
        if len(scans) != 1:
            raise UsageError(f"{folder} must hold one scan beside {ORGANS}, such as ct.nii.gz.")
        cases.append(Case(folder.name, scans[0], folder / ORGANS))
    is_ct = all(volumes.stem(case.image.name).lower() == "ct" for case in cases)
    modalities = config.channel_names or (["CT"] if is_ct else [])
    return Task(root.name, task.parse_labels(config.labels), modalities, cases)
