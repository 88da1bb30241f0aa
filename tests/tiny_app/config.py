from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from common.cli.options import name_data
from common.images.options import reuse
from common.images.transform import Transform
from common.run.verdict import Expected
from common.settings import setting


@dataclass(frozen=True)
class Config:
    name: str = reuse("name")
    recipe: str | None = reuse("recipe")
    out: Path | None = reuse("out")
    checkpoint: Path | None = reuse("checkpoint")

    data: Path | None = reuse("data")
    dataset: str | None = reuse("dataset")
    classes: Path | None = reuse("classes")
    train_labels: Path | None = reuse("train_labels")
    val_labels: Path | None = reuse("val_labels")
    label_column: str | None = reuse("label_column")
    multi_label: bool | None = reuse("multi_label")
    uncertain_labels: str | None = reuse("uncertain_labels")
    split_column: str | None = reuse("split_column")
    val_fraction: float | None = reuse("val_fraction")
    group_by: str | None = reuse("group_by")
    group_similar: bool = reuse("group_similar")
    score_seen: bool = reuse("score_seen")
    eval_split: str = reuse("eval_split")
    alpha: str | None = reuse("alpha")
    pixel_range: tuple[float, float] | None = reuse("pixel_range")
    skip_bad_files: bool = reuse("skip_bad_files")

    image_size: int = reuse("image_size", default=16)
    num_of_class: int | None = reuse("num_of_class")
    seed: int = reuse("seed")
    seeds: int | None = reuse("seeds")
    epochs: int = reuse("epochs", default=2)
    batch_size: int = reuse("batch_size", default=8)
    replicas: int | None = reuse("replicas")
    lr: float = setting(0.001, "learning rate", "training", trains=True, low=0)
    momentum: float = reuse("momentum")
    flip: bool = reuse("flip")
    class_balanced: bool = reuse("class_balanced")
    save_interval: int = reuse("save_interval")
    save_minutes: float = reuse("save_minutes")
    step_seconds: float = setting(
        0.0, "pause after each step, so that a test can interrupt the training", "training", low=0
    )

    device: str = reuse("device")
    nproc: int = reuse("nproc")
    nnodes: int | None = reuse("nnodes")
    node_rank: int | None = reuse("node_rank")
    master: str | None = reuse("master")
    rank_timeout: float = reuse("rank_timeout")

    expected: Expected | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()

    @property
    def data_name(self):
        return name_data(self.dataset, self.data)

    @property
    def test_transform(self):
        return Transform(self.image_size, "whole", self.image_size, [127.5] * 3, [127.5] * 3)
