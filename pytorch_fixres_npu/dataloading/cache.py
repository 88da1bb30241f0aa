"""--cache: decoded images in one memory-mapped file, shared by ranks and by later runs."""

import math
import shutil
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from common import cache, machine, watchdog
from common.data.threads import open_pool
from common.errors import UsageError
from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import transforms
from pytorch_fixres_npu.dataloading.transforms import Pixels

_IMAGES_PER_CHUNK = 256  # decoded at a time, which bounds the memory
_IMAGES_FOR_ESTIMATE = 100  # decoded first, to estimate the size of the file
_GIGABYTE = 2**30


class Cache:
    """The images of a split by their position. The file has their pixels end to end."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shapes = np.load(folder / "shapes.npy")
        self._starts = np.concatenate([[0], np.cumsum(self._shapes.prod(axis=1))])
        self._pixels: Pixels | None = None

    def __getitem__(self, item: int) -> Pixels:
        if self._pixels is None:  # mapped by the process that reads it
            self._pixels = np.asarray(np.memmap(self._folder / "pixels", np.uint8, mode="r"))
        return self._pixels[self._starts[item] : self._starts[item + 1]].reshape(self._shapes[item])


def decode_images(split: Split, items: range, shorter_side: int | None) -> Iterator[Pixels]:
    """Decode images in threads and yield them in order, shrunk to `shorter_side` if larger."""

    def decode(item: int) -> Pixels:
        pixels = transforms.read(split.file(item), split.reading)
        height, width = pixels.shape[:2]
        if not shorter_side or min(height, width) <= shorter_side:
            return pixels
        scale = shorter_side / min(height, width)
        return transforms.resize(pixels, round(height * scale), round(width * scale))

    with open_pool(machine.count_cores()) as pool:
        for start in range(0, len(items), _IMAGES_PER_CHUNK):
            yield from pool.map(decode, items[start : start + _IMAGES_PER_CHUNK])
            watchdog.heartbeat()


def _estimate_bytes(split: Split, shorter_side: int | None) -> float:
    """Estimate the size of the split's decoded pixels, from an evenly spread sample."""
    stride = math.ceil(len(split) / _IMAGES_FOR_ESTIMATE)
    sample = decode_images(split, range(0, len(split), stride), shorter_side)
    return float(np.mean([pixels.size for pixels in sample])) * len(split)


def _write(folder: Path, split: Split, shorter_side: int | None) -> None:
    """Write the files that `Cache` reads, unless the disk is too small for them."""
    needed_gb = _estimate_bytes(split, shorter_side) / _GIGABYTE
    free_gb = shutil.disk_usage(folder.parent).free / _GIGABYTE
    if needed_gb > free_gb:
        raise UsageError(
            f"--cache needs about {needed_gb:.1f} GB in {folder.parent}, which has "
            f"{free_gb:.1f}. Give another --cache-dir, or shrink with --cache-size 256."
        )
    log = Log()
    log.info(f"Caching {len(split)} images, about {needed_gb:.1f} GB, in {folder.parent}")
    shapes = []
    with (folder / "pixels").open("wb") as file, log.progress("caching", len(split)):
        for pixels in decode_images(split, range(len(split)), shorter_side):
            file.write(pixels.tobytes())
            shapes.append(pixels.shape)
            log.advance(1)
    np.save(folder / "shapes.npy", np.array(shapes, np.int64))


def open_cache(config: Config, split: Split) -> Cache:
    """Return the decoded images of a split. They are decoded again when any file has changed."""
    shorter_side = config.cache_size
    key = (shorter_side, split.reading, *split.sized_digests)
    folder = cache.open_entry(
        "decoded", key, lambda into: _write(into, split, shorter_side), config.cache_dir
    )
    return Cache(folder)
