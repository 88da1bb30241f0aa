"""Prints the mean Dice of a folder of predicted masks, over the cases and then over the labels.

    python -m tools.peers.dice PREDICTED_FOLDER TRUE_FOLDER

It shares no code with the programs that it scores.
"""

import statistics
import sys
from collections import defaultdict
from pathlib import Path

import nibabel
import numpy as np


def main(predicted_folder: Path, true_folder: Path) -> None:
    """Score each predicted mask against the true one of its name, without a channel's number."""
    dice_by_label = defaultdict(list)
    files = sorted(predicted_folder.glob("*.nii.gz"))
    for file in files:
        predicted = np.asarray(nibabel.Nifti1Image.from_filename(file).dataobj)
        true_file = true_folder / file.name.replace("_0000.", ".")
        truth = np.asarray(nibabel.Nifti1Image.from_filename(true_file).dataobj)
        for label in set(np.union1d(predicted, truth).tolist()) - {0}:
            overlap = np.sum((predicted == label) & (truth == label))
            sizes = np.sum(predicted == label) + np.sum(truth == label)
            dice_by_label[label].append(2 * overlap / sizes)
    mean = statistics.fmean(map(statistics.fmean, dice_by_label.values()))
    print(f"masks {len(files)} dice {mean}")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
