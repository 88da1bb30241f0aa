"""volumes.csv, and a page with an overlay of each mask, the most doubtful first."""

from collections.abc import Sequence
from html import escape
from typing import NamedTuple

from common import csv_files
from common.csv_files import Cell
from common.run import report
from tensorflow_vnet.deploy.segmentation import Segmentation
from tensorflow_vnet.imaging import overlays

TABLE = "volumes.csv"
PAGE = "review.html"
_HEADER = ("case", "label", "volume_ml", "doubt", "case_doubt")
_TITLE = "Predicted masks, the most doubtful first"
_OPENING = (
    "<p>Doubt runs from 0 to 1. It ranks the scans by how unsure the network is, and a mask with "
    "little doubt can still be wrong. The images are a sagittal, a coronal and an axial slice. "
    "The patient's right side and front are on the right.</p>"
)


class Entry(NamedTuple):
    """One scan's part of the table and of the page."""

    doubt: float
    rows: list[list[Cell]]
    html: str


def build_entry(name: str, result: Segmentation) -> Entry:
    """Return a scan's rows and its figure, so that the scan itself need not stay in memory."""
    doubts = {label: f"{doubt:.4f}" for label, doubt in result.doubts.items()}
    page_rows = []
    table_rows: list[list[Cell]] = []
    for label, volume_ml in result.volumes_ml.items():
        volume = f"{volume_ml:.6g}"
        page_rows.append([label, volume, doubts.get(label, "")])
        doubt = float(doubts[label]) if label in doubts else None
        table_rows.append([name, label, float(volume), doubt, round(result.doubt, 4)])
    html = (
        f'<figure class="wide"><h2>{escape(name)}: doubt {result.doubt:.3f}</h2>'
        + report.format_warnings(result.warnings)
        + overlays.render_overlay(result.scan, result.labels.names, result.prediction.mask)
        + f"</figure>{report.format_table(('label', 'mL', 'doubt'), page_rows)}"
    )
    return Entry(result.doubt, table_rows, html)


def encode_files(entries: Sequence[Entry]) -> dict[str, bytes]:
    """Return the content of the table and of the page, by their file names."""
    ranked = sorted(entries, key=lambda entry: -entry.doubt)
    page = report.format_page(_TITLE, _OPENING + "".join(entry.html for entry in ranked))
    table = csv_files.encode(_HEADER, (row for entry in ranked for row in entry.rows))
    return {TABLE: table, PAGE: page.encode(errors="backslashreplace")}
