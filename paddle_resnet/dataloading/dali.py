"""The NVIDIA DALI pipeline. It is fed files and crops, so its order is the plain loader's.

A crop depends on the image's size. For the training split, the size of each intact JPEG is known
beforehand, so DALI reads those files itself. Python reads all other images, and hands over their
bytes. An `item` is an image's index in its split, and a `Sample` is an item with the seed of its
random crop. Only an image's *window* is decoded: its crop, with the margin that resizing reads.
"""

import io
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from nvidia.dali import fn, pipeline_def, types

from common.data.order import Sample
from common.errors import UsageError
from common.images.reading import decoding
from common.images.splits import Split
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms

_Size = Sequence[int]  # the width and height of the upright image

_UNKNOWN_SIZE = (0, 0)
_NO_CONTENT = np.zeros(1, np.uint8)  # stands in for the bytes of a file that DALI reads itself
_SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # the EXIF values that exchange width and height
_SPARE_PIXELS = 2  # around a window, since a JPEG's colours are interpolated from their neighbours
_TIMED_BATCHES = 16
_ERROR_CHARACTERS = 300  # DALI's messages are long, and end with the cause


class _Feeds(NamedTuple):
    """The pipeline's external sources, each with one entry for each image of a batch."""

    path: NDArray[np.uint8]
    content: list[NDArray[np.uint8]]
    is_read_by_dali: NDArray[np.bool_]  # from `path`; otherwise the file is in `content`
    window_start: NDArray[np.int32]  # top, left
    window_end: NDArray[np.int32]  # bottom, right
    crop_start: NDArray[np.float32]  # top, left, from the window's start
    crop_end: NDArray[np.float32]  # bottom, right, from the window's start
    mirror: NDArray[np.int32]


class _EncodedImage(NamedTuple):
    content: bytes
    size: _Size


def _build_pipeline(config: Config, gpu: int | None) -> Any:
    """Build the pipeline that decodes, crops, mirrors and normalises a batch of `_Feeds`.

    It runs on that GPU, or on the CPU if `gpu` is None.
    """

    @pipeline_def(enable_conditionals=True, prefetch_queue_depth=1, exec_dynamic=True)  # type: ignore[untyped-decorator]
    def define_graph() -> Any:
        path = fn.external_source(name="path")
        encoded = fn.external_source(name="content")
        is_read_by_dali = fn.external_source(name="is_read_by_dali")
        if is_read_by_dali:  # DALI decides this for each image
            encoded = fn.io.file.read(path, dont_use_mmap=True)
        device = "cpu" if gpu is None else "mixed"  # DALI's name for decoding onto the GPU
        decoded = fn.decoders.image_slice(
            encoded,
            start=fn.external_source(name="window_start"),
            end=fn.external_source(name="window_end"),
            axis_names="HW",
            device=device,
            output_type=types.RGB,
        )
        resized = fn.resize(
            decoded,
            size=[config.image_size, config.image_size],
            roi_start=fn.external_source(name="crop_start"),
            roi_end=fn.external_source(name="crop_end"),
            interp_type=types.INTERP_LINEAR,
            antialias=True,
        )
        return fn.crop_mirror_normalize(
            resized,
            mirror=fn.external_source(name="mirror"),
            mean=config.test_transform.mean,
            std=config.test_transform.std,
            dtype=types.FLOAT16 if config.dali_output_fp16 else types.FLOAT,
            output_layout=config.data_layout.removeprefix("N"),  # of one image: CHW or HWC
            pad_output=config.channels == 4,  # adds a fourth channel of zeros
        )

    pipeline = define_graph(
        batch_size=config.batch_size, num_threads=config.dali_num_threads, device_id=gpu
    )
    pipeline.build()
    return pipeline


def _get_jpeg_sizes(split: Split) -> NDArray[np.int32]:
    """Return the width and height of each intact JPEG, and zeros for other files."""
    facts = split.file_facts  # what the index of the images knows of each file, by column
    sizes = np.column_stack([facts["width"], facts["height"]])
    return np.where(facts["is_whole_jpeg"][:, None], sizes, 0).astype(np.int32)


def _read_image(split: Split, item: int, known_size: _Size) -> _EncodedImage:
    """Read an image in a format that DALI decodes: an intact JPEG as it is, and others as BMP.

    Pillow converts those, since DALI cannot read every format (GIF is one).
    """
    file = split.file(item)
    if known_size != _UNKNOWN_SIZE:
        return _EncodedImage(file.read_bytes(), known_size)

    if jpeg := decoding.read_jpeg(file):
        image, content = jpeg
        if decoding.read_orientation(image) in _SIDEWAYS_ORIENTATIONS:
            return _EncodedImage(content, (image.height, image.width))
        return _EncodedImage(content, image.size)

    upright = decoding.decode(file, split.reading)
    bitmap = io.BytesIO()
    upright.save(bitmap, "BMP")
    return _EncodedImage(bitmap.getvalue(), upright.size)


def _compute_windows(
    crop_start: NDArray[np.float32], crop_end: NDArray[np.float32], sizes: list[_Size], side: int
) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """Return the start and the end of the pixels that resizing each crop to `side` reads.

    All four arrays have a row for each image, and a column each for the vertical and the
    horizontal. The antialiasing filter reaches half an output pixel beyond the crop.
    """
    output_pixel = (crop_end - crop_start) / side  # its height and width, in the image's pixels
    margin = output_pixel / 2 + _SPARE_PIXELS
    image_end = np.fliplr(sizes)
    start = np.maximum(np.floor(crop_start - margin), 0)
    end = np.minimum(np.ceil(crop_end + margin), image_end)
    return start.astype(np.int32), end.astype(np.int32)


def _encode_paths(split: Split, items: list[int]) -> NDArray[np.uint8]:
    """Return each image's path as a row of bytes, padded with zeros as C ends a string."""
    root = os.path.join(split.root, "")  # ends with a separator
    paths = np.array([os.fsencode(root + split.files[item]) for item in items])
    # NumPy has padded all paths to the longest, so the same memory is a matrix of bytes.
    return paths.view(np.uint8).reshape(len(items), -1)


class DaliDecoder:
    def __init__(self, config: Config, pool: ThreadPoolExecutor, gpu: int | None) -> None:
        self._config = config
        self._pool = pool
        self._pipeline = _build_pipeline(config, gpu)
        self._pipeline_lock = threading.Lock()
        self._train: Split | None = None
        self._train_sizes = np.zeros((0, 2), np.int32)
        self.python_seconds: list[float] = []  # CPU time per image, in each of the latest batches

    def prepare(self, train: Split) -> None:
        """Note the sizes of the training images, unless that has been done."""
        if self._train is not train:
            self._train_sizes = _get_jpeg_sizes(train)
            self._train = train

    def _get_known_sizes(self, split: Split, items: list[int]) -> list[_Size]:
        """Return each image's width and height as `prepare` noted them, or `_UNKNOWN_SIZE`."""
        if split is self._train:
            return [tuple(size) for size in self._train_sizes[items].tolist()]
        return [_UNKNOWN_SIZE] * len(items)

    def _read_in_threads(
        self, split: Split, items: list[int], sizes: list[_Size], positions: NDArray[np.intp]
    ) -> tuple[dict[int, _EncodedImage], float]:
        """Read the images at these positions of a batch. Return them, and the threads' CPU time."""
        images = {}

        def read_chunk(chunk: NDArray[np.intp]) -> float:
            """Read these positions into `images`, and return the CPU seconds that it took."""
            started = time.thread_time()
            for position in chunk.tolist():
                images[position] = _read_image(split, items[position], sizes[position])
            return time.thread_time() - started

        chunks = np.array_split(positions, self._config.dali_num_threads)
        seconds = sum(self._pool.map(read_chunk, [chunk for chunk in chunks if len(chunk)]))
        return images, seconds

    def _create_feeds(self, split: Split, samples: Sequence[Sample]) -> tuple[_Feeds, float]:
        """Return the pipeline's inputs for a batch, and the CPU time that other threads took."""
        items = [sample.item for sample in samples]
        sizes = self._get_known_sizes(split, items)
        # `members` locates images that lie inside archives, and DALI reads only whole files.
        is_in_archives = bool(split.members)
        is_read_by_dali = np.array([size != _UNKNOWN_SIZE and not is_in_archives for size in sizes])

        contents = [_NO_CONTENT] * len(samples)
        other_positions = np.flatnonzero(~is_read_by_dali)
        images, reading_seconds = self._read_in_threads(split, items, sizes, other_positions)
        for position, image in images.items():
            contents[position] = np.frombuffer(image.content, np.uint8)
            sizes[position] = image.size

        crops = [
            transforms.choose_crop(self._config, sample, width, height)
            for sample, (width, height) in zip(samples, sizes, strict=True)
        ]
        left, top, right, bottom = np.array([crop.box for crop in crops], np.float32).T
        crop_start = np.column_stack([top, left])
        crop_end = np.column_stack([bottom, right])
        window_start, window_end = _compute_windows(
            crop_start, crop_end, sizes, self._config.image_size
        )
        feeds = _Feeds(
            path=_encode_paths(split, items),
            content=contents,
            is_read_by_dali=is_read_by_dali,
            window_start=window_start,
            window_end=window_end,
            crop_start=(crop_start - window_start).astype(np.float32),
            crop_end=(crop_end - window_start).astype(np.float32),
            mirror=np.array([crop.mirror for crop in crops], np.int32),
        )
        return feeds, reading_seconds

    def decode(self, split: Split, samples: Sequence[Sample]) -> Any:
        """Return a batch as DALI's tensor list.

        Two threads call this, so that one batch is prepared while the other is in the pipeline.
        """
        started = time.thread_time()
        feeds, reading_seconds = self._create_feeds(split, samples)
        with self._pipeline_lock:
            for name, values in feeds._asdict().items():
                self._pipeline.feed_input(name, values)
            seconds = reading_seconds + time.thread_time() - started
            self.python_seconds = [*self.python_seconds, seconds / len(samples)][-_TIMED_BATCHES:]
            try:
                return self._pipeline.run()[0]  # the pipeline's only output
            except RuntimeError as error:
                # DALI does not say which file it was. If one is damaged, this raises with its name.
                for sample in samples:
                    split.image(sample.item)
                cause = " ".join(str(error).split())[-_ERROR_CHARACTERS:]
                raise UsageError(
                    f"DALI failed on the batch that starts with {split.file(samples[0].item)}, "
                    f"which --loader plain can read: {cause}"
                ) from error

    def to_tensor(self, decoded: Any) -> paddle.Tensor:
        return paddle.from_dlpack(decoded.as_tensor())
