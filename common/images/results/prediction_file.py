"""predictions.jsonl, which every classifier's predict writes."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from common import editable_files
from common.errors import show
from common.images.results import overlay_files

NAME = "predictions.jsonl"
_ANSWERS_SHOWN = 10

Record = Mapping[str, Any]


def check_place(out: Path | None) -> None:
    """Refuse, before any image is read, a place that is not writable or has an edited file."""
    editable_files.check([(out or Path()) / NAME])


def _describe(record: Record) -> str:
    """Return one image's answer as it is shown on the console."""
    # A multi-label record has "labels". Others list "classes" and "scores", the best first.
    if "labels" in record:
        answer = ", ".join(record["labels"]) or "no label"
    else:
        answer = f"{record['classes'][0]} ({record['scores'][0]:.2f})"
    return f"unknown, nearest to {answer}" if record.get("unknown") else answer


def write(out: Path | None, records: Sequence[Record]) -> None:
    """Write a line for each image, and show the first answers."""
    text = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)
    content = text.encode(errors="backslashreplace")  # JSON's own escape, for a name's stray bytes
    usual_path = (out or Path()) / NAME
    had_file = usual_path.exists()
    path = editable_files.write_or_divert(usual_path, content)
    for record in records[:_ANSWERS_SHOWN]:
        show(f"{record['file']}: {_describe(record)}")
    noun = "prediction" if len(records) == 1 else "predictions"
    show(f"Wrote {len(records)} {noun} to {path}")
    if had_file and path == usual_path:
        show("That replaces the earlier predictions. To keep each, give another --out each time.")
    if records and "overlay" in records[0]:
        show(f"Their heat maps are in {overlay_files.find_folder(out)}")
