"""Batches of images, prepared ahead in threads, so no shared memory or child process is needed."""

from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from PIL import Image

from common import watchdog
from common.data.order import Sample
from common.images.splits import Split
from common.images.tuning.augmentation import Augmentation, MixedLabels, Pixels
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms
from paddle_resnet.distributed import launch
from paddle_resnet.distributed.process_group import ProcessGroup

_BATCHES_AHEAD = 2


class Batch(NamedTuple):
    items: list[int]
    images: paddle.Tensor
    labels: Any  # a tensor or, with mixup or CutMix, `Targets` of tensors


class Decoder(Protocol):
    def prepare(self, train: Split) -> None:
        """Do what a training's batches of this split need done once."""

    def decode(self, split: Split, samples: Sequence[Sample]) -> Any:
        """Runs in a background thread."""

    def to_tensor(self, decoded: Any) -> paddle.Tensor: ...


class PlainDecoder:
    """Decodes with Pillow, which releases the GIL while it decodes and resizes."""

    def __init__(self, config: Config, pool: ThreadPoolExecutor) -> None:
        self._config, self._pool = config, pool
        mean, deviation = np.array([config.test_transform.mean, config.test_transform.std])[
            ..., None
        ]
        self._normalised = ((np.arange(256) - mean) / deviation).astype(np.float32)

    def prepare(self, train: Split) -> None:
        """Pillow needs nothing."""

    def decode(self, split: Split, samples: Sequence[Sample]) -> NDArray[Any]:
        config = self._config
        side = (samples[0].draw and config.train_size) or config.image_size
        more = Augmentation(config, side)

        def crop(sample: Sample) -> Pixels:
            image = split.image(sample.item)
            box, mirror = transforms.window(config, sample, *image.size)
            pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box))
            return more.apply(pixels[:, :: -1 if mirror else 1], sample)

        crops = more.mix(np.stack(list(self._pool.map(crop, samples))), samples)
        dtype = np.float16 if config.dali_output_fp16 else np.float32
        batch = np.zeros(config.batch_shape(len(samples), side), dtype)
        planes = batch.transpose(0, 3, 1, 2) if config.data_layout == "NHWC" else batch
        list(self._pool.map(self._fill, planes, crops))
        return batch

    def _fill(self, planes: NDArray[Any], pixels: Pixels) -> None:
        for channel, table in enumerate(self._normalised):
            planes[channel] = table[pixels[..., channel]]

    def to_tensor(self, decoded: NDArray[Any]) -> paddle.Tensor:
        return paddle.to_tensor(decoded)


class Loader:
    def __init__(self, config: Config, group: ProcessGroup) -> None:
        pool = ThreadPoolExecutor(config.dali_num_threads)
        self.name = launch.require_loader(config, "cpu" if group.gpu is None else "cuda")
        self._more = Augmentation(config, config.train_size or config.image_size)
        self._ahead = ThreadPoolExecutor(2 if self.name == "dali" else 1)
        self.decoder: Decoder = PlainDecoder(config, pool)
        if self.name == "dali":
            from paddle_resnet.dataloading.dali import DaliDecoder

            self.decoder = DaliDecoder(config, pool, group.gpu)

    def batches(self, split: Split, plan: Iterable[list[Sample]]) -> Generator[Batch, None, None]:
        pending: deque[tuple[list[Sample], Future[Any]]] = deque()

        def oldest() -> Batch:
            samples, decoded = pending.popleft()
            items = [sample.item for sample in samples]
            watchdog.heartbeat()
            tensor = self.decoder.to_tensor(decoded.result())
            if targets := self._more.targets(split.labels[items], samples):
                return Batch(items, tensor, MixedLabels(*map(paddle.to_tensor, targets)))
            return Batch(items, tensor, paddle.to_tensor(split.labels[items]))

        try:
            for samples in plan:
                if samples[0].draw:
                    self.decoder.prepare(split)
                pending.append((samples, self._ahead.submit(self.decoder.decode, split, samples)))
                if len(pending) > _BATCHES_AHEAD:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for _, decoded in pending:
                decoded.cancel()
