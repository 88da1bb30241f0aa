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
from mindspore_slb.config import CIFAR_SIDE

CLASSES = ["airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck"]
ARCHIVE = Archive(
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "c32a1d4ab5d03f1284b67883e8d87530",
    "cifar-10-batches-bin",
)
_MAX_FILE_GB = 4
_RECORD_BYTES = 1 + 3 * CIFAR_SIDE * CIFAR_SIDE  # a label, then the red, green and blue planes

# The subfolders in which people keep the files, and the patterns of the files' names.
_SUBFOLDERS = {"cifar-10-batches-bin", "cifar-10-verify-bin", "train", "test", "eval", *VAL_NAMES}
_TRAIN_FILES = r"data_batch_\d+\.bin"
_TEST_FILE = r"test_batch\.bin"
_CLASS_NAMES_FILE = r"batches\.meta\.txt"


@dataclass(frozen=True)
class CifarSplit(Split):
    """A split whose images are all in memory."""

    pixels: NDArray[np.uint8]  # [images, 32, 32, 3]

    def image(self, index: int) -> Image.Image:
        return Image.fromarray(self.pixels[index])

    preview = image

    @cached_property
    def sized_digests(self) -> list[str]:
        """A quick checksum of each image's pixels, which changes if the image does."""
        return [f"{zlib.crc32(image):08x}" for image in self.pixels]

    def file_digests(self) -> list[str]:
        """Return a digest of each image's pixels, since an image has no file of its own."""
        return [digests.hash_bytes(image.tobytes()) for image in self.pixels]

    pixel_digests = file_digests


def has_cifar_files(root: Path | None) -> bool:
    """Return whether a folder, or one of its usual subfolders, has any of CIFAR-10's files."""
    if root is None or not root.is_dir():
        return False
    return bool(_find_files(root, _TRAIN_FILES) or _find_files(root, _TEST_FILE))


def find_train_and_test_files(root: Path) -> tuple[list[Path], list[Path]]:
    """Return CIFAR-10's training files and its test files. `root` must have at least one of them.

    Users of the reference give the training files' folder, and keep the test file in one beside it.
    """
    train_files = _find_files(root, _TRAIN_FILES)
    test_files = _find_files(root, _TEST_FILE)
    if not test_files and train_files[0].parent == root:
        test_files = _find_files(root.parent, _TEST_FILE)
    return train_files, test_files


@watchdog.suspend_timeout()
def read_splits(root: Path, *, training: bool, skip_bad_files: bool) -> ImageData:
    """Read the test file as the validation split and, for `training`, the training files too."""
    train_files, test_files = find_train_and_test_files(root)
    if not training:
        train_files = []
    train, skipped_train = _read_split(root, train_files, skip_bad_files=skip_bad_files)
    val, skipped_val = _read_split(root, test_files, skip_bad_files=skip_bad_files)
    # Training can do without a test file, but evaluation cannot.
    required_split = train if training else val
    if len(required_split) == 0:
        needed = "data_batch_N.bin" if training else "test_batch.bin"
        raise UsageError(f"{root} has no readable {needed}. Give --data the folder that has.")
    skipped = skipped_train + skipped_val
    notes = [f"Skipped {path}, which is unreadable" for path in skipped]
    if len(val) == 0:
        notes.append(f"No test_batch.bin in or beside {root}, so nothing will be scored")
    return ImageData(_read_class_names(root), train, val, notes, skipped=len(skipped))


def read_records(path: Path) -> NDArray[np.uint8]:
    """Return a file's records, one in each row, or refuse a file that is not CIFAR-10's."""
    size = path.stat().st_size
    if size == 0 or size > _MAX_FILE_GB * 2**30 or size % _RECORD_BYTES != 0:
        raise UsageError(
            f"cannot read {path}: {size} bytes are not whole records of {_RECORD_BYTES}, up to "
            f"{_MAX_FILE_GB} GB. Fetch it again, or pass --skip-bad-files."
        )
    records = np.fromfile(path, np.uint8).reshape(-1, _RECORD_BYTES)
    highest_label = records[:, 0].max()
    if highest_label >= len(CLASSES):
        raise UsageError(
            f"cannot read {path}: it has a label {highest_label}, so it is not CIFAR-10. "
            "Fetch it again, or pass --skip-bad-files."
        )
    return records


def _read_split(
    root: Path, paths: list[Path], *, skip_bad_files: bool
) -> tuple[CifarSplit, list[Path]]:
    """Return the images of these files, each named FILE:INDEX, and the files that were skipped."""
    records_of_files = [np.zeros((0, _RECORD_BYTES), np.uint8)]  # so that no files give no images
    image_names = []
    skipped = []
    for path in paths:
        try:
            file_records = read_records(path)
        except UsageError:
            if not skip_bad_files:
                raise
            skipped.append(path)
            continue
        records_of_files.append(file_records)
        image_names += [f"{path.name.lower()}:{index}" for index in range(len(file_records))]
    records = np.concatenate(records_of_files)
    labels = records[:, 0].astype(np.int64)
    planes = records[:, 1:].reshape(-1, 3, CIFAR_SIDE, CIFAR_SIDE)
    pixels = np.ascontiguousarray(planes.transpose(0, 2, 3, 1))
    folder = paths[0].parent if paths else root
    return CifarSplit(folder, image_names, labels, pixels), skipped


def _read_class_names(root: Path) -> list[str]:
    """Return the names in batches.meta.txt, or CIFAR-10's own if that file is missing."""
    paths = _find_files(root, _CLASS_NAMES_FILE)
    if not paths:
        return CLASSES
    names = [line.strip() for line in read_text(paths[0]).splitlines() if line.strip()]
    if len(names) != len(CLASSES):
        raise UsageError(f"{paths[0]} lists {len(names)} classes, not 10. Mend or remove it.")
    return names


def _find_files(root: Path, pattern: str) -> list[Path]:
    """Return the files that match in `root`, or else in the one usual subfolder that has some."""
    files = _list_matching(root, pattern)
    if files:
        return files
    files_of_subfolders = []
    for entry in list_entries(root):
        if entry.is_dir() and entry.name.lower() in _SUBFOLDERS:
            files = _list_matching(Path(entry), pattern)
            if files:
                files_of_subfolders.append(files)
    if len(files_of_subfolders) > 1:
        folders = " and ".join(str(files[0].parent) for files in files_of_subfolders)
        files_of_first = files_of_subfolders[0]
        example = files_of_first[0].name
        raise UsageError(f"{folders} each have a {example}. Give --data one of them.")
    return files_of_subfolders[0] if files_of_subfolders else []


def _list_matching(folder: Path, pattern: str) -> list[Path]:
    return [
        Path(entry)
        for entry in list_entries(folder)
        if re.fullmatch(pattern, entry.name, re.IGNORECASE)
    ]
