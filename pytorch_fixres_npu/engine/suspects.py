"""Training labels that are probably wrong: those that a probe fitted without them contradicts."""

import io
from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from common import csv_files, editable_files
from common.images.splits import Split
from common.run.report import embed_image
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine.cross_validation import HeldOut
from pytorch_fixres_npu.modeling.ridge import Mask

FILE = "suspect-labels.csv"
WITHHELD = (
    "No training labels are listed as suspect: only the linear probe can list them, and the run "
    "has not kept it. With --budget 0, a run keeps the probe and its list."
)
_IMAGES_IN_REPORT = 16
_THUMBNAIL_SIZE = (112, 112)


class Suspect(NamedTuple):
    file: str
    label: str
    suggested: str
    score: float  # by how much the suggestion's output passes the label's, from 0 to about 1


def find(config: Config, split: Split, held_out: HeldOut, classes: Sequence[str]) -> list[Suspect]:
    """Return the images that their fold's probe gets wrong, the widest margin first."""
    outputs = held_out.outputs
    targets = held_out.targets
    # A margin is positive where the probe contradicts the label.
    if config.multi_label:
        margins = (2 * outputs - 1) * np.where(targets, -1, 1)
        is_suggested = outputs > 0.5
    else:
        margins = outputs - outputs[targets][:, None]
        is_suggested = outputs.argmax(1)[:, None] == np.arange(len(classes))
    widest_margins = margins.max(1).astype(float).round(4)

    def join_names(is_chosen: Mask) -> str:
        return "|".join(classes[index] for index in np.flatnonzero(is_chosen).tolist())

    return [
        Suspect(
            file=split.files[held_out.items[row]],
            label=join_names(targets[row]),
            suggested=join_names(is_suggested[row]),
            score=float(widest_margins[row]),
        )
        for row in np.argsort(-widest_margins, kind="stable").tolist()
        if widest_margins[row] > 0
    ]


def check_place(out: Path) -> None:
    """Refuse a run's folder in which the table would replace a file that the user has edited."""
    editable_files.check([out / FILE])


def _render_figure(suspect: Suspect, image: Image.Image) -> str:
    thumbnail = io.BytesIO()
    ImageOps.contain(image, _THUMBNAIL_SIZE).save(thumbnail, "JPEG")
    file = escape(suspect.file)
    tag = embed_image(thumbnail, "jpeg", f'alt="{file}"')
    return (
        f"<figure>{tag}<figcaption>{escape(suspect.label)}<br><span class='wrong'>perhaps "
        f"{escape(suspect.suggested)}</span><br><small>{file}</small></figcaption></figure>"
    )


def publish(out: Path, train: Split, suspects: Sequence[Suspect]) -> dict[str, str]:
    """Write the table, and return the report's section as HTML under its title."""
    table = editable_files.write_or_divert(out / FILE, csv_files.encode(Suspect._fields, suspects))
    item_of_file = {file: item for item, file in enumerate(train.files)}
    figures = "".join(
        _render_figure(suspect, train.image(item_of_file[suspect.file]))
        for suspect in suspects[:_IMAGES_IN_REPORT]
        if suspect.file in item_of_file
    )
    text = f"<p>{table.name} lists {len(suspects)} training images, the likeliest first.</p>"
    return {"Suspect training labels": f'{text}<div class="pictures">{figures}</div>'}
