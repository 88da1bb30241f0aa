"""Batches of 8-bit crops, made in worker processes and sent to the device as they are.

A `Sample` names an image by its position in the split, `item`. In training it also has a `draw`,
the seed, epoch and position from which its augmentation is drawn.
"""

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
_V2_JITTER = 0.05  # the colour jitter of fine-tuning with --transform v2
_MOST_DEFAULT_WORKERS = 32
_LONGEST_TMPDIR = 70  # multiprocessing adds 32 bytes, and a socket's path has at most 103


class Batch(NamedTuple):
    items: torch.Tensor  # the images' positions in their split; stays on the host
    pixels: torch.Tensor  # uint8, N x H x W x 3
    labels: Any  # a tensor or, with mixup or CutMix, `MixedLabels` of tensors
    draws: torch.Tensor | None  # the random numbers of `Augment`'s flip and colour jitter


class _Batches(Dataset[Batch | str]):
    """A dataset whose key is a list of samples, and whose value is their batch or an error."""

    def __init__(self, config: Config, split: Split, cache: Cache | None) -> None:
        self.config = config
        self.split = split
        self.cache = cache

    def __getitem__(self, samples: list[Sample]) -> Batch | str:
        try:
            return self._load(samples)
        except UsageError as error:
            return str(error)  # raised in a worker, it would come back wrapped in a traceback

    def _load(self, samples: list[Sample]) -> Batch:
        """Crop, augment and mix the samples' images, and return them with their labels."""
        items = [sample.item for sample in samples]
        crops, draws = zip(*map(self._crop, samples), strict=True)
        # TrivialAugment and erasing work on each crop, and mixup and CutMix on the batch.
        crop_height = len(crops[0])
        augmentation = Augmentation(self.config, crop_height)
        augmented = list(map(augmentation.apply, crops, samples))
        pixels = augmentation.mix(np.stack(augmented), samples)

        label_sets = self.split.label_sets  # None unless an image may have several labels
        labels = self.split.labels[items] if label_sets is None else label_sets[items]
        targets: torch.Tensor | MixedLabels = torch.from_numpy(labels)
        # With mixup or CutMix: each image's label, its partner's label, and the partner's weight.
        if mixed_targets := augmentation.targets(labels, samples):
            targets = MixedLabels(*map(torch.from_numpy, mixed_targets))
        return Batch(
            items=torch.tensor(items),
            pixels=torch.from_numpy(pixels),
            labels=targets,
            draws=None if draws[0] is None else torch.from_numpy(np.stack(draws)),
        )

    def _crop(self, sample: Sample) -> tuple[transforms.Pixels, Any]:
        """Return a sample's crop, and the numbers for its flip and jitter if it gets those."""
        config = self.config
        if self.cache:
            image = self.cache[sample.item]
        else:
            image = transforms.read(self.split.file(sample.item), self.split.reading)
        # A sample for evaluation has no draw, and v1 fine-tunes on the test transform.
        if sample.draw is None or (config.is_finetune and config.transform == "v1"):
            return transforms.centre_crop(config, image), None
        random = sample.generator()
        jitter = _V2_JITTER if config.is_finetune else config.jitter
        draw = augment.draw(random, jitter, may_flip=config.flip)
        if config.is_finetune:
            return transforms.centre_crop(config, image, shift=random.uniform(-1, 1)), draw
        epoch = sample.draw[1]  # `sample.draw` is (seed, epoch, position)
        return transforms.random_crop(config, image, random, epoch), draw


class _ReplaceableSampler:
    """A sampler whose batches can be replaced, since a DataLoader's own is fixed."""

    batches: Iterable[list[Sample]] = ()

    def __iter__(self) -> Iterator[list[Sample]]:
        return iter(self.batches)


def start_worker(_number: int) -> None:
    """Set up a loader process so that it ends with its parent, and only then."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to report
    watchdog.die_with_parent()
    if sys.platform == "linux":
        signal.pthread_sigmask(signal.SIG_BLOCK, FROM_A_SCHEDULER)
        threading.Thread(target=_exit_when_the_parent_says, daemon=True).start()


def _exit_when_the_parent_says() -> None:
    """Exit on a signal from the parent, and ignore those of other senders.

    Slurm signals every process of a job, and the rank needs its batches until it has saved.
    """
    while signal.sigwaitinfo(FROM_A_SCHEDULER).si_pid != os.getppid():
        pass
    os._exit(0)


def count_workers(config: Config, group: ProcessGroup) -> int:
    """Return the number of loader processes: by default none on a CPU, whose cores all train.

    Refuse a number that the shared memory or the temporary folder would not allow.
    """
    if config.workers:
        processes = config.workers
    elif group.device.kind == "cpu":
        processes = 1
    else:
        processes = min(group.cores, _MOST_DEFAULT_WORKERS)
    count = processes - 1  # one of them is the rank itself
    if sys.platform == "linux":
        batch_bytes = config.batch_size * 3 * config.image_size**2
        needed = count * (BATCHES_AHEAD + 1) * batch_bytes
        free = shutil.disk_usage("/dev/shm").free
        if needed > free:
            raise UsageError(
                f"{count} loader processes need {needed // 2**20} MB of shared memory, and "
                f"{free // 2**20} are free. Enlarge /dev/shm (docker run --shm-size 8g), or lower "
                "--workers."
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
        self.split = split
        self._place = group.device.place
        self._sampler = _ReplaceableSampler()
        workers = count_workers(config, group)
        options: dict[str, Any] = {"persistent_workers": True, "prefetch_factor": BATCHES_AHEAD}
        if sys.platform == "linux":
            options["multiprocessing_context"] = "fork"
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader = DataLoader(
            _Batches(config, split, cache),
            batch_size=None,  # each item of the dataset is a whole batch already
            sampler=self._sampler,
            num_workers=workers,
            pin_memory=group.device.kind != "cpu",
            worker_init_fn=start_worker,
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
            **(options if workers else {}),
        )

    def batches(self, sample_batches: Iterable[list[Sample]]) -> Generator[Batch, None, None]:
        """Load a batch for each list of samples, and yield it on the device."""
        self._sampler.batches = sample_batches
        for batch in self._loader:
            if isinstance(batch, str):
                raise UsageError(batch)
            watchdog.heartbeat()
            pixels = self._to_device(batch.pixels)
            labels = self._to_device(batch.labels)
            draws = None if batch.draws is None else self._to_device(batch.draws)
            yield Batch(batch.items, pixels, labels, draws)

    def _to_device(self, tensor: torch.Tensor | MixedLabels) -> Any:
        if isinstance(tensor, MixedLabels):
            return MixedLabels(*map(self._to_device, tensor))
        return tensor.to(self._place, non_blocking=True)
