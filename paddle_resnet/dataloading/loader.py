"""Batches of images, prepared ahead in threads, so no shared memory or child process is needed."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import paddle

from common import watchdog
from common.data.order import Sample
from common.images.splits import Split
from common.images.tuning.augmentation import Augmentation, MixedLabels
from paddle_resnet.config import Config
from paddle_resnet.dataloading.plain import PlainDecoder
from paddle_resnet.distributed import devices
from paddle_resnet.distributed.process_group import ProcessGroup

BATCHES_AHEAD = 2


class Batch(NamedTuple):
    items: list[int]  # the images' indices in their split
    images: paddle.Tensor
    labels: Any  # a tensor or, with mixup or CutMix, `MixedLabels` of tensors

    @property
    def targets(self) -> Sequence[Any]:
        """The labels as the objective's arguments: one tensor, or those of the `MixedLabels`."""
        return self.labels if isinstance(self.labels, MixedLabels) else [self.labels]


class Decoder(Protocol):
    """Turns samples into a batch of images, with Pillow or with DALI."""

    def prepare(self, train: Split) -> None:
        """Do the work that all training batches of this split share."""

    def decode(self, split: Split, samples: Sequence[Sample]) -> Any:
        """Read, crop and normalise the images. This runs in a background thread."""

    def to_tensor(self, decoded: Any) -> paddle.Tensor:
        """Hand the result of `decode` to Paddle. This runs in the main thread."""


class Loader:
    def __init__(self, config: Config, group: ProcessGroup) -> None:
        """Choose the decoder, DALI or Pillow, and create the threads that it runs in."""
        self.name = devices.require_loader(config, "cuda" if group.has_gpu else "cpu")
        self._augmentation = Augmentation(config, config.training_image_size)
        image_pool = ThreadPoolExecutor(config.dali_num_threads)
        self.decoder: Decoder
        if self.name == "dali":
            from paddle_resnet.dataloading.dali import DaliDecoder

            self.decoder = DaliDecoder(config, image_pool, group.gpu)
            # Python prepares one batch while DALI decodes another.
            self.batch_threads = 2
        else:
            self.decoder = PlainDecoder(config, image_pool)
            self.batch_threads = 1
        self._batch_pool = ThreadPoolExecutor(self.batch_threads)

    def load_batches(
        self, split: Split, sample_lists: Iterable[list[Sample]]
    ) -> Generator[Batch, None, None]:
        """Yield a batch for each list of samples, in order, while the next ones are decoded."""
        pending: deque[tuple[list[Sample], Future[Any]]] = deque()
        try:
            for samples in sample_lists:
                is_training = samples[0].draw is not None  # only those have a random seed
                if is_training:
                    self.decoder.prepare(split)
                decoding = self._batch_pool.submit(self.decoder.decode, split, samples)
                pending.append((samples, decoding))
                if len(pending) > BATCHES_AHEAD:
                    yield self._finish_batch(split, *pending.popleft())
            while pending:
                yield self._finish_batch(split, *pending.popleft())
        finally:
            for _, decoding in pending:
                decoding.cancel()

    def _finish_batch(self, split: Split, samples: list[Sample], decoding: Future[Any]) -> Batch:
        """Wait for the decoded images, and add their labels."""
        watchdog.heartbeat()  # shows that this process does not hang
        images = self.decoder.to_tensor(decoding.result())
        items = [sample.item for sample in samples]
        labels = split.labels[items]
        mixed_labels = self._augmentation.targets(labels, samples)  # None without mixup or CutMix
        if mixed_labels:
            return Batch(items, images, MixedLabels(*map(paddle.to_tensor, mixed_labels)))
        return Batch(items, images, paddle.to_tensor(labels))
