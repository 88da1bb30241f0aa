"""volumes.csv, and a page with an overlay of each mask, the most doubtful first."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from common import csv_files
from common.csv_files import Cell
from common.run import report
from tensorflow_vnet.deploy.segmentation import Segmentation
from tensorflow_vnet.imaging import overlays

TABLE = "volumes.csv"
PAGE = "review.html"
# A size's column in the table, and its unit on the page.
_MILLILITRES = ("volume_ml", "mL")
_PIXELS = ("size_px", "pixels")
_TITLE = "Predicted masks, the most doubtful first"
_OPENING = (
    "<p>Doubt runs from 0 to 1. It ranks the scans by how unsure the network is, and a mask with "
    "little doubt can still be wrong.</p>"
)
_THREE_SLICES = (
    "<p>The images are a sagittal, a coronal and an axial slice. The patient's right side and "
    "front are on the right.</p>"
)


class Entry(NamedTuple):
    """One scan's part of the table and of the page."""

    doubt: float
    rows: list[dict[str, Cell]]  # by the columns' titles
    html: str
    shows_patient: bool  # in three slices of known direction


def build_entry(name: str, result: Segmentation) -> Entry:
    """Return a scan's rows and its figure, so that the scan itself need not stay in memory."""
    doubts = {label: f"{doubt:.4f}" for label, doubt in result.doubts.items()}
    page_rows = []
    table_rows: list[dict[str, Cell]] = []
    scan = result.scan
    sizes: Mapping[str, float] = result.sizes_px
    size_column, unit = _PIXELS
    if scan.has_spacing:
        sizes = {label: float(f"{ml:.6g}") for label, ml in result.volumes_ml.items()}
        size_column, unit = _MILLILITRES
    for label, size in sizes.items():
        page_rows.append([label, f"{size:.12g}", doubts.get(label, "")])
        row: dict[str, Cell] = {"case": name, "label": label, size_column: size}
        row["doubt"] = float(doubts[label]) if label in doubts else None
        row["case_doubt"] = round(result.doubt, 4)
        table_rows.append(row)
    html = (
        f'<figure class="wide"><h2>{escape(name)}: doubt {result.doubt:.3f}</h2>'
        + report.format_warnings(result.warnings)
        + overlays.render_overlay(result.scan, result.labels.names, result.prediction.mask)
        + f"</figure>{report.format_table(('label', unit, 'doubt'), page_rows)}"
    )
    shows_patient = not scan.image_info and 1 not in scan.shape
    return Entry(result.doubt, table_rows, html, shows_patient)


def encode_files(entries: Sequence[Entry]) -> dict[str, bytes]:
    """Return the content of the table and of the page, by their file names."""
    ranked = sorted(entries, key=lambda entry: -entry.doubt)
    opening = _OPENING + (_THREE_SLICES if any(entry.shows_patient for entry in entries) else "")
    page = report.format_page(_TITLE, opening + "".join(entry.html for entry in ranked))
    rows = [row for entry in ranked for row in entry.rows]
    header = list(dict.fromkeys(title for row in rows for title in row))
    table = csv_files.encode(header, ([row.get(title) for title in header] for row in rows))
    return {TABLE: table, PAGE: page.encode(errors="backslashreplace")}
