"""Where a Parquet file's images lie, so that one can be read without its row group.

Each group is read once. Uncompressed images are found in the file itself, and others are copied
into the cache.

A *shard* is the path of a Parquet file, and `file` is that file as pyarrow has opened it. `column`
names the column of the images' bytes.
"""

import io
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from common import cache
from common.errors import UsageError

_MEGABYTE = 2**20
MAX_GROUP_BYTES = 256 * _MEGABYTE
_SPARE_BYTES = 1024 * _MEGABYTE  # that copies leave free on their disk
# The files of a shard's entry in the cache.
_COPY = "images"
_PLACES = "places.npy"


class Place(NamedTuple):
    """Where the bytes of a row's image lie."""

    offset: int
    size: int
    copy_file: Path | None  # the file in the cache that has them, or None for the shard itself


class _StoredPlace(NamedTuple):
    """A `Place` as the cache stores it, in numbers."""

    offset: int
    size: int
    is_copy: bool


_NO_IMAGE = _StoredPlace(offset=-1, size=0, is_copy=False)


def _read_images(file: Any, group: int, column: str) -> Iterator[bytes | None]:
    """Return the bytes of each image in a row group. A damaged group gives None for each row."""
    try:
        values = file.read_row_group(group, [column], use_threads=False).flatten().column(0)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk has failed, and not the content
            raise
        values = pa.nulls(file.metadata.row_group(group).num_rows)
    return (value.as_py() for value in values)


def _read_as_stored(shard: Path, group: Any, column: str) -> tuple[int, bytes]:
    """Return the offset in the shard and the raw bytes of one column of a row group.

    `group` is pyarrow's metadata of the row group. A compressed column gives (0, b"").
    """
    chunks = map(group.column, range(group.num_columns))
    chunk = next(chunk for chunk in chunks if chunk.path_in_schema == column)
    if chunk.compression != "UNCOMPRESSED":
        return 0, b""
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    with shard.open("rb") as file:
        file.seek(start)
        return start, file.read(chunk.total_compressed_size)


def _find_places(
    shard: Path, file: Any, column: str, copy: Callable[[bytes], int]
) -> NDArray[np.int64]:
    """Return a row of numbers, as in `_StoredPlace`, for each row of the file.

    An image that the shard has only in compressed form goes to `copy`, which returns its offset.
    """
    places = []
    for number in range(file.num_row_groups):
        start, stored = _read_as_stored(shard, file.metadata.row_group(number), column)
        search_from = 0
        first_places: dict[bytes, _StoredPlace] = {}  # equal images are stored once
        for image in _read_images(file, number, column):
            if image is None:
                places.append(_NO_IMAGE)
                continue
            if image not in first_places:
                offset = stored.find(image, search_from)
                if offset >= 0:
                    first_places[image] = _StoredPlace(start + offset, len(image), is_copy=False)
                    search_from = offset + len(image)
                else:
                    first_places[image] = _StoredPlace(copy(image), len(image), is_copy=True)
            places.append(first_places[image])
    return np.array(places, np.int64).reshape(-1, len(_StoredPlace._fields))


def _unpack(shard: Path, file: Any, column: str, folder: Path) -> None:
    """Fill a folder of the cache with the compressed images' bytes, and all images' places."""
    with (folder / _COPY).open("wb") as copies:

        def copy(image: bytes) -> int:
            """Append an image to the file of copies, and return its offset there."""
            if shutil.disk_usage(folder).free < len(image) + _SPARE_BYTES:
                raise UsageError(
                    f"{folder.parent} has no room to unpack the compressed images of {shard}. Set "
                    "REPRISE_CACHE to a larger disk, or write the shards with compression='none'."
                )
            offset = copies.tell()
            copies.write(image)
            return offset

        places = _find_places(shard, file, column, copy)
    content = io.BytesIO()
    np.save(content, places)
    (folder / _PLACES).write_bytes(content.getvalue())


def locate_rows(shard: Path, file: Any, column: str) -> list[Place]:
    """Return where each row's image lies, after unpacking any compressed ones into the cache."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    if any(group.total_byte_size > MAX_GROUP_BYTES for group in groups):
        raise UsageError(
            f"{shard} has a row group over the limit of {MAX_GROUP_BYTES // _MEGABYTE} MB. "
            "Write it again with row_group_size=100."
        )
    status = shard.stat()
    key = (shard.resolve(), column, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    try:
        folder = cache.open_entry("parquet", key, lambda empty: _unpack(shard, file, column, empty))
    except cache.CacheError as error:
        return _locate_without_cache(shard, file, column, error)
    places = np.load(folder / _PLACES).tolist()
    return [
        Place(offset, size, folder / _COPY if is_copy else None) for offset, size, is_copy in places
    ]


def _locate_without_cache(
    shard: Path, file: Any, column: str, error: cache.CacheError
) -> list[Place]:
    """Return the places of uncompressed images. A compressed one raises the cache's `error`."""

    def refuse(_image: bytes) -> int:
        raise error

    places = _find_places(shard, file, column, refuse).tolist()
    return [Place(offset, size, None) for offset, size, _ in places]
