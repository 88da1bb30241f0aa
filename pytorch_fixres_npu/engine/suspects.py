"""Training labels that are probably wrong: those that a probe without them contradicts."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ImageOps

from common import csv_files, editable_files
from common.images.splits import Split
from common.run.report import embed_image
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine.cross_validation import HeldOut

FILE = "suspect-labels.csv"
WITHHELD = (
    "No training labels are listed as suspect: only the linear probe can list them, and the run "
    "has not kept it. With --budget 0, a run keeps the probe and its list."
)
_PICTURES = 16


class Suspect(NamedTuple):
    file: str
    label: str
    suggested: str
    score: float  # by how much the suggestion's output passes the label's, from 0 to about 1


def find(config: Config, split: Split, held: HeldOut, classes: Sequence[str]) -> list[Suspect]:
    """Return the pictures that their fold's probe gets wrong, the widest margin first."""
    outputs, targets = held.outputs, held.targets
    if config.multi_label:
        margins, chosen = (2 * outputs - 1) * np.where(targets, -1, 1), outputs > 0.5
    else:
        margins = outputs - outputs[targets][:, None]
        chosen = outputs.argmax(1)[:, None] == np.arange(len(classes))

    def suspect(row: int) -> Suspect:
        names = (
            "|".join(classes[i] for i in np.flatnonzero(own[row]).tolist())
            for own in (targets, chosen)
        )
        return Suspect(split.files[held.items[row]], next(names), next(names), float(widest[row]))

    widest = margins.max(1).astype(float).round(4)
    return [suspect(row) for row in np.argsort(-widest, kind="stable").tolist() if widest[row] > 0]


def check_place(out: Path) -> None:
    editable_files.check([out / FILE])


def publish(out: Path, train: Split, found: Sequence[Suspect]) -> dict[str, str]:
    """Write the table, and return the report's section."""
    table = editable_files.write_or_divert(out / FILE, csv_files.encode(Suspect._fields, found))
    items, figures = {file: item for item, file in enumerate(train.files)}, []
    for file, label, suggested, _ in (own for own in found[:_PICTURES] if own.file in items):
        content = io.BytesIO()
        ImageOps.contain(train.image(items[file]), (112, 112)).save(content, "JPEG")
        picture = embed_image(content, "jpeg", f'alt="{escape(file)}"')
        figures.append(
            f"<figure>{picture}<figcaption>{escape(label)}<br><span class='wrong'>perhaps "
            f"{escape(suggested)}</span><br><small>{escape(file)}</small></figcaption></figure>"
        )
    text = f"<p>{table.name} lists {len(found)} training pictures, the likeliest first.</p>"
    return {"Suspect training labels": f'{text}<div class="pictures">{"".join(figures)}</div>'}
