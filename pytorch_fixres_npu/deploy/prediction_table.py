"""predictions.csv, which has the gist of predictions.jsonl for a spreadsheet."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from common import csv_files, editable_files

_NAME = "predictions.csv"
_HEADER = ("file", "label", "score", "unknown")


def check_place(out: Path | None) -> None:
    """Refuse, before any image is read, a place that is not writable or has an edited table."""
    editable_files.check([(out or Path()) / _NAME])


def _to_row(prediction: Mapping[str, Any]) -> tuple[csv_files.Cell, ...]:
    """Return an image's row. Its label is the first class, or several labels joined by |."""
    labels = prediction.get("labels", prediction["classes"][:1])
    return prediction["file"], "|".join(labels), prediction["scores"][0], prediction.get("unknown")


def write(out: Path | None, predictions: Iterable[Mapping[str, Any]]) -> None:
    content = csv_files.encode(_HEADER, map(_to_row, predictions))
    editable_files.write_or_divert((out or Path()) / _NAME, content)
