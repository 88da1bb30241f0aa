"""Parquet files as Hugging Face's `datasets` writes them: a column of images and one of labels."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from common.errors import UsageError
from common.images.class_lists import CLASS_TITLE, several_labels_error
from common.images.reading.contents import Extent
from prepare_images.shards import row_groups
from prepare_images.shards.packed import PackedImage, Shard
from prepare_images.tables import split_columns
from prepare_images.tables.label_cells import to_cell
from prepare_images.tables.records import read_stated_classes

_NO_LABEL = ("", "-1")


@contextmanager
def _open(shard: Path) -> Iterator[Any]:
    """Open a Parquet file. An error in reading it becomes one that names the shard."""
    try:
        with pq.ParquetFile(shard) as file:
            yield file
    except (pa.ArrowException, ValueError) as error:
        raise UsageError(f"cannot read {shard}: {error} Copy or download it again.") from error


def _choose_one(shard: Path, file: Any, candidates: list[str], usual: str, remedy: str) -> str:
    """Return the column that has the `usual` title, or the only candidate. Refuse other cases.

    `file` is the open `shard`, and `remedy` is the advice with which the error ends.
    """
    if usual in candidates:
        return usual
    if len(candidates) == 1:
        return candidates[0]
    raise UsageError(
        f"{shard} has {len(candidates) or 'no'} columns that could be the {usual}, among "
        f"{', '.join(file.schema_arrow.names)}. {remedy}."
    )


def _choose_label_column(
    shard: Path, file: Any, cells: Mapping[str, list[str]], title: str | None
) -> str:
    """Return the labels' column: `title`, one whose classes the file states, or a usual one.

    Columns that say the same, as a class's number and its name do, count as one. The names win.
    """
    # Hugging Face's metadata names the classes of some columns. A column of splits may be one.
    stated_classes = read_stated_classes(file.schema_arrow)
    with_classes = [name for name in stated_classes if not split_columns.has_title(name)]
    if title:
        candidates = [title] if title in cells else []
    elif with_classes:
        candidates = with_classes
    else:
        candidates = [
            name for name in cells if CLASS_TITLE.fullmatch(name) or name.endswith("_label")
        ]
    # Columns say the same if each has as many distinct values as all have together.
    combinations = set(zip(*(cells[name] for name in candidates), strict=True))
    say_the_same = all(len(set(cells[name])) == len(combinations) for name in candidates)
    if candidates and "label" not in candidates and say_the_same:
        with_names = (name for name in candidates if not cells[name][0].isdecimal())
        return next(with_names, candidates[0])
    return _choose_one(shard, file, candidates, "label", "Name the one to use with --label-column")


def _is_image(data_type: Any) -> bool:
    """Whether a column of this Arrow type holds files: as bytes, or in a struct's `bytes`."""
    if pa.types.is_struct(data_type):
        return bool(data_type.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(data_type) or pa.types.is_large_binary(data_type))


def _locate(shard: Path, file: Any) -> list[tuple[Extent, str]]:
    """Return each row's image, and the name of the file that was packed."""
    candidates = [field.name for field in file.schema_arrow if _is_image(field.type)]
    remedy = "Name one of them image or, if it holds paths, put those files into its folder"
    title = _choose_one(shard, file, candidates, "image", remedy)
    stored_columns = {column.path for column in file.schema}
    column = f"{title}.bytes" if f"{title}.bytes" in stored_columns else title
    originals = [None] * file.metadata.num_rows
    if f"{title}.path" in stored_columns:
        originals = file.read([f"{title}.path"], use_threads=False).flatten().column(0).to_pylist()
    # Each image's offset and size, in the shard or in an unpacked `copy_file`.
    places = row_groups.locate_rows(shard, file, column)
    images = []
    for number, (place, original) in enumerate(zip(places, originals, strict=True)):
        name = f"row {number} {original or ''}".strip()
        extent = Extent(shard, name, place.offset, place.size, place.copy_file)
        images.append((extent, original or ""))
    return images


def locate_images(shard: Path) -> list[Extent]:
    """Return where each image lies in a shard. A file that is only a table has none."""
    with _open(shard) as file:
        if not any(_is_image(field.type) for field in file.schema_arrow):
            return []
        return [member for member, _ in _locate(shard, file)]


def _number_repeated_names(classes: list[str]) -> list[str]:
    """Add its number to a name that stands twice, as "crane" does in ImageNet."""
    return [
        f"{name} ({number})" if name in classes[:number] else name
        for number, name in enumerate(classes)
    ]


def read(shard: Path, label_column: str | None) -> Shard:
    """Return a shard's images with their labels. A label of -1 or null stands for none.

    `label_column` is the value of --label-column. With None, the column is guessed.
    """
    with _open(shard) as file:
        schema = file.schema_arrow
        titles = [field.name for field in schema if not _is_image(field.type)]
        table = file.read(titles, use_threads=False)
        cells = {title: list(map(to_cell, table[title].to_pylist())) for title in titles}
        label_title = _choose_label_column(shard, file, cells, label_column)
        labels = cells.pop(label_title)
        # `to_cell` has joined the items of a list with bars.
        lists = [cell for cell in labels if "|" in cell]
        if lists and pa.types.is_list(schema.field(label_title).type):
            raise several_labels_error(shard, lists[0])
        stated_classes = read_stated_classes(schema)
        for title in stated_classes.keys() & cells.keys():
            names = {str(number): name for number, name in enumerate(stated_classes[title])}
            cells[title] = [names.get(cell, cell) for cell in cells[title]]
        images = []
        for row, (member, original) in enumerate(_locate(shard, file)):
            label = None if labels[row] in _NO_LABEL else labels[row]
            columns = {title: column[row] for title, column in cells.items()}
            images.append(PackedImage(member, original, label, columns))
    return Shard(images, _number_repeated_names(stated_classes.get(label_title, [])))
