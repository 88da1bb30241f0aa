"""Batches of images, prepared ahead in threads, so no shared memory or child process is needed."""

import dataclasses
from collections import deque
from collections.abc import Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import paddle
from numpy.typing import NDArray
from PIL import Image

from common import machine, watchdog
from common.data import images
from common.data.image_folders import Split
from common.data.order import Sample
from common.data.pixels import Reading
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms
from paddle_resnet.distributed import launch
from paddle_resnet.distributed.process_group import ProcessGroup

_BATCHES_AHEAD = 2


class Batch(NamedTuple):
    items: list[int]
    images: paddle.Tensor
    labels: paddle.Tensor


class Decoder(Protocol):
    def decode(
        self, paths: Sequence[Path], samples: Sequence[Sample], reading: Reading = Reading()
    ) -> Any:
        """Runs in a background thread."""

    def to_tensor(self, decoded: Any) -> paddle.Tensor: ...


class PlainDecoder:
    """Decodes with Pillow, which releases the GIL while it decodes and resizes."""

    def __init__(self, config: Config, pool: ThreadPoolExecutor) -> None:
        self._config, self._pool = config, pool
        mean, deviation = (np.array(v)[:, None] for v in transforms.pixel_statistics(config))
        self._normalised = ((np.arange(256) - mean) / deviation).astype(np.float32)

    def decode(
        self, paths: Sequence[Path], samples: Sequence[Sample], reading: Reading = Reading()
    ) -> NDArray[Any]:
        dtype = np.float16 if self._config.dali_output_fp16 else np.float32
        batch = np.zeros(self._config.batch_shape(len(paths)), dtype)
        planes = batch.transpose(0, 3, 1, 2) if self._config.data_layout == "NHWC" else batch
        list(self._pool.map(self._fill, planes, paths, samples, [reading] * len(paths)))
        return batch

    def _fill(self, planes: NDArray[Any], path: Path, sample: Sample, reading: Reading) -> None:
        image, side = images.decode(path, reading), self._config.crop_size
        box, mirror = transforms.window(self._config, sample, *image.size)
        pixels = np.asarray(image.resize((side, side), Image.Resampling.BILINEAR, box))
        for channel, table in enumerate(self._normalised):
            planes[channel] = table[pixels[:, :: -1 if mirror else 1, channel]]

    def to_tensor(self, decoded: NDArray[Any]) -> paddle.Tensor:
        return paddle.to_tensor(decoded)


class Loader:
    def __init__(self, config: Config, group: ProcessGroup) -> None:
        if group.gpu is None and "dali_num_threads" not in config.given:
            # The network needs the same cores, and takes far longer than the decoding.
            config = dataclasses.replace(config, dali_num_threads=1 + machine.cores() // 8)
        pool = ThreadPoolExecutor(config.dali_num_threads)
        self.name = launch.require_loader(config, "cpu" if group.gpu is None else "cuda")
        self._ahead = ThreadPoolExecutor(1)
        self._decoder: Decoder = PlainDecoder(config, pool)
        if self.name == "dali":
            from paddle_resnet.dataloading.dali import DaliDecoder

            self._decoder = DaliDecoder(config, pool, group.gpu)

    def batches(self, split: Split, plan: Iterable[list[Sample]]) -> Generator[Batch, None, None]:
        pending: deque[tuple[list[int], Future[Any]]] = deque()

        def oldest() -> Batch:
            items, decoded = pending.popleft()
            watchdog.heartbeat()
            tensor = self._decoder.to_tensor(decoded.result())
            return Batch(items, tensor, paddle.to_tensor(split.labels[items]))

        try:
            for samples in plan:
                items = [sample.item for sample in samples]
                paths = [split.path(item) for item in items]
                work = self._ahead.submit(self._decoder.decode, paths, samples, split.reading)
                pending.append((items, work))
                if len(pending) > _BATCHES_AHEAD:
                    yield oldest()
            while pending:
                yield oldest()
        finally:
            for _, decoded in pending:
                decoded.cancel()
