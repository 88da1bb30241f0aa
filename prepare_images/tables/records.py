"""Label files that are no text tables, as rows of cells: JSON, JSON Lines and Parquet."""

import json
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.files import read_text
from prepare_images.tables.label_cells import to_cell

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")


def read_stated_classes(schema: Any) -> dict[str, list[str]]:
    """Return the names that Hugging Face's metadata gives a Parquet column's numbers, by title."""
    metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    features = metadata.get("info", {}).get("features", {})
    return {title: feature["names"] for title, feature in features.items() if "names" in feature}


def _read_parquet(path: Path) -> list[dict[str, Any]]:
    """Return a Parquet file's rows, with names for the class numbers that the file explains."""
    import pyarrow.parquet as pq  # slow to import

    table = pq.read_table(path)
    records: list[dict[str, Any]] = table.to_pylist()
    for title, names in read_stated_classes(table.schema).items():
        for record in records:
            number = record[title]
            record[title] = names[number] if number in range(len(names)) else None
    return records


def _read_records(path: Path) -> list[Any]:
    """Return a file's records. A JSON object is taken to map files to labels."""
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    if suffix != ".json":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    content = json.loads(text)
    if isinstance(content, list):
        return content
    return [{"file": file, "label": label} for file, label in content.items()]


def _flatten(record: dict[str, Any]) -> dict[str, Any]:
    """Turn a task of Label Studio into a plain record, and return any other as it is.

    Such a task has its file under `data`, and its labels under `annotations`.
    """
    if not isinstance(record.get("data"), dict):
        return record
    choices = []
    for annotation in record.get("annotations", ()):
        if not annotation.get("was_cancelled"):
            for result in annotation["result"]:
                choices += result["value"].get("choices", ())
    return {**record["data"], "label": list(dict.fromkeys(choices))}


def read(path: Path) -> list[list[str]]:
    """Return a row of titles, and then a row for each record."""
    try:
        records = list(map(_flatten, _read_records(path)))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(
            f'{path} must hold records such as {{"file_name": "a.jpg", "label": "cat"}} ({error}).'
        ) from error
    titles = list(dict.fromkeys(title for record in records for title in record))
    rows = [titles]
    for record in records:
        rows.append([to_cell(record.get(title)) for title in titles])
    return rows
