"""What a command needs of its data."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common.data import digests
from common.images.protocols import ClassifierConfig
from common.images.reading.pixels import Reading
from common.manifests import Manifest

# The settings that only prepare_images reads.
LABEL_SETTINGS = ("train_labels", "val_labels", "label_column", "split_column", "uncertain_labels")
SPLIT_SETTINGS = ("val_fraction", "group_by", "group_similar")
_OTHER_SETTINGS = ("data", "classes", "seed", "score_seen", "skip_bad_files")
_TABLE_OF_GROUPS = re.compile(r".*\.(?:csv|tsv)(?=:|$)", re.IGNORECASE)
_USUAL_TABLES = ("metadata.jsonl", "metadata.csv", "metadata.parquet")

# The values of prepare_images's --purpose.
TRAIN = "train"
TRAIN_ONLY = "train-only"  # nothing is scored, so nothing is held out
SCORE = "score"
BENCHMARK = "benchmark"  # only the files' names and labels are needed
CHECK = "check"  # a training if the data allows one, and else a score


@dataclass(frozen=True)
class Request:
    """What a command wants an index for, with the settings that shape it."""

    config: ClassifierConfig
    purpose: str
    reading: Reading
    weights: Path | None = None  # those that the command starts from
    classes: list[str] | None = None  # of the network that is scored
    is_multi_label: bool | None = None
    resumed: Manifest | None = None  # the run's own newest manifest

    @property
    def data(self) -> Path:
        assert self.config.data
        return self.config.data

    @property
    def is_for_an_index(self) -> bool:
        """Whether --data names an index, and no folder of images."""
        return self.data.suffix.lower() in (".csv", ".tsv", ".txt") and not self.data.is_dir()

    def collect_options(self) -> dict[str, Any]:
        """Return the values of prepare_images's flags."""
        names = (*LABEL_SETTINGS, *SPLIT_SETTINGS, *_OTHER_SETTINGS)
        from_config = {name: getattr(self.config, name) for name in names}
        return from_config | {
            "purpose": self.purpose,
            "split": self.config.eval_split,
            "multi_label": self.is_multi_label,
            "checkpoint": self.weights,
            "run": self.config.out if self.purpose == TRAIN else None,
            "alpha": self.reading.alpha,
            "pixel_range": self.reading.pixel_range,
        }

    def key(self) -> str:
        """Return a name that is the same for requests that get the same index."""
        if self.resumed:
            # The launcher's config lacks settings that the ranks restore from the checkpoint, so
            # only these two values are sure to be the same in both.
            return digests.hash_text(self.data, self.config.out)
        return digests.hash_text(self.collect_options(), self.classes)

    def digest_label_sources(self, root: Path, split_folders: Mapping[str, str]) -> str:
        """Return a digest of the tables and the flags that give the labels and the groups.

        A resuming run learns from it whether they have changed. `root` is the data's folder, and
        `split_folders` has each split's folder below it.
        """
        sources = [getattr(self.config, name) for name in (*LABEL_SETTINGS, "classes")]
        # --group-by may name a table, as FILE.csv or FILE.csv:COLUMN.
        if table := _TABLE_OF_GROUPS.match(self.config.group_by or ""):
            sources.append(Path(table[0]).expanduser())
        for folder in sorted({"", *split_folders.values()}):
            tables = [root / folder / name for name in _USUAL_TABLES]
            sources += filter(Path.is_file, tables)
        contents = [
            digests.hash_file(source) if isinstance(source, Path) else source for source in sources
        ]
        return digests.hash_text(*contents)
