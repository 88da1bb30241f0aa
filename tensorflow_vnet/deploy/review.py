"""volumes.csv, and a page with an overlay of each mask, the most doubtful first."""

from collections.abc import Mapping, Sequence
from html import escape
from typing import NamedTuple

from common import csv_files
from common.csv_files import Cell
from common.run import report
from tensorflow_vnet.deploy.segmentation import Segmentation
from tensorflow_vnet.deploy.segmented_series import SegmentedSeries
from tensorflow_vnet.imaging import overlays

TABLE = "volumes.csv"
PAGE = "review.html"
_PAGE_TITLES = {"volume_ml": "mL", "size_px": "pixels"}  # of the table's columns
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


def _list_rows(result: Segmentation) -> list[dict[str, Cell]]:
    """Return the size and the doubt of each label in one scan or frame."""
    rows = []
    volumes_ml = result.volumes_ml
    for label, pixels in result.sizes_px.items():
        row: dict[str, Cell] = {"label": label}
        if result.scan.has_spacing:
            row["volume_ml"] = float(f"{volumes_ml[label]:.6g}")
        else:
            row["size_px"] = pixels
        row["doubt"] = round(result.doubts[label], 4) if label in result.doubts else None
        rows.append(row)
    return rows


def _format_rows(rows: Sequence[Mapping[str, Cell]]) -> str:
    titles = [_PAGE_TITLES.get(column, column) for column in rows[0]]
    cells = [["" if cell is None else str(cell) for cell in row.values()] for row in rows]
    return report.format_table(titles, cells)


def build_entry(name: str, result: Segmentation) -> Entry:
    """Return a scan's rows and its figure, so that the scan itself need not stay in memory.

    A time series has rows for each frame, counted from 1, and shows its most doubtful one.
    """
    title = name
    shown = result
    if isinstance(result, SegmentedSeries):
        numbered = list(enumerate(result.frames, start=1))
        rows = [{"frame": number, **row} for number, one in numbered for row in _list_rows(one)]
        number, shown = max(numbered, key=lambda pair: pair[1].doubt)
        title += f", frame {number}"
    else:
        rows = _list_rows(result)
    html = (
        f'<figure class="wide"><h2>{escape(title)}: doubt {result.doubt:.3f}</h2>'
        + report.format_warnings(result.warnings)
        + overlays.render_overlay(shown.scan, shown.labels.names, shown.prediction.mask)
        + f"</figure>{_format_rows(rows)}"
    )
    table_rows = [{"case": name, **row, "case_doubt": round(result.doubt, 4)} for row in rows]
    shows_patient = not shown.scan.image_info and 1 not in shown.scan.shape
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
