"""The images and class names that a classifier's commands work on."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from common import datasets, images, machine, processes, runs, settings
from common.errors import UsageError
from common.files import describe_others, write_text
from common.image_folders import ImageData, Split, list_images, walk_images, was_divided
from common.labels import read_classes
from common.settings import Config

DATA = ("data", "dataset", "val_labels", "skip_bad_files")  # the settings that name a run's images


class Ranks(Protocol):
    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int: ...
    def sum(self, values: NDArray[Any]) -> NDArray[np.float64]: ...
    def say(self, text: str) -> None: ...


def load(
    config: Any,
    ranks: Ranks,
    classes: list[str] | None = None,
    training: bool = True,
    scoring: bool = True,
) -> ImageData:
    """List --data, with the classes of --classes, else `classes`, else its own folders."""
    if config.data is None:
        raise UsageError("give --data DIR, a folder with the images.")
    data = list_images(
        config.data,
        classes=read_classes(config.classes) if config.classes else classes,
        val_labels=config.val_labels,
        val_fraction=config.val_fraction,
        seed=config.seed,
        training=training,
        scoring=scoring,
    )
    for note in data.notes:
        ranks.say(note)
    outputs = config.num_of_class or len(data.classes)
    if outputs < len(data.classes):
        raise UsageError(f"--num-of-class is {outputs}, but there are {len(data.classes)} classes.")
    unused = [f"(unused {index})" for index in range(len(data.classes), outputs)]
    train = _readable(config, ranks, data.train) if training else data.train
    val = _readable(config, ranks, data.val)
    skipped = len(data.train) + len(data.val) - len(train) - len(val)
    return ImageData(data.classes + unused, train, val, data.notes, data.held_out, skipped)


def _readable(config: Any, ranks: Ranks, split: Split) -> Split:
    """With --skip-bad-files, decode everything first, so that the order does not depend on luck."""
    if not (config.skip_bad_files and len(split)):
        return split
    share = range(ranks.rank, len(split), ranks.size)
    paths = [split.path(item) for item in share]
    bad = np.zeros(len(split))
    for index in images.find_unreadable(paths, machine.cores(), lambda _: processes.heartbeat()):
        bad[share[index]] = 1
    bad = ranks.sum(bad)
    if bad.all():
        raise UsageError(f"no image in {split.root} can be read. The doctor command says why.")
    if bad.any():
        names = ", ".join(split.files[item] for item in np.flatnonzero(bad)[:5])
        ranks.say(f"Skipped {int(bad.sum())} unreadable files in {split.root}, such as {names}")
    return split.subset(bad == 0)


def with_data_of_run(
    config: Config, ranks: Ranks, weights: Path, manifest: Mapping[str, Any]
) -> Config:
    """Without --data, take the data of the run that wrote `weights`; divide it as that run did."""
    folders = weights.parents[:3] if manifest else ()
    run = next(filter(None, (runs.stored_settings(f, manifest["app"]) for f in folders)), None)
    if run and config.data is None:
        config = settings.inherit(config, run, DATA)
    config = datasets.located(config)
    if config.data is None:
        raise UsageError("these weights come with no run, so give --data DIR.")
    if held_out := manifest.get("held_out"):
        if was_divided(config.data, manifest["classes"], held_out):
            return settings.inherit(config, held_out, ("val_fraction", "seed"))
        ranks.say(f"{config.data} is not what the run divided; images it trained on may count.")
    return config


def output_names(config: Any, manifest: Mapping[str, Any], outputs: int) -> list[str] | None:
    """The names of a trained network's outputs, from --classes or its manifest."""
    names = read_classes(config.classes) if config.classes else manifest.get("classes")
    if names and len(names) != outputs:
        raise UsageError(f"{config.classes} lists {len(names)} classes; the network has {outputs}.")
    return names


def names_or_numbers(config: Any, manifest: Mapping[str, Any], outputs: int) -> list[str]:
    return output_names(config, manifest, outputs) or [str(index) for index in range(outputs)]


def load_for_scoring(
    config: Any, ranks: Ranks, manifest: Mapping[str, Any], outputs: int
) -> ImageData:
    data = load(config, ranks, output_names(config, manifest, outputs), training=False)
    if len(data.classes) != outputs:
        raise UsageError(
            f"the network has {outputs} classes and {config.data} has {len(data.classes)}. "
            "Give --classes FILE, with the network's classes in order."
        )
    return data


def find_images(config: Any, ranks: Ranks, places: Sequence[Path]) -> Split:
    """What predict was given."""
    files: list[str] = []
    others: Counter[str] = Counter()
    for place in places:
        if not place.exists():
            raise UsageError(f"{place} does not exist. Give image files or folders of them.")
        is_folder = place.is_dir()
        files += [str(place / f) for f in walk_images(place, others)] if is_folder else [str(place)]
    for note in describe_others(others):
        ranks.say(note)
    if not files:
        raise UsageError("predict found no images. Give image files or folders of them.")
    return _readable(config, ranks, Split(Path(), files, np.zeros(len(files), dtype=np.int64)))


def write_predictions(out: Path | None, predictions: Sequence[Mapping[str, Any]]) -> None:
    path = (out or Path()) / "predictions.jsonl"
    write_text(path, "".join(json.dumps(p, ensure_ascii=False) + "\n" for p in predictions))
    for shown in predictions[:10]:
        print(f"{shown['file']}: {shown['classes'][0]} ({shown['scores'][0]:.2f})")
    print(f"Wrote {len(predictions)} predictions to {path}")
