"""volumes.csv, and a page with an overlay of each mask, the most doubtful first."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from common import csv_files
from common.csv_files import Cell
from common.run import report
from tensorflow_vnet.deploy.segmentation import Segmentation
from tensorflow_vnet.imaging import overlays

TABLE, PAGE = "volumes.csv", "review.html"
_HEADER = ("case", "label", "volume_ml", "doubt", "case_doubt")
_TITLE = "Predicted masks, the most doubtful first"
_OPENING = (
    "<p>Doubt runs from 0 to 1. It ranks the scans by how unsure the network is, and a mask with "
    "little doubt can still be wrong. The pictures are a sagittal, a coronal and an axial slice. "
    "The patient's right side and front are on the right.</p>"
)


class Entry(NamedTuple):
    doubt: float
    rows: list[list[Cell]]
    html: str


def entry(name: str, found: Segmentation) -> Entry:
    doubts = {label: f"{doubt:.4f}" for label, doubt in found.doubts.items()}
    rows = [[label, f"{ml:.6g}", doubts.get(label, "")] for label, ml in found.volumes_ml.items()]
    html = (
        f'<figure class="wide"><h2>{escape(name)}: doubt {found.doubt:.3f}</h2>'
        + report.format_warnings(found.warnings)
        + overlays.render_overlay(found.scan, found.labels.names, found.prediction.mask)
        + f"</figure>{report.format_table(('label', 'mL', 'doubt'), rows)}"
    )
    table_rows: list[list[Cell]] = [
        [name, label, float(volume), float(doubt) if doubt else None, round(found.doubt, 4)]
        for label, volume, doubt in rows
    ]
    return Entry(found.doubt, table_rows, html)


def files(entries: Sequence[Entry]) -> dict[str, bytes]:
    ranked = sorted(entries, key=lambda one: -one.doubt)
    page = report.format_page(_TITLE, _OPENING + "".join(one.html for one in ranked))
    table = csv_files.encode(_HEADER, (row for one in ranked for row in one.rows))
    return {TABLE: table, PAGE: page.encode(errors="backslashreplace")}
