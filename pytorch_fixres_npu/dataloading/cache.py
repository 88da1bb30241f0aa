"""--cache: decoded images in one memory-mapped file, shared by ranks and by later runs."""

import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from common import machine, watchdog
from common.data import datasets, digests
from common.errors import UsageError
from common.files import cache_folder, sync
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
        if (folder / "pixels").stat().st_size != self._starts[-1]:
            raise UsageError(f"the cache {folder} is damaged. Delete it; it is then made again.")

    def __getitem__(self, item: int) -> Pixels:
        if self._pixels is None:  # mapped by the process that reads it
            self._pixels = np.asarray(np.memmap(self._folder / "pixels", np.uint8, mode="r"))
        return self._pixels[self._starts[item] : self._starts[item + 1]].reshape(self._shapes[item])


def _key(split: Split, side: int | None) -> str:
    """Return a cache key that changes when any of the files does."""
    return digests.of_text(side, split.reading, *split.marks)


def _decoded(split: Split, items: range, side: int | None) -> Iterator[Pixels]:
    def decode(item: int) -> Pixels:
        pixels = transforms.read(split.file(item), split.reading)
        scale = (side or np.inf) / min(pixels.shape[:2])
        if scale >= 1:
            return pixels
        return transforms.resize(pixels, round(len(pixels) * scale), round(pixels.shape[1] * scale))

    with ThreadPoolExecutor(machine.cores()) as pool:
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
    folder.mkdir(0o700)  # they are copies of the user's pictures
    with (folder / "pixels").open("wb") as file, log.progress("caching", len(split)):
        for pixels in _decoded(split, range(len(split)), side):
            file.write(pixels.tobytes())
            shapes.append(pixels.shape)
            log.advance(1)
    np.save(folder / "shapes.npy", np.array(shapes, np.int64))
    for path in folder.iterdir():
        sync(path)


def open_cache(config: Config, split: Split) -> Cache:
    folder = (config.cache_dir or cache_folder()) / f"decoded-{_key(split, config.cache_size)}"
    return Cache(datasets.create_once(folder, lambda into: _write(into, split, config.cache_size)))
