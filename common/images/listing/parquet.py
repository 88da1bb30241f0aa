"""Parquet files as Hugging Face's `datasets` writes them: a column of images and one of labels."""

import itertools
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.errors import UsageError
from common.images.listing import given_splits, row_groups
from common.images.listing.labels import CLASS_TITLE, as_cell, several_labels
from common.images.reading.contents import Contents, Extent, Row


def _column(table: Any) -> Any:
    return table.flatten().column(0)


def _only(shard: Path, names: list[str], usual: str, schema: Any) -> str:
    if usual in names or len(names) == 1:
        return usual if usual in names else names[0]
    way = "Name the one to use with --label-column"
    if usual == "image":
        way = "Name one of them image or, if it holds paths, put those files into its folder"
    raise UsageError(
        f"{shard} has {len(names) or 'no'} columns that could be the {usual}, among "
        f"{', '.join(schema.names)}. {way}."
    )


def _stated_classes(schema: Any) -> dict[str, list[str]]:
    stated = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = stated.get("info", {}).get("features", {})
    return {name: feature["names"] for name, feature in features.items() if "names" in feature}


def _label_column(
    shard: Path, schema: Any, cells: Mapping[str, list[str]], title: str | None
) -> str:
    """Columns that say the same, as a class's index and its name do, count as one."""
    stated = [name for name in _stated_classes(schema) if not given_splits.is_column(name, ())]
    names = stated or [
        name for name in cells if CLASS_TITLE.fullmatch(name) or name.endswith("_label")
    ]
    names = [name for name in cells if name == title] if title else names
    rows = set(zip(*(cells[name] for name in names), strict=True))
    if names and "label" not in names and all(len(set(cells[n])) == len(rows) for n in names):
        return min(names, key=lambda name: cells[name][0].isdecimal())
    return _only(shard, names, "label", schema)


def _is_image(kind: Any) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _contents(shard: Path, file: Any, title: str | None) -> Contents:
    schema = file.schema_arrow
    plain = [field.name for field in schema if not _is_image(field.type)]
    table, classes = file.read(plain, use_threads=False), _stated_classes(schema)
    cells = {name: list(map(as_cell, table[name].to_pylist())) for name in plain}
    label = _label_column(shard, schema, cells, title)
    labels = cells.pop(label)
    if pa.types.is_list(schema.field(label).type) and (lists := [c for c in labels if "|" in c]):
        raise several_labels(shard, lists[0])
    for name in classes.keys() & cells.keys():
        named = {str(index): own for index, own in enumerate(classes[name])}
        cells[name] = [named.get(cell, cell) for cell in cells[name]]
    image = _only(shard, [field.name for field in schema if _is_image(field.type)], "image", schema)
    stored = {column.path for column in file.schema}
    column = f"{image}.bytes" if f"{image}.bytes" in stored else image
    originals = [None] * len(labels)
    if f"{image}.path" in stored:
        originals = _column(file.read([f"{image}.path"], use_threads=False)).to_pylist()
    rows = list[Row]()
    for number, place in enumerate(row_groups.places(shard, file, column)):
        original, value = originals[number] or "", labels[number]
        member = Extent(shard, f"row {number} {original}".strip(), *place)
        others = {name: own[number] for name, own in cells.items()}
        rows.append(Row(member, original, None if value in ("", "-1") else value, others))
    names = classes.get(label, [])  # ImageNet's has two cranes
    return Contents(rows, [f"{n} ({i})" if n in names[:i] else n for i, n in enumerate(names)])


def read(shard: Path, label_column: str | None = None) -> Contents:
    """List a shard. A label of -1 or null stands for none."""
    try:
        with pq.ParquetFile(shard) as file:
            return _contents(shard, file, label_column)
    except (pa.ArrowException, ValueError) as error:
        raise UsageError(f"cannot read {shard}: {error} Copy or download it again.") from error


def records(path: Path) -> list[dict[str, Any]]:
    """Return the rows of a file that names its images, with the classes' names for indices."""
    table = pq.read_table(path)
    rows, classes = table.to_pylist(), _stated_classes(table.schema)
    for row, (title, names) in itertools.product(rows, classes.items()):
        row[title] = names[row[title]] if row[title] in range(len(names)) else None
    return list(rows)
