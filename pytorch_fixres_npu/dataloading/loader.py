"""Running the loader processes, and bringing their batches to the device."""

import sys
import warnings
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader

from common import watchdog
from common.data.order import Sample
from common.errors import UsageError
from common.images.splits import Split
from common.images.tuning.augmentation import MixedLabels
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading.batches import Batch, Batches
from pytorch_fixres_npu.dataloading.workers import BATCHES_AHEAD, count_workers, start_worker
from pytorch_fixres_npu.distributed.process_group import ProcessGroup


class _ReplaceableSampler:
    """A sampler whose batches can be replaced, since a DataLoader's own is fixed."""

    batches: Iterable[list[Sample]] = ()

    def __iter__(self) -> Iterator[list[Sample]]:
        return iter(self.batches)


class Loader:
    """A DataLoader whose worker processes persist from one epoch to the next."""

    def __init__(
        self, config: Config, group: ProcessGroup, split: Split, source: Batches | None = None
    ) -> None:
        """`source` makes the batches. By default they are decoded and cropped on the host."""
        self.split = split
        self.workers = count_workers(config, group)
        self._source = source or Batches(config, split)
        self._place = group.device.place
        # On a stream of its own, a batch is copied and cropped while the last step still runs.
        self._stream = torch.Stream(self._place) if group.device.kind == "cuda" else None
        self._sampler = _ReplaceableSampler()
        options: dict[str, Any] = {"persistent_workers": True, "prefetch_factor": BATCHES_AHEAD}
        if sys.platform == "linux":
            options["multiprocessing_context"] = "fork"
        warnings.filterwarnings("ignore", "This DataLoader will create")
        self._loader = DataLoader(
            self._source,
            batch_size=None,  # each item of the dataset is a whole batch already
            sampler=self._sampler,
            collate_fn=_keep,
            num_workers=self.workers,
            pin_memory=group.device.kind != "cpu",
            worker_init_fn=start_worker,
            generator=torch.Generator(),  # or it would draw from the generator that dropout uses
            **(options if self.workers else {}),
        )

    def batches(self, sample_batches: Iterable[list[Sample]]) -> Generator[Batch, None, None]:
        """Load a batch for each list of samples, and yield it on the device."""
        self._sampler.batches = sample_batches
        if self._stream is not None:  # resident images may still be on their way
            self._stream.wait_stream(torch.accelerator.current_stream())
        for batch in self._loader:
            if isinstance(batch, str):
                raise UsageError(batch)
            watchdog.heartbeat()
            pixels = self._finish_pixels(batch)
            labels = self._to_device(batch.labels)
            draws = None if batch.draws is None else self._to_device(batch.draws)
            yield Batch(batch.items, pixels, labels, draws)

    def _finish_pixels(self, batch: Batch) -> Any:
        """Return the batch's crops on the device, ready for the stream that trains."""
        if self._stream is None:
            return self._source.finish(batch, self._place)
        training_stream = torch.accelerator.current_stream()
        with self._stream:
            pixels = self._source.finish(batch, self._place)
        training_stream.wait_stream(self._stream)
        pixels.record_stream(training_stream)  # or its memory would be reused too early
        return pixels

    def _to_device(self, tensor: torch.Tensor | MixedLabels) -> Any:
        if isinstance(tensor, MixedLabels):
            return MixedLabels(*map(self._to_device, tensor))
        return tensor.to(self._place, non_blocking=True)


def _keep(batch: Any) -> Any:
    """Pass a batch on as it is. A DataLoader would turn each of its arrays into a tensor."""
    return batch
