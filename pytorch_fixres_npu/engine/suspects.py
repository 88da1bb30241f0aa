"""Training labels that are probably wrong: those that a model fitted without them contradicts."""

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
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.modeling.ridge import Mask

FILE = "suspect-labels.csv"
WITHHELD = (
    "No training labels are listed as suspect: the fine-tuned network has learnt them, so it "
    "cannot judge them. With --budget 0, a run does not fine-tune, and writes the list."
)
_LEAST_ODDS = 4  # a suggestion must be this many times as likely as the label
_LEAST_PROBABILITY = 0.3  # and at least this likely itself
_IMAGES_IN_REPORT = 16
_THUMBNAIL_SIZE = (112, 112)


class Suspect(NamedTuple):
    file: str
    label: str
    suggested: str
    score: float  # by how much the suggestion's probability passes the label's, over their sum


def find(
    config: Config, train: Split, out_of_fold: OutOfFold, classes: Sequence[str]
) -> list[Suspect]:
    """Return the images whose label the model has good reason to doubt, the likeliest first.

    The probabilities are calibrated, so a weak model is seldom sure enough to doubt a label.
    """
    probabilities = out_of_fold.probabilities.astype(float)
    targets = out_of_fold.targets
    if config.multi_label:  # an image's most doubted label decides
        for_label = np.where(targets, probabilities, 1 - probabilities).min(1)
        for_suggestion = 1 - for_label
        is_suggested = probabilities > 0.5
    else:
        for_label = probabilities[targets]
        for_suggestion = probabilities.max(1)
        is_suggested = probabilities.argmax(1)[:, None] == np.arange(len(classes))
    # The suggestion's lead as a share of the two, which does not shrink with more classes.
    margins = (for_suggestion - for_label) / (for_suggestion + for_label)
    is_doubted = for_suggestion >= np.maximum(_LEAST_ODDS * for_label, _LEAST_PROBABILITY)

    def join_names(is_chosen: Mask) -> str:
        return "|".join(classes[index] for index in np.flatnonzero(is_chosen).tolist())

    return [
        Suspect(
            file=train.files[out_of_fold.items[row]],
            label=join_names(targets[row]),
            suggested=join_names(is_suggested[row]),
            score=round(float(margins[row]), 4),
        )
        for row in np.argsort(-margins, kind="stable").tolist()
        if is_doubted[row]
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
