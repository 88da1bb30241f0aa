"""eval --predictions and compare, on drawn masks whose scores are known."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from common import csv_files
from tests.contract.driver import summary
from tests.tensorflow_vnet.scans import save

NAMES = [f"patient{number}_visit{visit}" for number in range(4) for visit in (1, 2)]


def draw(small_lesions, *, false_positive=False):
    """Return a mask with one lesion of 64 voxels, and some of a single voxel."""
    mask = np.zeros((12, 12, 12), np.uint8)
    mask[:4, :4, :4] = 1
    mask[8, 0 : 2 * small_lesions : 2, 8] = 1
    mask[11, 11, 11] = false_positive
    return mask


@pytest.fixture
def score(run, tmp_path):
    """Draws the folders masks, good and poor, and scores one of them into runs/."""
    for item, name in enumerate(NAMES):
        save(tmp_path / "masks" / f"{name}.nii", draw(1 + item // 2))
        save(tmp_path / "good" / f"{name}.nii", draw(1 + item // 2))
        save(tmp_path / "poor" / f"{name}.nii", draw(1, false_positive=item < 2))

    def score(folder, flags="--labels lesion"):
        return run(f"eval --predictions {folder} --masks masks --out runs/{folder} {flags}")

    return score


def test_lesions_show_what_dice_hides(score):
    text = score("poor")
    result = summary(Path("runs/poor"))
    estimates = result["intervals"]
    assert result["metrics"]["mean_dice"] == pytest.approx(estimates["mean_dice"]["mean"])
    assert result["metrics"]["mean_dice"] > 0.98
    assert "16 of 28 lesions are detected in 8 scans, and 2 of 18 predicted ones are false" in text
    names = ("lesion_recall", "lesion_precision", "false_positives_per_scan")
    means = [estimates[f"{name}.lesion"]["mean"] for name in names]
    assert means == pytest.approx([16 / 28, 16 / 18, 2 / 8])
    # One patient of four has them. Three draws of that one have a chance of 4.7%, and four 0.4%.
    assert estimates["false_positives_per_scan.lesion"]["interval"] == [0, 0.75]
    assert "0.0000 to 0.7500" in Path("runs/poor/report.html").read_text()


def test_group_by_names_the_patients_and_all_cases_are_scored(score):
    score("poor", "--group-by visit.")
    estimate = summary(Path("runs/poor"))["intervals"]["mean_dice"]
    assert (estimate["cases"], estimate["patients"]) == (8, 2)


def test_a_missing_or_unreadable_prediction_is_a_miss(score):
    Path("good", f"{NAMES[0]}.nii").unlink()
    Path("good", f"{NAMES[1]}.nii").write_text("cut short")
    assert "no prediction for 2 of 8" in score("good", "--labels lesion --skip-bad-files")
    result = summary(Path("runs/good"))
    assert (result["examples"], result["metrics"]["mean_dice"]) == (8, 0.75)
    assert result["lesions"]["lesion"]["detected"] == 24


def test_a_label_that_no_prediction_has_is_named(score):
    save(Path("masks", f"{NAMES[0]}.nii"), 2 * draw(1))
    text = score("good", "--labels lesion,cyst")
    assert "Warning: cyst is never found" in text and "lesion is never" not in text


def test_compare_pairs_the_cases_also_of_an_earlier_release(run, score):
    score("good")
    score("poor")

    def compare():
        lines = run("compare runs/good runs/poor").partition("case by case")[2].splitlines()
        return {line.split()[0]: line.split()[1:] for line in lines if line}

    rows = compare()
    assert " ".join(rows["false_positives_per_scan.lesion"]) == "+0.2500 +0.0000 to +0.7500 8 4"
    assert rows["lesion_recall.lesion"][0] == f"{16 / 28 - 1:+.4f}"
    assert float(rows["mean_dice"][3]) < 0
    assert rows["mean_dice"][0] in Path("comparison.html").read_text()

    for path in Path("runs").glob("*/cases.csv"):  # it had only the first seven columns
        header, *body = (row[:7] for row in csv_files.read(path))
        path.write_bytes(csv_files.encode(header, body[:: -1 if "poor" in str(path) else 1]))
    earlier = compare()
    assert earlier["mean_dice"] == rows["mean_dice"] and "lesion_recall.lesion" not in earlier


def test_other_true_masks_and_a_stale_table_are_not_paired(run, score):
    score("good")
    shutil.copy(f"masks/{NAMES[7]}.nii", f"masks/{NAMES[0]}.nii")
    score("poor")
    assert "the true masks of 1 cases differ" in run("compare runs/good runs/poor")
    shutil.copy("runs/good/cases.csv", "runs/poor")
    assert "other scores than its summary" in run("compare runs/good runs/poor")
