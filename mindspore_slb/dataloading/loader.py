"""Batches through `mindspore.dataset`, in an order that follows from seed, epoch and position."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import mindspore.dataset as ds
import numpy as np
from numpy.typing import NDArray

from common import machine, watchdog
from common.data import order
from common.data.order import Sample
from common.errors import RunError
from common.images.splits import Split
from mindspore_slb.config import Config
from mindspore_slb.dataloading import cifar, transforms
from mindspore_slb.dataloading.teacher import Teacher
from mindspore_slb.distributed.process_group import ProcessGroup

Plan = Callable[[], Iterable[list[Sample]]]
_MOST_WORKERS = 12


class _Batches:
    """Restarts for each iterator, since MindSpore makes one just to learn the shapes."""

    def __init__(
        self, config: Config, split: Split, plan: Plan, count: int, teacher: Teacher | None
    ) -> None:
        self.config, self.split, self.plan, self.count = config, split, plan, count
        self.teacher = teacher
        self.failure: RunError | None = None

    def __len__(self) -> int:
        return self.count

    def _batch(self, samples: list[Sample]) -> tuple[NDArray[Any], NDArray[Any]]:
        views = [transforms.view(self.config, self.split.image(s.item), s) for s in samples]
        labels = self.split.labels[[sample.item for sample in samples]].astype(np.int32)
        targets = self.teacher.targets(views, labels) if self.teacher else labels
        return transforms.normalise(self.config, views), targets

    def __iter__(self) -> Iterator[tuple[NDArray[Any], NDArray[Any]]]:
        """Each worker makes whole batches. Pillow and NumPy release the GIL for most of that."""
        is_light = isinstance(self.split, cifar.Records) and self.config.image_size <= 32
        share = machine.count_cores() // self.config.nproc
        workers = self.config.workers or (1 if is_light else min(max(share, 1), _MOST_WORKERS))
        ahead, pool = deque[Future[Any]](), ThreadPoolExecutor(workers)
        try:
            for samples in self.plan():
                ahead.append(pool.submit(self._batch, samples))
                if len(ahead) > workers:
                    yield ahead.popleft().result()
            yield from (batch.result() for batch in ahead)
        except RunError as error:
            self.failure = error
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)


@contextmanager
def dataset(
    config: Config, split: Split, plan: Plan, count: int, teacher: Teacher | None = None
) -> Iterator[Any]:
    """The `count` batches of `plan`. A bad file's error comes out as itself, not as MindSpore's."""
    ds.config.set_prefetch_size(2)  # a row is a whole batch
    source = _Batches(config, split, plan, count, teacher)
    try:
        yield ds.GeneratorDataset(
            source, ["image", "label"], shuffle=False, python_multiprocessing=False
        )
    except RuntimeError:
        if source.failure:
            raise source.failure from None
        raise


def training_plan(
    config: Config, group: ProcessGroup, size: int, epochs: range, first: int = 0
) -> Plan:
    """Return the batches of those epochs, from the `first` step of the first one."""

    def plan() -> Iterator[list[Sample]]:
        shape = (size, config.batch_size, config.replicas or group.size)
        for epoch in epochs:
            place = (config.seed, epoch, group.rank, group.size)
            yield from order.training_batches(*shape, *place, first=first * (epoch == epochs.start))

    return plan


def images(
    config: Config, split: Split, plan: list[list[Sample]]
) -> Iterator[tuple[list[int], NDArray[Any]]]:
    """Each batch's items and pixels."""
    if not plan:
        return
    with dataset(config, split, lambda: plan, len(plan)) as batches:
        rows = batches.create_tuple_iterator(num_epochs=1, output_numpy=True)
        for samples, (pixels, _) in zip(plan, rows, strict=True):
            watchdog.heartbeat()
            yield [sample.item for sample in samples], pixels
