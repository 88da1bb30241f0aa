from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from common.cli.options import name_data
from common.images.options import shared
from common.images.transform import Transform
from common.run.verdict import Expected
from common.settings import setting


@dataclass(frozen=True)
class Config:
    name: str = shared("name")
    recipe: str | None = shared("recipe")
    out: Path | None = shared("out")
    checkpoint: Path | None = shared("checkpoint")

    data: Path | None = shared("data")
    dataset: str | None = shared("dataset")
    classes: Path | None = shared("classes")
    train_labels: Path | None = shared("train_labels")
    val_labels: Path | None = shared("val_labels")
    label_column: str | None = shared("label_column")
    multi_label: bool | None = shared("multi_label")
    uncertain_labels: str | None = shared("uncertain_labels")
    split_column: str | None = shared("split_column")
    val_fraction: float | None = shared("val_fraction")
    group_by: str | None = shared("group_by")
    group_similar: bool = shared("group_similar")
    score_seen: bool = shared("score_seen")
    eval_split: str = shared("eval_split")
    alpha: str | None = shared("alpha")
    pixel_range: tuple[float, float] | None = shared("pixel_range")
    skip_bad_files: bool = shared("skip_bad_files")

    image_size: int = shared("image_size", default=16)
    num_of_class: int | None = shared("num_of_class")
    seed: int = shared("seed")
    seeds: int | None = shared("seeds")
    epochs: int = shared("epochs", default=2)
    batch_size: int = shared("batch_size", default=8)
    replicas: int | None = shared("replicas")
    lr: float = setting(0.001, "learning rate", "training", trains=True, low=0)
    momentum: float = shared("momentum")
    flip: bool = shared("flip")
    class_balanced: bool = shared("class_balanced")
    save_interval: int = shared("save_interval")
    save_minutes: float = shared("save_minutes")
    step_seconds: float = setting(
        0.0, "pause after each step, so that a test can interrupt the training", "training", low=0
    )

    device: str = shared("device")
    nproc: int = shared("nproc")
    nnodes: int | None = shared("nnodes")
    node_rank: int | None = shared("node_rank")
    master: str | None = shared("master")
    rank_timeout: float = shared("rank_timeout")

    expected: Expected | None = None
    origins: Mapping[str, str] = field(default_factory=dict)
    command: tuple[str, ...] = ()

    @property
    def data_name(self):
        return name_data(self.dataset, self.data)

    @property
    def test_transform(self):
        return Transform(self.image_size, "whole", self.image_size, [127.5] * 3, [127.5] * 3)
