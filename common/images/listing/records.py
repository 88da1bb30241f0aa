"""Label files that are no text tables, as rows of cells: JSON, JSON Lines and Parquet."""

import json
from pathlib import Path
from typing import Any

from common.errors import UsageError
from common.files import read_text
from common.images.listing.labels import as_cell

SUFFIXES = (".json", ".jsonl", ".ndjson", ".parquet")


def _flat(record: dict[str, Any]) -> dict[str, Any]:
    """Label Studio keeps a task's file under `data`, and its labels under `annotations`."""
    if not isinstance(record.get("data"), dict):
        return record
    made = [own for own in record.get("annotations", ()) if not own.get("was_cancelled")]
    chosen = [c for own in made for part in own["result"] for c in part["value"].get("choices", ())]
    return {**record["data"], "label": list(dict.fromkeys(chosen))}


def _records(path: Path) -> list[Any]:
    if path.suffix.lower() == ".parquet":
        from common.images.listing import parquet  # pyarrow is slow to import

        return parquet.records(path)
    text = read_text(path)
    if path.suffix.lower() != ".json":
        return [json.loads(line) for line in text.split("\n") if line.strip()]
    whole = json.loads(text)
    return whole if isinstance(whole, list) else [{"file": k, "label": v} for k, v in whole.items()]


def read(path: Path) -> list[list[str]]:
    """Return a row of titles, and then a row for each record."""
    try:
        records = list(map(_flat, _records(path)))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(
            f'{path} must hold records such as {{"file_name": "a.jpg", "label": "cat"}} ({error}).'
        ) from error
    titles = list(dict.fromkeys(title for record in records for title in record))
    return [titles, *([as_cell(record.get(title)) for title in titles] for record in records)]
