"""Where a Parquet file's images lie, so that one can be read without its row group.

Each group is read once. Uncompressed images are found in the file, and others are copied out.
"""

import io
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from common.data import datasets, digests
from common.errors import UsageError
from common.files import private_cache, sync, write_bytes

MAX_GROUP_BYTES = 256 << 20
_SPARE_BYTES = 1 << 30  # that copies leave free on their disk


def _images(file: Any, group: int, column: str) -> Iterator[bytes | None]:
    try:
        values = file.read_row_group(group, [column], use_threads=False).flatten().column(0)
    except (pa.ArrowException, OSError) as error:
        if getattr(error, "errno", None):  # the disk has failed, and not the content
            raise
        values = pa.nulls(file.metadata.row_group(group).num_rows)
    return (value.as_py() for value in values)


def _stored_bytes(shard: Path, group: Any, column: str) -> tuple[int, bytes]:
    """Return the start and the bytes of a group's column, or none if they are compressed."""
    chunks = map(group.column, range(group.num_columns))
    chunk = next(own for own in chunks if own.path_in_schema == column)
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    with shard.open("rb") as file:
        file.seek(start)
        return start, file.read(chunk.total_compressed_size * (chunk.compression == "UNCOMPRESSED"))


def _unpack(shard: Path, file: Any, column: str, into: Path) -> None:
    into.mkdir()
    rows = list[tuple[int, int, bool]]()  # an offset, a size, and whether they are the copy's
    with (into / "images").open("wb") as copy:
        for number in range(file.num_row_groups):
            group, end = file.metadata.row_group(number), 0
            start, stored = _stored_bytes(shard, group, column)
            if not stored and shutil.disk_usage(into).free < group.total_byte_size + _SPARE_BYTES:
                raise UsageError(
                    f"{into.parent} has no room to unpack the compressed images of {shard}. Set "
                    "REPRISE_CACHE to a larger disk, or write the shards with compression='none'."
                )
            for image in _images(file, number, column):
                if image is None:
                    rows.append((-1, 0, False))
                elif (at := stored.find(image, end)) >= 0:
                    rows.append((start + at, len(image), False))
                    end = at + len(image)
                else:
                    rows.append((copy.tell(), copy.write(image), True))
    np.save(table := io.BytesIO(), np.array(rows, np.int64))
    write_bytes(into / "places.npy", table.getvalue())
    sync(into / "images")


def places(shard: Path, file: Any, column: str) -> list[tuple[int, int, Path | None]]:
    """Return each row's offset and size, and the copy that these are in, if not the shard."""
    groups = map(file.metadata.row_group, range(file.num_row_groups))
    if any(group.total_byte_size > MAX_GROUP_BYTES for group in groups):
        raise UsageError(
            f"{shard} has a row group over the limit of {MAX_GROUP_BYTES >> 20} MB. Write it "
            "again with row_group_size=100."
        )
    status, home = shard.stat(), private_cache("parquet") / digests.of_text(shard.resolve())
    folder = home / digests.of_text(column, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    datasets.create_once(folder, lambda into: _unpack(shard, file, column, into))
    for stale in set(home.glob("[!.]*")) - {folder}:
        shutil.rmtree(stale, ignore_errors=True)
    copy, rows = folder / "images", np.load(folder / "places.npy").tolist()
    return [(offset, size, copy if is_copied else None) for offset, size, is_copied in rows]
