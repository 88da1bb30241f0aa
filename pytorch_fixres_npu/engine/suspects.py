"""Training labels that are probably wrong: those that a model fitted without them contradicts."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

import numpy as np

from common import csv_files, editable_files
from common.images.results import gallery, wrong_labels
from common.images.splits import ImageData, Split
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.engine.cross_validation import HeldOut
from pytorch_fixres_npu.engine.out_of_fold import OutOfFold
from pytorch_fixres_npu.modeling.ridge import Floats, Mask

FILE = "suspect-labels.csv"
WITHHELD = (
    "No training labels are listed as suspect: the fine-tuned network has learnt them, so it "
    "cannot judge them. With --budget 0, a run does not fine-tune, and writes the list."
)
_IMAGES_IN_REPORT = 16
_MOST_SLIPS = 0.25  # the share of a class that may be put down to wrong labels


class Suspect(NamedTuple):
    file: str
    label: str
    suggested: str
    score: float  # by how much the suggestion's probability passes the label's, over their sum


def _find_doubted(config: Config, targets: Mask, probabilities: Floats) -> dict[int, float]:
    """Return the doubted images' margins by their rows, the widest first.

    The labels, `targets`, and the out-of-fold `probabilities` are both [images, classes].
    """
    chances = probabilities.astype(float)
    # Each image's probability of its given label, and of the model's own answer.
    if config.multi_label:  # an image's most doubted label decides
        for_label = np.where(targets, chances, 1 - chances).min(1)
        return wrong_labels.find_suspects(for_label, 1 - for_label)
    for_label = chances[targets]
    if config.class_balanced:
        # Such a model takes a rare class to be as common as any. A doubt must also hold under the
        # classes' true sizes, or many sound parts would be taken for rare defects.
        class_sizes = targets.sum(0).clip(min=1)
        size_ratios = class_sizes[targets.argmax(1)] / class_sizes[chances.argmax(1)]
        for_label *= size_ratios.clip(min=1)
    return wrong_labels.find_suspects(for_label, chances.max(1))


def measure_error_without_slips(config: Config, held_out: HeldOut) -> float:
    """Return 1 minus the held-out score, without the images that seem to be labelled wrongly.

    More pixels or more training cannot mend a wrong label, so the plan goes by this error. Where
    much of a class is doubted, the fault is rather the model's, and those images still count.
    """
    if not len(held_out.items):
        return 1.0
    _scaling, probabilities = held_out.calibrate(config)
    is_doubted = np.zeros(len(held_out.items), bool)
    is_doubted[list(_find_doubted(config, held_out.targets, probabilities))] = True
    labels = held_out.targets.argmax(1)
    doubted_shares = np.bincount(labels, is_doubted) / np.bincount(labels).clip(min=1)
    is_slip = is_doubted & (doubted_shares[labels] <= _MOST_SLIPS)
    return 1 - held_out.select(~is_slip).score(config)


def find(
    config: Config, train: Split, out_of_fold: OutOfFold, classes: Sequence[str]
) -> list[Suspect]:
    """Return the images whose label the model has good reason to doubt, the likeliest first.

    `out_of_fold` has the probabilities from classifiers that were not fitted to those images, and
    their labels as a mask `targets`, both [images, classes]. Its `items` are the images' positions
    in `train`.
    """
    probabilities = out_of_fold.probabilities
    targets = out_of_fold.targets
    if config.multi_label:
        is_suggested = probabilities > 0.5
    else:
        is_suggested = probabilities.argmax(1)[:, None] == np.arange(len(classes))

    def join_names(is_chosen: Mask) -> str:
        return "|".join(classes[index] for index in np.flatnonzero(is_chosen).tolist())

    return [
        Suspect(
            file=train.files[out_of_fold.items[row]],
            label=join_names(targets[row]),
            suggested=join_names(is_suggested[row]),
            score=round(margin, 4),
        )
        for row, margin in _find_doubted(config, targets, probabilities).items()
    ]


def describe_unchecked(train: Split, out_of_fold: OutOfFold | None) -> str:
    """Return a sentence if only some of the training labels were judged, and otherwise ""."""
    if out_of_fold is None or len(out_of_fold.items) >= len(train):
        return ""
    return (
        f"Only {len(out_of_fold.items)} of the {len(train)} training labels were checked. The "
        "starting weights may have learnt the others, or the heads have read only a sample."
    )


def check_place(out: Path) -> None:
    """Refuse a run's folder in which the table would replace a file that the user has edited."""
    editable_files.check([out / FILE])


def index_suggestions(data: ImageData, suspects: Sequence[Suspect]) -> dict[int, int]:
    """Return the suggested class by the image's position, where a single class is suggested."""
    index_of_class = {name: index for index, name in enumerate(data.classes)}
    suggestion_of_file = {suspect.file: suspect.suggested for suspect in suspects}
    return {
        item: index_of_class[suggestion_of_file[file]]
        for item, file in enumerate(data.train.files)
        if suggestion_of_file.get(file) in index_of_class
    }


def publish(
    out: Path,
    train: Split,
    suspects: Sequence[Suspect],
    draw_overlay: gallery.DrawOverlay | None,
    caveat: str,
) -> dict[str, str]:
    """Write the table, and return the report's section as HTML under its title.

    The section ends with the `caveat` of `describe_unchecked`.
    """
    table = editable_files.write_or_divert(out / FILE, csv_files.encode(Suspect._fields, suspects))
    item_of_file = {file: item for item, file in enumerate(train.files)}
    figures = [
        gallery.Figure(
            item_of_file[suspect.file],
            suspect.label or "no label",
            f"perhaps {suspect.suggested or 'no label'}",
        )
        for suspect in suspects[:_IMAGES_IN_REPORT]
        if suspect.file in item_of_file
    ]
    text = f"{table.name} lists {len(suspects)} of the training images, the likeliest first."
    if not suspects:
        text = "The model has no good reason to doubt any label that it has checked."
    text = f"{text} {caveat}".strip()
    images = gallery.format_gallery(train, figures, draw_overlay)
    return {"Suspect training labels": f"<p>{escape(text)}</p>{images}"}
