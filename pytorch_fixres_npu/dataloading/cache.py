"""--cache: decoded images in one memory-mapped file, shared by ranks and by later runs."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from common import cache, machine, watchdog
from common.errors import UsageError
from common.images.splits import Split
from common.logging import Log
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import transforms
from pytorch_fixres_npu.dataloading.transforms import Pixels

_CHUNK = 256


class Cache:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shapes = np.load(folder / "shapes.npy")
        self._starts = np.concatenate([[0], np.cumsum(self._shapes.prod(axis=1))])
        self._pixels: Pixels | None = None

    def __getitem__(self, item: int) -> Pixels:
        if self._pixels is None:  # mapped by the process that reads it
            self._pixels = np.asarray(np.memmap(self._folder / "pixels", np.uint8, mode="r"))
        return self._pixels[self._starts[item] : self._starts[item + 1]].reshape(self._shapes[item])


def _decoded(split: Split, items: range, side: int | None) -> Iterator[Pixels]:
    def decode(item: int) -> Pixels:
        pixels = transforms.read(split.file(item), split.reading)
        scale = (side or np.inf) / min(pixels.shape[:2])
        if scale >= 1:
            return pixels
        return transforms.resize(pixels, round(len(pixels) * scale), round(pixels.shape[1] * scale))

    with ThreadPoolExecutor(machine.count_cores()) as pool:
        for start in range(0, len(items), _CHUNK):
            yield from pool.map(decode, items[start : start + _CHUNK])
            watchdog.heartbeat()


def _write(folder: Path, split: Split, side: int | None) -> None:
    probes = range(0, len(split), -(-len(split) // 100))
    needed = np.mean([pixels.size for pixels in _decoded(split, probes, side)]) * len(split)
    free = shutil.disk_usage(folder.parent).free
    if needed > free:
        raise UsageError(
            f"--cache needs about {needed / 2**30:.1f} GB in {folder.parent}, which has "
            f"{free / 2**30:.1f}. Give another --cache-dir, or shrink with --cache-size 256."
        )
    log, shapes = Log(), []
    log.info(f"Caching {len(split)} images, about {needed / 2**30:.1f} GB, in {folder.parent}")
    with (folder / "pixels").open("wb") as file, log.progress("caching", len(split)):
        for pixels in _decoded(split, range(len(split)), side):
            file.write(pixels.tobytes())
            shapes.append(pixels.shape)
            log.advance(1)
    np.save(folder / "shapes.npy", np.array(shapes, np.int64))


def open_cache(config: Config, split: Split) -> Cache:
    """Return the decoded images of a split. They are decoded again when any file has changed."""
    side = config.cache_size
    key = (side, split.reading, *split.sized_digests)
    folder = cache.entry("decoded", key, lambda into: _write(into, split, side), config.cache_dir)
    return Cache(folder)
