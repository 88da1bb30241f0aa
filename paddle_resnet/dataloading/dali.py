"""The NVIDIA DALI pipeline. It is fed files and windows, so its order is the plain loader's."""

import io
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from nvidia.dali import Pipeline, fn, types

from common.data.order import Sample
from common.errors import UsageError
from common.images.reading import decoding
from common.images.reading.contents import ImageFile
from common.images.reading.pixels import Reading
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms

_INPUTS = ("encoded", "start", "end", "mirror")


def _pipeline(config: Config, gpu: int | None) -> Any:
    pipeline = Pipeline(
        config.batch_size, config.dali_num_threads, gpu, prefetch_queue_depth=1, exec_dynamic=True
    )
    mean, deviation = config.test_transform.mean, config.test_transform.std
    with pipeline:
        encoded, start, end, mirror = (fn.external_source(name=name) for name in _INPUTS)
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
        normalised = fn.crop_mirror_normalize(
            resized,
            mirror=mirror,
            mean=mean,
            std=deviation,
            dtype=types.FLOAT16 if config.dali_output_fp16 else types.FLOAT,
            output_layout=config.data_layout[1:],
            pad_output=config.channels == 4,
        )
        pipeline.set_outputs(normalised)
    pipeline.build()
    return pipeline


def _encoded(path: ImageFile, reading: Reading) -> tuple[bytes, int, int]:
    """Bytes that DALI decodes as Pillow would, and the upright width and height.

    Pillow unpacks all but JPEG, since DALI cannot read every format (GIF is one).
    """
    if jpeg := decoding.read_jpeg(path):
        image, content = jpeg
        width, height = image.size[:: -1 if decoding.orientation(image) in (5, 6, 7, 8) else 1]
        return content, width, height
    upright, bitmap = decoding.decode(path, reading), io.BytesIO()
    upright.save(bitmap, "BMP")
    return bitmap.getvalue(), upright.width, upright.height


class DaliDecoder:
    def __init__(self, config: Config, pool: ThreadPoolExecutor, gpu: int | None) -> None:
        self._config, self._pool = config, pool
        self._pipeline = _pipeline(config, gpu)

    def _inputs(
        self, path: ImageFile, sample: Sample, reading: Reading
    ) -> tuple[NDArray[Any], ...]:
        content, width, height = _encoded(path, reading)
        (left, top, right, bottom), mirror = transforms.window(self._config, sample, width, height)
        corners = np.array([[top, left], [bottom, right]], np.float32)
        return np.frombuffer(content, np.uint8), *corners, np.array(mirror, np.int32)

    def decode(
        self, paths: Sequence[ImageFile], samples: Sequence[Sample], reading: Reading = Reading()
    ) -> Any:
        columns = zip(
            *self._pool.map(self._inputs, paths, samples, [reading] * len(paths)), strict=True
        )
        for name, column in zip(_INPUTS, columns, strict=True):
            self._pipeline.feed_input(name, list(column))
        try:
            return self._pipeline.run()[0]
        except RuntimeError as error:
            for path in paths:  # DALI does not say which file it was
                decoding.decode(path, reading)
            raise UsageError(
                f"DALI failed on the batch that starts with {paths[0]}, which --loader plain "
                f"can read: {' '.join(str(error).split())[-300:]}"
            ) from error

    def to_tensor(self, decoded: Any) -> paddle.Tensor:
        return paddle.from_dlpack(decoded.as_tensor())
