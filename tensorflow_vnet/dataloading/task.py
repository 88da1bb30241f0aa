"""A segmentation task: its labels, channels and cases, from dataset.json or from two folders."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from common import watchdog
from common.data.labels import NameIndex
from common.errors import UsageError
from common.files import describe_others, read_text, walk
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import volumes

INDEX = "dataset.json"
MAX_LABELS = 256


class Case(NamedTuple):
    name: str
    image: Path
    mask: Path


@dataclass(frozen=True)
class Task:
    name: str
    labels: dict[int, str]  # by rising value in the masks, from 0; empty until those are read
    modalities: list[str]  # one for each channel; empty until a scan is read
    cases: list[Case]
    tests: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


@watchdog.busy()
def read(config: Config) -> Task:
    if config.images and config.masks:
        return _pair(config, config.images, config.masks)
    if config.data is None:
        raise UsageError(f"give --data DIR, a folder with a {INDEX}; or --images and --masks.")
    found = [config.data] if config.data.is_file() else sorted(config.data.glob("*"))
    for path in found:
        if path == config.data or path.name.lower() == INDEX:
            return _read_index(path)
    cause = f"has no {INDEX}" if config.data.exists() else "does not exist"
    raise UsageError(f"{config.data} {cause}. Give a task's folder, or --images DIR --masks DIR.")


def _checked_labels(pairs: Iterable[tuple[Any, Any]], origin: object) -> dict[int, str]:
    labels: dict[int, str] = {}
    for value, name in pairs:
        if not (str(value).strip().isdecimal() and int(value) < 1 << 16 and str(name).strip()):
            raise UsageError(f"{origin}: {value}={name} is not a value up to 65535 and a name.")
        if int(value) in labels:
            raise UsageError(f"{origin}: the value {value} has two names. Keep one.")
        labels[int(value)] = str(name).strip()
    labels = dict(sorted(({0: "background"} | labels).items()))
    name, count = Counter(name.casefold() for name in labels.values()).most_common(1)[0]
    if count > 1:
        raise UsageError(f"{origin}: {count} values are called {name!r}. Give each its own name.")
    if not 2 <= len(labels) <= MAX_LABELS:
        raise UsageError(f"{origin}: give 1 to {MAX_LABELS - 1} labels besides the background.")
    return labels


def labels_found(values: Iterable[int], origin: object) -> dict[int, str]:
    return _checked_labels(((value, f"label {value}") for value in values if value), origin)


def _lower_keys(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {key.strip().lower(): value for key, value in entry.items()}


def _read_index(path: Path) -> Task:
    def file(entry: Any, key: str) -> Path:
        is_bare = key == "image" and not isinstance(entry, dict)
        text: str = entry if is_bare else _lower_keys(entry)[key]
        return path.parent / text.strip().replace("\\", "/")

    try:
        index = _lower_keys(json.loads(read_text(path)))
        pairs = list(index["labels"].items())
        if not any(value.strip().isdecimal() for value, _ in pairs):  # nnU-Net v2 has name: value
            pairs = [(value, name) for name, value in pairs]
        channels = index.get("modality") or index.get("channel_names") or {}
        modalities = [channels[key].strip() for key in sorted(channels, key=int)]
        files = [(file(entry, "image"), file(entry, "label")) for entry in index["training"]]
        tests = [file(entry, "image") for entry in index.get("test") or ()]
    except (json.JSONDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid JSON: {error}.") from error
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        missing = f"has no {error} and " if isinstance(error, KeyError) else ""
        raise UsageError(
            f'{path} {missing}must hold "labels": {{"0": "background", ...}}, "modality": '
            '{"0": "MRI", ...} and "training": [{"image": PATH, "label": PATH}, ...].'
        ) from error
    for image, count in Counter(image for image, _ in files).most_common(1):
        if count > 1:  # it could be trained on and scored
            raise UsageError(f"{path} lists {image} {count} times. Keep one.")
    names = relative_names([image for image, _ in files])
    cases = [Case(volumes.stem(name), *pair) for name, pair in zip(names, files, strict=True)]
    return Task(path.parent.name, _checked_labels(pairs, path), modalities, cases, tests)


def relative_names(paths: Sequence[Path]) -> list[str]:
    """Files' names, below the deepest folder that holds them all."""
    plain = [Path(os.path.abspath(path)) for path in paths]
    top = os.path.commonpath([path.parent for path in plain] or [Path()])
    return [str(path.relative_to(top)) for path in plain]


def _by_stem(folder: Path, others: Counter[str]) -> dict[str, Path]:
    if not folder.is_dir():
        raise UsageError(f"{folder} is not a folder. Give a folder of .nii or .nii.gz files.")
    files: dict[str, Path] = {}
    for name in walk(folder, volumes.SUFFIXES, others):
        if (first := files.setdefault(volumes.stem(name), folder / name)) != folder / name:
            raise UsageError(f"{first} and {folder / name} have the same name. Keep one.")
    return files


def _pair(config: Config, image_folder: Path, mask_folder: Path) -> Task:
    others: Counter[str] = Counter()
    images, masks = _by_stem(image_folder, others), _by_stem(mask_folder, others)
    index, mask_files = NameIndex(list(masks)), list(masks.values())
    cases = []
    for name, image in images.items():
        found = index.find(name)
        if found is None and name.removesuffix("_0000") + "_0001" not in images:
            found = index.find(name.removesuffix("_0000"))  # nnU-Net's name for a lone channel
        if found is not None:
            cases.append(Case(name, image, mask_files[found]))
    if not cases:
        raise UsageError(f"no scan in {image_folder} has a mask of its name in {mask_folder}.")
    paired = {path for case in cases for path in (case.image, case.mask)}
    notes = describe_others(others, "NIfTI")
    for kind, files in (("Scans with no mask", images), ("Masks with no scan", masks)):
        if alone := [path.name for path in files.values() if path not in paired]:
            notes.append(f"{kind}, left out ({len(alone)}): {', '.join(alone)}")
    modalities = config.modality.split(",") if config.modality else []
    return Task(
        image_folder.parent.name, _named_labels(config.labels), modalities, cases, [], notes
    )


def _named_labels(text: str | None) -> dict[int, str]:
    if not text:
        return {}
    names = text.split(",")
    first = 0 if names[0].strip().lower() == "background" else 1
    pairs = [n.split("=", 1) if "=" in n else (v, n) for v, n in enumerate(names, start=first)]
    return _checked_labels(((value, name) for value, name in pairs), "--labels")


def require_tests(found: Task) -> list[Path]:
    if not found.tests:
        raise UsageError(
            f'{found.name} lists no "test" scans. Add them to its {INDEX}, or name the files: '
            "predict FILES --checkpoint RUN."
        )
    return found.tests


def split(config: Config, cases: Sequence[Case]) -> tuple[list[Case], list[Case]]:
    """Return the training and the validation cases, each in the task's order."""
    order = list(range(len(cases)))
    if config.fold is not None:  # scikit-learn's KFold(5, shuffle=True, random_state=12345)
        by_name = np.array(sorted(order, key=lambda index: cases[index].name))
        np.random.RandomState(12345).shuffle(by_name)
        held_out = set(np.array_split(by_name, 5)[config.fold])
    else:
        if config.shuffle_split:
            order = np.random.default_rng([3, config.split_seed]).permutation(order).tolist()
        held_out = set(order[int(round(len(cases) * config.train_split, 6)) :])
    train = [case for index, case in enumerate(cases) if index not in held_out]
    return train, [case for index, case in enumerate(cases) if index in held_out]
