"""The program's flags. Those about the data are the classifiers' own."""

from dataclasses import dataclass
from pathlib import Path

from common.images.index import request
from common.images.options import reuse
from common.settings import setting

LOCATE = "locate"  # a purpose: only say where each image lies in its shard
NO_COLUMN = "none"  # as --split-column or --group-by
_PURPOSES = (request.CHECK, request.TRAIN, request.TRAIN_ONLY, request.SCORE, request.BENCHMARK)


# fmt: off
@dataclass(frozen=True)
class Options:
    data: Path = reuse("data", help="folder with the images, in class folders or in shards")
    out: Path = setting(None, "folder for index.csv and index.html", "data")
    classes: Path | None = reuse("classes", group="labels")
    train_labels: Path | None = reuse("train_labels", group="labels")
    val_labels: Path | None = reuse("val_labels", group="labels")
    label_column: str | None = reuse("label_column", group="labels")
    multi_label: bool | None = reuse("multi_label", group="labels")
    uncertain_labels: str | None = reuse("uncertain_labels", group="labels")
    split_column: str | None = reuse("split_column", group="splits")
    val_fraction: float | None = reuse("val_fraction", group="splits")
    seed: int = reuse("seed", help="random seed of the validation split", group="splits")
    group_by: str | None = reuse("group_by", group="splits")
    group_similar: bool = reuse("group_similar", group="splits")
    earlier_index: Path | None = setting(
        None, "an index.csv whose images keep their splits (default: the latest of the same data)",
        "splits", metavar="FILE")
    checkpoint: Path | None = setting(
        None, "weights that a training will start from; what they have seen is not held out",
        "splits", metavar="PATH")
    alpha: str | None = reuse("alpha", group="pixels")
    pixel_range: tuple[float, float] | None = reuse("pixel_range", group="pixels")
    skip_bad_files: bool = reuse(
        "skip_bad_files", default=True, help="leave unreadable files out, instead of stopping",
        group="pixels")

    # An app passes these, and --help does not list them.
    for_app: bool = setting(False, "print nothing, and tell where images lie in shards", "app")
    purpose: str = setting(
        request.CHECK, "what the index is for", "app", choices=(*_PURPOSES, LOCATE))
    split: str = reuse("eval_split", aliases=(), group="app")
    score_seen: bool = reuse("score_seen", group="app")
    run: Path | None = setting(None, "the folder of the run that will keep the index", "app")
    network_classes: Path | None = setting(None, "the network's classes, parted by NUL", "app")
# fmt: on
