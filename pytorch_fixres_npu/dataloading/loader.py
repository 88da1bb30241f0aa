"""Batches of 8-bit crops, made in worker processes and sent to the device as they are."""

import os
import shutil
import signal
import sys
import tempfile
import threading
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from common import watchdog
from common.data.order import Sample
from common.errors import UsageError
from common.images.splits import Split
from common.images.tuning.augmentation import Augmentation, MixedLabels
from common.signals import FROM_A_SCHEDULER
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import augment, transforms
from pytorch_fixres_npu.dataloading.cache import Cache
from pytorch_fixres_npu.distributed.process_group import ProcessGroup

BATCHES_AHEAD = 2  # per worker
_V2_JITTER = 0.05
_LONGEST_TMPDIR = 70  # multiprocessing adds 32 bytes, and a socket's path has at most 103


class Batch(NamedTuple):
    items: torch.Tensor  # stays on the host
    pixels: torch.Tensor  # uint8, N x H x W x 3
    labels: Any  # a tensor or, with mixup or CutMix, `Targets` of tensors
    draws: torch.Tensor | None  # for `Augment`


class _Batches(Dataset[Batch | str]):
    def __init__(self, config: Config, split: Split, cache: Cache | None) -> None:
        self.config, self.split, self.cache = config, split, cache

    def __getitem__(self, samples: list[Sample]) -> Batch | str:
        try:
            return self._load(samples)
        except UsageError as error:
            return str(error)  # raised in a worker, it would come back wrapped in a traceback

    def _load(self, samples: list[Sample]) -> Batch:
        config, items = self.config, [sample.item for sample in samples]
        crops, draws = zip(*map(self._crop, samples), strict=True)
        more, sets = Augmentation(config, len(crops[0])), self.split.label_sets
        labels = (self.split.labels if sets is None else sets)[items]
        pixels = more.mix(np.stack(list(map(more.apply, crops, samples))), samples)
        targets = more.targets(labels, samples)
        return Batch(
            torch.tensor(items),
            torch.from_numpy(pixels),
            MixedLabels(*map(torch.from_numpy, targets)) if targets else torch.from_numpy(labels),
            None if draws[0] is None else torch.from_numpy(np.stack(draws)),
        )

    def _crop(self, sample: Sample) -> tuple[transforms.Pixels, Any]:
        """Return a sample's pixels and, if it is augmented on the device, its draw."""
        config, file, reading = self.config, self.split.file(sample.item), self.split.reading
        image = self.cache[sample.item] if self.cache else transforms.read(file, reading)
        if sample.draw is None or (config.is_finetune and config.transform == "v1"):
            return transforms.centre_crop(config, image), None
        random = sample.generator()
        draw = augment.draw(
            random, _V2_JITTER if config.is_finetune else config.jitter, config.flip
        )
        if config.is_finetune:
            return transforms.centre_crop(config, image, shift=random.uniform(-1, 1)), draw
        return transforms.random_crop(config, image, random, sample.draw[1]), draw


class _Plan:
    """A sampler whose batches can be replaced, since a DataLoader's own is fixed."""

    batches: Iterable[list[Sample]] = ()

    def __iter__(self) -> Iterator[list[Sample]]:
        return iter(self.batches)


def start_worker(_number: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
    watchdog.die_with_parent()
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, FROM_A_SCHEDULER)
        threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()


def _exit_when_the_parent_says() -> None:
    """Slurm signals every process of a job, and the rank needs its batches until it has saved."""
    while signal.sigwaitinfo(FROM_A_SCHEDULER).si_pid != os.getppid():
        pass
    os._exit(0)


def worker_count(config: Config, group: ProcessGroup) -> int:
    """Return the number of loader processes: by default none on a CPU, whose cores all train."""
    count = (config.workers or (1 if group.device.kind == "cpu" else min(group.cores, 32))) - 1
    needed = count * (BATCHES_AHEAD + 1) * config.batch_size * 3 * config.image_size**2
    if sys.platform == "linux" and needed > (free := shutil.disk_usage("/dev/shm").free):
        raise UsageError(
            f"{count} loader processes need {needed >> 20} MB of shared memory, and {free >> 20} "
            "are free. Enlarge /dev/shm (docker run --shm-size 8g), or lower --workers."
        )
    if count and len(os.fsencode(tempfile.gettempdir())) > _LONGEST_TMPDIR:
        raise UsageError(
            f"loader processes need a TMPDIR of at most {_LONGEST_TMPDIR} bytes for their sockets. "
            "Set a shorter one, or pass --workers 1."
        )
    return count


class Loader:
    """A DataLoader whose worker processes persist from one epoch to the next."""

    def __init__(
        self, config: Config, group: ProcessGroup, split: Split, cache: Cache | None = None
    ) -> None:
        self.split, self._place = split, group.device.place
        self._plan = _Plan()
        workers = worker_count(config, group)
        options: dict[str, Any] = {"persistent_workers": True, "prefetch_factor": BATCHES_AHEAD}
        if sys.platform == "linux":
            options["multiprocessing_context"] = "fork"
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader = DataLoader(
            _Batches(config, split, cache),
            batch_size=None,
            sampler=self._plan,
            num_workers=workers,
            pin_memory=group.device.kind != "cpu",
            worker_init_fn=start_worker,
            generator=torch.Generator(),  # or it would take a number from that of dropout
            **(options if workers else {}),
        )

    def batches(self, plan: Iterable[list[Sample]]) -> Generator[Batch, None, None]:
        self._plan.batches = plan
        for batch in self._loader:
            if isinstance(batch, str):
                raise UsageError(batch)
            watchdog.heartbeat()
            pixels, labels = self._send(batch.pixels), self._send(batch.labels)
            draws = None if batch.draws is None else self._send(batch.draws)
            yield Batch(batch.items, pixels, labels, draws)

    def _send(self, tensor: torch.Tensor | MixedLabels) -> Any:
        if isinstance(tensor, MixedLabels):
            return MixedLabels(*map(self._send, tensor))
        return tensor.to(self._place, non_blocking=True)
