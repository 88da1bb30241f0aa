"""The reference's Python interface: `Trainer(TrainerConfig(...), ClusterConfig(...))()`."""

import sys
from pathlib import Path
from typing import Any, NamedTuple

if not __package__:  # imported under the reference's name, from this folder
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from common.cli.flags import OVERRIDDEN_BY
from common.errors import UsageError
from pytorch_fixres_npu import arguments
from pytorch_fixres_npu.commands import train
from pytorch_fixres_npu.distributed import process_group
from pytorch_fixres_npu.distributed.device import BACKENDS


class TrainerConfig(NamedTuple):
    data_folder: str | None  # unused, as in the reference
    epochs: int
    lr: float
    input_size: int
    batch_per_gpu: int
    save_folder: str  # the run is in <save_folder>/<job_id>
    workers: int
    imnet_path: str
    local_rank: int = 0
    global_rank: int = 0
    num_tasks: int = 1
    job_id: str = "0"


class ClusterConfig(NamedTuple):
    dist_backend: str  # hccl, nccl or gloo, which chooses the device
    dist_url: str = "env://"  # tcp://HOST:PORT; any other means MASTER_ADDR and MASTER_PORT


def _to_words(flags: dict[str, Any]) -> list[str]:
    return [f"--{name}={value}" for name, value in flags.items()]


class Trainer:
    """Trains from scratch, or resumes. `more` sets other flags, as in model="ResNet18"."""

    def __init__(self, train_cfg: TrainerConfig, cluster_cfg: ClusterConfig, **more: Any) -> None:
        device_of_backend = {backend: device for device, backend in BACKENDS.items()}
        if cluster_cfg.dist_backend not in device_of_backend:
            raise UsageError(f"dist_backend is one of {', '.join(device_of_backend)}.")
        flags = {**train_cfg._asdict(), "device": device_of_backend[cluster_cfg.dist_backend]}
        flags["batch"] = flags.pop("batch_per_gpu")
        flags["shared_folder_path"] = flags.pop("save_folder")
        del flags["data_folder"]
        if str(cluster_cfg.dist_url).startswith("tcp://"):
            flags["addr"] = cluster_cfg.dist_url.removeprefix("tcp://")
        words = [*_to_words(flags), OVERRIDDEN_BY, *_to_words(more)]
        self.config = arguments.read(words, "main_resnet50_scratch.py").config

    def __call__(self) -> float:
        """Train, and return the validation top-1. A failure raises."""
        with process_group.init(self.config, title="train") as group:
            return train.train(self.config, group)
