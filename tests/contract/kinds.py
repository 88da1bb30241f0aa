"""The kinds of data that apps learn from, and what their predictions look like."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.images.generated import write_sample


class Images:
    """A folder per class."""

    def __init__(self):
        self.sizes = {"train": 44, "val": 28}  # no batch size in the tests divides them
        self.score = "top1"

    def write(self, root):
        write_sample(root, train=11, val=7)

    def files(self, root, split):
        return sorted((root / split).rglob("*.*"))

    def first_example(self, root, split):
        return self.files(root, split)[:1]

    def drop_a_training_example(self, root):
        self.files(root, "train")[0].unlink()

    def alter(self, file):
        Image.open(file).rotate(180).save(file)

    def check_predictions(self, root, first, second, metrics):
        """Two folders of predictions for the validation files agree, and give the run's score."""
        ours, theirs = (
            [json.loads(line) for line in (folder / "predictions.jsonl").read_text().splitlines()]
            for folder in (first, second)
        )
        assert len(ours) == self.sizes["val"]
        for one, other in zip(ours, theirs, strict=True):
            assert (one["file"], one["classes"][0]) == (other["file"], other["classes"][0])
            assert one["scores"] == pytest.approx(other["scores"], abs=1e-4)
        right = sum(Path(line["file"]).parent.name == line["classes"][0] for line in ours)
        assert right / len(ours) == metrics["top1"]


class Volumes:
    """A Decathlon task, for a recipe that trains on the first three quarters."""

    def __init__(self):
        self.sizes = {"train": 21, "val": 7}
        self.score = "mean_dice"

    def write(self, root):
        from tensorflow_vnet.dataloading import sample

        sample.write(root, cases=28, tests=0, largest=(14, 16, 12))

    def files(self, root, split):
        scans, count = sorted((root / "imagesTr").iterdir()), self.sizes["train"]
        return scans[:count] if split == "train" else scans[count:]

    def first_example(self, root, split):
        scan = self.files(root, split)[0]
        return [scan, root / "labelsTr" / scan.name]

    def drop_a_training_example(self, root):
        index = json.loads((root / "dataset.json").read_text())
        del index["training"][0]
        (root / "dataset.json").write_text(json.dumps(index))

    def alter(self, scan):
        """Empty the scan's mask."""
        import nibabel

        mask = nibabel.load(file := scan.parents[1] / "labelsTr" / scan.name)
        nibabel.Nifti1Image(np.zeros(mask.shape, np.uint8), mask.affine).to_filename(file)

    def check_predictions(self, root, first, second, metrics):
        import nibabel

        dice = []
        for scan in self.files(root, "val"):
            ours, theirs, truth = (
                nibabel.load(folder / scan.name).get_fdata()
                for folder in (first, second, root / "labelsTr")
            )
            np.testing.assert_array_equal(ours, theirs)
            pairs = [(ours == label, truth == label) for label in (1, 2)]
            dice += [2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs]
        assert np.mean(dice) == pytest.approx(metrics["mean_dice"])
