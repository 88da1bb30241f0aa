"""Parquet files as Hugging Face's `datasets` writes them: a column of images and one of labels."""

import json
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.errors import UsageError
from common.images.contents import Contents, Row
from common.images.listing.labels import CLASS_TITLE

# An image cannot be read without its row group. The latest groups are kept, up to _CACHE_BYTES.
MAX_GROUP_BYTES, _CACHE_BYTES = 256 << 20, 32 << 20
_groups: dict[str, Any] = {}
_lock = threading.Lock()


@dataclass(frozen=True, slots=True)
class ParquetMember:
    shard: Path
    name: str
    column: str
    group: int
    row: int  # in its group
    size: int
    modified: int  # keeps a rewritten file out of the cache

    def __str__(self) -> str:
        return f"{self.shard}/{self.name}"

    @property
    def block(self) -> str:
        return f"{self.shard.name}/{self.group}"

    def read_bytes(self) -> bytes:
        key = f"{self.shard} {self.modified} {self.group}"
        if (values := _groups.get(key)) is None:
            with pq.ParquetFile(self.shard) as file:
                values = _column(file.read_row_group(self.group, [self.column], use_threads=False))
            with _lock:
                _groups[key] = values
                while len(_groups) > 1 and sum(g.nbytes for g in _groups.values()) > _CACHE_BYTES:
                    del _groups[next(iter(_groups))]
        if (content := values[self.row].as_py()) is None:
            raise ValueError("its row holds no image")
        return bytes(content)


def _column(table: Any) -> Any:
    return table.flatten().column(0)


def _only(shard: Path, names: list[str], usual: str, schema: Any) -> str:
    if usual in names or len(names) == 1:
        return usual if usual in names else names[0]
    raise UsageError(
        f"{shard} has {len(names) or 'no'} columns that could be the {usual}, among "
        f"{', '.join(schema.names)}. Name one of them {usual}."
    )


def _is_image(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _contents(shard: Path, file: Any) -> Contents:
    schema = file.schema_arrow
    stated = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stated.get("info", {}).get("features", {})
    classes = {name: feature["names"] for name, feature in features.items() if "names" in feature}
    titled = [name for name in schema.names if CLASS_TITLE.fullmatch(name)]
    label = _only(shard, list(classes) or titled, "label", schema)
    image = _only(shard, [field.name for field in schema if _is_image(field.type)], "image", schema)
    stored = {column.path for column in file.schema}
    column = f"{image}.bytes" if f"{image}.bytes" in stored else image
    labels = _column(file.read([label], use_threads=False)).to_pylist()
    originals = [None] * len(labels)
    if f"{image}.path" in stored:
        originals = _column(file.read([f"{image}.path"], use_threads=False)).to_pylist()
    rows, modified = list[Row](), shard.stat().st_mtime_ns
    for number in range(file.num_row_groups):
        group = file.metadata.row_group(number)
        if group.total_byte_size > MAX_GROUP_BYTES:
            raise UsageError(
                f"{shard} has a row group over the limit of {MAX_GROUP_BYTES >> 20} MB. Write it "
                "again with row_group_size=100."
            )
        for row in range(group.num_rows):
            original, value = originals[len(rows)] or "", labels[len(rows)]
            name = f"row {len(rows)} {original}".strip()
            size = group.total_byte_size // group.num_rows
            member = ParquetMember(shard, name, column, number, row, size, modified)
            rows.append(Row(member, original, None if value in (None, -1) else str(value)))
    names = classes.get(label, [])  # ImageNet's has two cranes
    return Contents(rows, [f"{n} ({i})" if n in names[:i] else n for i, n in enumerate(names)])


def read(shard: Path) -> Contents:
    """List a shard, without reading its images. A label of -1 or null stands for none."""
    try:
        with pq.ParquetFile(shard) as file:
            return _contents(shard, file)
    except (pa.ArrowException, ValueError) as error:
        raise UsageError(f"cannot read {shard}: {error} Copy or download it again.") from error
