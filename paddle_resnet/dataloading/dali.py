"""The NVIDIA DALI pipeline. It is fed files and windows, so its order is the plain loader's."""

import io
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from nvidia.dali import fn, pipeline_def, types

from common.data.order import Sample
from common.errors import UsageError
from common.images.reading import decoding
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading
from common.images.splits import Split
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms

_INPUTS = ("path", "content", "is_file", "start", "end", "mirror")
_NOTHING = np.zeros(1, np.uint8)


def _pipeline(config: Config, gpu: int | None) -> Any:
    mean, deviation = config.test_transform.mean, config.test_transform.std

    @pipeline_def(enable_conditionals=True, prefetch_queue_depth=1, exec_dynamic=True)  # type: ignore[untyped-decorator]
    def graph() -> Any:
        path, content, is_file, start, end, mirror = [fn.external_source(name=n) for n in _INPUTS]
        encoded = content
        if is_file:  # DALI decides this for each image
            encoded = fn.io.file.read(path, dont_use_mmap=True)
        device = "cpu" if gpu is None else "mixed"
        decoded = fn.decoders.image(encoded, device=device, output_type=types.RGB)
        resized = fn.resize(
            decoded,
            size=[config.image_size, config.image_size],
            roi_start=start,
            roi_end=end,
            interp_type=types.INTERP_LINEAR,
            antialias=True,
        )
        return fn.crop_mirror_normalize(
            resized,
            mirror=mirror,
            mean=mean,
            std=deviation,
            dtype=types.FLOAT16 if config.dali_output_fp16 else types.FLOAT,
            output_layout=config.data_layout[1:],
            pad_output=config.channels == 4,
        )

    pipeline = graph(
        batch_size=config.batch_size, num_threads=config.dali_num_threads, device_id=gpu
    )
    pipeline.build()
    return pipeline


def _jpeg(path: ImageFile) -> tuple[bytes, int, int] | None:
    """Return a whole JPEG's bytes, and its upright width and height."""
    if not (jpeg := decoding.read_jpeg(path)):
        return None
    image, content = jpeg
    width, height = image.size[:: -1 if decoding.read_orientation(image) in (5, 6, 7, 8) else 1]
    return content, width, height


def _bitmap(path: ImageFile, reading: Reading) -> tuple[bytes, int, int]:
    """Pillow unpacks all but JPEG, since DALI cannot read every format (GIF is one)."""
    upright, bitmap = decoding.decode(path, reading), io.BytesIO()
    upright.save(bitmap, "BMP")
    return bitmap.getvalue(), upright.width, upright.height


def _measured(split: Split) -> NDArray[np.int32]:
    """Return the width and height of each whole JPEG, and zeros for other files."""
    facts = split.file_facts
    sizes = np.column_stack([facts["width"], facts["height"]])
    return np.where(facts["is_whole_jpeg"][:, None], sizes, 0).astype(np.int32)


class DaliDecoder:
    """In training DALI reads the JPEG files itself, and Python only draws their windows."""

    def __init__(self, config: Config, pool: ThreadPoolExecutor, gpu: int | None) -> None:
        self._config, self._pool = config, pool
        self._pipeline, self._running = _pipeline(config, gpu), threading.Lock()
        self._train: tuple[Split, NDArray[np.int32]] | None = None
        self.python_seconds: list[float] = []  # for each image, in the latest batches

    def prepare(self, train: Split) -> None:
        if not self._train or self._train[0] is not train:
            self._train = train, _measured(train)

    def _read(self, split: Split, items: list[int], sizes: list[Any]) -> tuple[list[Any], float]:
        """Return the content and the size of images that DALI cannot fetch, and the CPU's time."""
        started, found = time.thread_time(), []
        for file, size in zip(map(split.file, items), sizes, strict=True):
            content, *size = (
                (file.read_bytes(), *size)
                if size[0]
                else _jpeg(file) or _bitmap(file, split.reading)
            )
            found.append((np.frombuffer(content, np.uint8), size))
        return found, time.thread_time() - started

    def _inputs(self, split: Split, samples: Sequence[Sample]) -> tuple[list[Any], float]:
        items, contents, seconds = [s.item for s in samples], [_NOTHING] * len(samples), 0.0
        is_known = self._train and self._train[0] is split
        sizes = (
            self._train[1][items].tolist() if self._train and is_known else [(0, 0)] * len(items)
        )
        is_file = np.array([size[0] and not split.members for size in sizes], bool)
        shares = np.array_split(np.flatnonzero(~is_file), self._config.dali_num_threads)
        tasks = [
            (
                share,
                self._pool.submit(
                    self._read, split, [items[i] for i in share], [sizes[i] for i in share]
                ),
            )
            for share in shares
            if len(share)
        ]
        for share, task in tasks:
            found, taken = task.result()
            seconds += taken
            for index, (content, size) in zip(share, found, strict=True):
                contents[index], sizes[index] = content, size
        windows = [
            transforms.window(self._config, s, *size)
            for s, size in zip(samples, sizes, strict=True)
        ]
        boxes = np.array([window.box for window in windows], np.float32)
        root = os.path.join(split.root, "")
        names = np.array([os.fsencode(root + split.files[item]) for item in items])
        paths = names.view(np.uint8).reshape(len(items), -1)  # padded with zeros, as C ends a text
        mirrors = np.array([window.mirror for window in windows], np.int32)
        return [
            paths,
            contents,
            is_file,
            boxes[:, [1, 0]].copy(),
            boxes[:, [3, 2]].copy(),
            mirrors,
        ], seconds

    def decode(self, split: Split, samples: Sequence[Sample]) -> Any:
        """Two threads call this, so one batch is prepared while the other is decoded."""
        started = time.thread_time()
        inputs, seconds = self._inputs(split, samples)
        with self._running:
            for name, values in zip(_INPUTS, inputs, strict=True):
                self._pipeline.feed_input(name, values)
            seconds += time.thread_time() - started
            self.python_seconds = [*self.python_seconds[-15:], seconds / len(samples)]
            try:
                return self._pipeline.run()[0]
            except RuntimeError as error:
                for sample in samples:  # DALI does not say which file it was
                    split.image(sample.item)
                raise UsageError(
                    f"DALI failed on the batch that starts with {split.file(samples[0].item)}, "
                    f"which --loader plain can read: {' '.join(str(error).split())[-300:]}"
                ) from error

    def to_tensor(self, decoded: Any) -> paddle.Tensor:
        return paddle.from_dlpack(decoded.as_tensor())
