"""CIFAR-10's binary files. They are read here, since `Cifar10Dataset` takes only whole batches."""

import re
import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from common import watchdog
from common.data import digests
from common.data.datasets import Archive
from common.data.folders import list_entries
from common.errors import UsageError
from common.files import read_text
from common.images.index.plain_folders import VAL_NAMES
from common.images.splits import ImageData, Split

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
ARCHIVE = Archive(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "c32a1d4ab5d03f1284b67883e8d87530",
    "cifar-10-batches-bin",
)
MAX_FILE_BYTES = 4 << 30
_FOLDERS = {"cifar-10-batches-bin", "cifar-10-verify-bin", "train", "test", "eval", *VAL_NAMES}
_RECORD_BYTES = 1 + 3 * 32 * 32
_TRAIN, _TEST, _NAMES = r"data_batch_\d+\.bin", r"test_batch\.bin", r"batches\.meta\.txt"


@dataclass(frozen=True)
class Records(Split):
    pixels: NDArray[np.uint8]  # [images, 32, 32, 3]

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    preview = image

    @cached_property
    def sized_digests(self) -> list[str]:
        return [f"{zlib.crc32(image):08x}" for image in self.pixels]

    def file_digests(self) -> list[str]:
        return [digests.hash_bytes(image.tobytes()) for image in self.pixels]

    pixel_digests = file_digests


def _named(folder: Path, pattern: str) -> list[Path]:
    return [Path(e) for e in list_entries(folder) if re.fullmatch(pattern, e.name, re.IGNORECASE)]


def _find(root: Path, pattern: str) -> list[Path]:
    """The files of that name in `root`, or else in the one subfolder that has some."""
    if here := _named(root, pattern):
        return here
    folders = [Path(e) for e in list_entries(root) if e.is_dir() and e.name.lower() in _FOLDERS]
    found = [files for folder in folders if (files := _named(folder, pattern))]
    if len(found) > 1:
        places = " and ".join(str(files[0].parent) for files in found)
        raise UsageError(f"{places} each have a {found[0][0].name}. Give --data one of them.")
    return found[0] if found else []


def is_in(root: Path) -> bool:
    return root.is_dir() and bool(_find(root, _TRAIN) or _find(root, _TEST))


def files(root: Path) -> tuple[list[Path], list[Path]]:
    """Training and test files. The reference keeps the test file in a folder beside `root`."""
    train, test = _find(root, _TRAIN), _find(root, _TEST)
    if not test and train[0].parent == root:
        test = _find(root.parent, _TEST)
    return train, test


def read_file(path: Path) -> NDArray[np.uint8]:
    size = path.stat().st_size
    if not 0 < size <= MAX_FILE_BYTES or size % _RECORD_BYTES:
        raise UsageError(
            f"cannot read {path}: {size} bytes are not whole records of {_RECORD_BYTES}, up to "
            f"{MAX_FILE_BYTES >> 30} GB. Fetch it again, or pass --skip-bad-files."
        )
    records = np.fromfile(path, np.uint8).reshape(-1, _RECORD_BYTES)
    if (label := records[:, 0].max()) >= len(CLASSES):
        raise UsageError(
            f"cannot read {path}: it has a label {label}, so it is not CIFAR-10. "
            "Fetch it again, or pass --skip-bad-files."
        )
    return records


def _split(root: Path, paths: list[Path], skipped: list[str] | None) -> Records:
    parts, names = [np.zeros((0, _RECORD_BYTES), np.uint8)], []
    for path in paths:
        try:
            parts.append(read_file(path))
            names += [f"{path.name.lower()}:{index}" for index in range(len(parts[-1]))]
        except UsageError:
            if skipped is None:
                raise
            skipped.append(str(path))
    records = np.concatenate(parts)
    pixels = np.ascontiguousarray(records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1))
    return Records(paths[0].parent if paths else root, names, records[:, 0].astype("i8"), pixels)


@watchdog.suspend_timeout()
def read(root: Path, training: bool, skip_bad_files: bool) -> ImageData:
    train_files, test_files = files(root)
    skipped: list[str] | None = [] if skip_bad_files else None
    train = _split(root, train_files if training else [], skipped)
    val = _split(root, test_files, skipped)
    if not len(train if training else val):
        needed = "data_batch_N.bin" if training else "test_batch.bin"
        raise UsageError(f"{root} has no readable {needed}. Give --data the folder that has.")
    notes = [f"Skipped {path}, which is unreadable" for path in skipped or ()]
    if not len(val):
        notes.append(f"No test_batch.bin in or beside {root}, so nothing will be scored")
    return ImageData(_classes(root), train, val, notes, skipped=len(skipped or ()))


def _classes(root: Path) -> list[str]:
    for path in _find(root, _NAMES):
        names = [line.strip() for line in read_text(path).splitlines() if line.strip()]
        if len(names) != len(CLASSES):
            raise UsageError(f"{path} lists {len(names)} classes, not 10. Mend or remove it.")
        return names
    return CLASSES
