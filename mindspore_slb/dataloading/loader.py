"""Batches through `mindspore.dataset`, in an order that follows from seed, epoch and position.

A `Sample` names an image of a split by its index, `item`, and seeds its augmentation. A *sampler*
is a function that yields the samples of each batch, from the beginning whenever it is called.
"""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import mindspore.dataset as ds
import numpy as np
from numpy.typing import NDArray

from common import machine, watchdog
from common.data import order
from common.data.order import Sample
from common.data.threads import map_ahead
from common.errors import RunError
from common.images.splits import Split
from mindspore_slb.config import CIFAR_SIDE, Config
from mindspore_slb.dataloading import cifar, transforms
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.distributed.process_group import ProcessGroup

Sampler = Callable[[], Iterable[list[Sample]]]
Batch = tuple[NDArray[Any], NDArray[Any]]  # the images, and their labels or a teacher's targets

_MAX_WORKERS = 12
PREFETCHED_BATCHES = 2


def count_workers(config: Config, split: Split) -> int:
    """Return the number of threads that load batches: --workers, or else a share of the cores."""
    if config.workers:
        return config.workers
    if isinstance(split, cifar.CifarSplit) and config.image_size <= CIFAR_SIDE:
        return 1  # these images need no decoding and no enlarging
    cores_per_process = machine.count_cores() // config.nproc
    return min(max(cores_per_process, 1), _MAX_WORKERS)


class _BatchSource:
    """The source of a `GeneratorDataset`, whose rows are whole batches.

    Each iterator starts from the beginning, since MindSpore makes one just to learn the shapes.
    """

    def __init__(
        self, config: Config, split: Split, sampler: Sampler, length: int, teacher: Teacher | None
    ) -> None:
        self.config = config
        self.split = split
        self.sampler = sampler
        self.length = length
        self.teacher = teacher
        self.failure: RunError | None = None  # MindSpore turns it into a RuntimeError of its own

    def __len__(self) -> int:
        return self.length

    def __iter__(self) -> Iterator[Batch]:
        """Yield the batches in order, while threads load the next ones, each a whole batch.

        Pillow and NumPy release the GIL for most of that work.
        """
        workers = count_workers(self.config, self.split)
        try:
            yield from map_ahead(self._load_batch, self.sampler(), workers)
        except RunError as error:
            self.failure = error
            raise

    def _load_batch(self, samples: list[Sample]) -> Batch:
        """Return the samples' normalised crops, and their labels or else the teacher's targets."""
        crops = [
            transforms.crop_image(self.config, self.split.image(sample.item), sample)
            for sample in samples
        ]
        labels = self.split.labels[[sample.item for sample in samples]].astype(np.int32)
        targets = self.teacher.compute_targets(crops, labels) if self.teacher else labels
        return transforms.normalise(self.config, crops), targets


@contextmanager
def open_dataset(
    config: Config, split: Split, sampler: Sampler, length: int, teacher: Teacher | None = None
) -> Iterator[Any]:
    """Yield a MindSpore dataset of the sampler's batches, of which there are `length`.

    MindSpore wraps any error of the loading in a RuntimeError. If an image is unreadable, our own
    error, which names the file, is raised in place of that.
    """
    ds.config.set_prefetch_size(PREFETCHED_BATCHES)
    source = _BatchSource(config, split, sampler, length, teacher)
    try:
        yield ds.GeneratorDataset(
            source, ["image", "label"], shuffle=False, python_multiprocessing=False
        )
    except RuntimeError:
        if source.failure:
            raise source.failure from None
        raise


def create_training_sampler(
    config: Config, group: ProcessGroup, image_count: int, epochs: range, first_step: int = 0
) -> Sampler:
    """Return a sampler of this rank's training batches in all of `epochs`.

    A run that resumes inside an epoch gives `first_step`, the step at which the first epoch begins.
    """
    # The number of batches that make one step, on all ranks together.
    replicas = config.replicas or group.size

    def sample_batches() -> Iterator[list[Sample]]:
        for epoch in epochs:
            yield from order.draw_training_batches(
                image_count,
                config.batch_size,
                replicas,
                config.seed,
                epoch,
                group.rank,
                group.size,
                first=first_step if epoch == epochs.start else 0,
            )

    return sample_batches


def load_batches(
    config: Config, split: Split, batches: list[list[Sample]]
) -> Iterator[tuple[list[int], NDArray[Any]]]:
    """Yield for each batch its images' indices in the split, and their normalised pixels."""
    if not batches:
        return
    with open_dataset(config, split, lambda: batches, len(batches)) as dataset:
        rows = dataset.create_tuple_iterator(num_epochs=1, output_numpy=True)
        for samples, (pixels, _) in zip(batches, rows, strict=True):
            watchdog.heartbeat()
            yield [sample.item for sample in samples], pixels
