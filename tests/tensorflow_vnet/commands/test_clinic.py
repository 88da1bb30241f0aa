"""From DICOM with contours to masks, volumes and DICOM again, with and without TensorFlow."""

import csv
import json
import os
import shutil
import subprocess
import sys
import tomllib

import nibabel
import numpy as np
import pydicom
import pytest

from common.errors import UsageError
from tensorflow_vnet import FOLDER, Segmenter, cli
from tests.contract.driver import ROOT, summary
from tests.devices import DEVICE
from tests.tensorflow_vnet.dicom_files import write_clinic, write_series


def rows(path):
    with path.open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


@pytest.fixture(scope="module")
def clinic(tmp_path_factory):
    root = tmp_path_factory.mktemp("clinic")
    line = (
        f"train --recipe auto --data {write_clinic(root / 'dicom')} --out {root}/run --budget 0.06"
    )
    line += " --bfloat16 false"  # as predict computes on scans this small
    assert (
        cli.main(f"{line} --widths 8 16 --base-lr 0.02 --bn-decay 0.8 --device {DEVICE}".split())
        == 0
    )
    return root


def test_nested_contours_are_learned_and_their_masks_score_the_same(run, clinic, tmp_path):
    assert min(summary(clinic / "run")["metrics"]["dice"].values()) > 0.85
    run(f"predict {clinic}/dicom --checkpoint {clinic}/run --dicom-seg --dicom-rtstruct --out p")
    run(f"eval --predictions p --data {clinic}/dicom --out scored")
    scored = rows(tmp_path / "scored" / "cases.csv")
    dice = {(row["case"], row["label"]): row["dice"] for row in scored}
    assert all(dice[r["case"], r["label"]] == r["dice"] for r in rows(clinic / "run/cases.csv"))
    undrawn = [row for row in scored if not row["dice"]]
    assert [row["case"] for row in undrawn] == ["scan 0", "scan 4", "scan 8"]
    assert min(float(row["predicted_ml"]) for row in undrawn) > 0.1  # of 0.19
    volumes = {
        (r["case"], r["label"]): float(r["volume_ml"]) for r in rows(tmp_path / "p/volumes.csv")
    }
    assert volumes == pytest.approx(
        {(r["case"], r["label"]): float(r["predicted_ml"]) for r in scored}, rel=1e-4
    )
    for kind in ("seg", "rtstruct"):
        (tmp_path / kind).mkdir()
        for number, file in enumerate(tmp_path.glob(f"p/*.{kind}.dcm")):
            file.rename(tmp_path / kind / str(number))
        run(f"eval --predictions {kind} --data {clinic}/dicom --out of-{kind}")
        assert rows(tmp_path / f"of-{kind}" / "cases.csv") == scored


def test_corrected_contours_are_never_replaced(run, clinic, tmp_path):
    series = clinic / "dicom" / "scan 1"
    path = tmp_path / "predictions" / "scan 1.rtstruct.dcm"
    Segmenter(clinic / "run").predict(series).save(path)
    contours = pydicom.dcmread(path)
    del contours.ROIContourSequence[0].ContourSequence[0]
    contours.save_as(path)
    line = f"predict '{series}' --checkpoint {clinic}/run --dicom-rtstruct"
    assert "may hold your work" in run(line, status=2)
    assert pydicom.dcmread(path) == contours


@pytest.mark.slow
def test_whole_scans_train_on_regions_too(run, clinic, tiny, tmp_path):
    schedule = "--epochs 30 --eval-interval 30 --train-split 0.6"
    run(f"train --data {clinic}/dicom {tiny} {schedule} --out o")
    assert min(summary(tmp_path / "o")["metrics"]["dice"].values()) > 0.7


def test_the_most_doubtful_scan_comes_first_and_names_stay_text(run, clinic, tmp_path):
    shutil.copytree(clinic / "dicom" / "scan 1", tmp_path / "in" / "clear")
    noise = np.random.default_rng(0).normal(300, 99, (16, 16, 16))
    write_series(tmp_path / "in" / "=<b>noise", noise)
    line = f"predict in --checkpoint {clinic}/run"
    run(line)
    table = rows(tmp_path / "predictions/volumes.csv")
    page = (tmp_path / "predictions/review.html").read_text()
    assert [row["case"] for row in table] == ["'=<b>noise"] * 2 + ["clear"] * 2
    assert float(table[0]["case_doubt"]) > 2 * float(table[-1]["case_doubt"])
    assert page.index("=&lt;b&gt;noise") < page.index("clear") and page.count("<img") == 2
    (tmp_path / "predictions/volumes.csv").write_text("the user's own")
    assert "may hold your work" in run(line, status=2)


def test_a_segmenter_takes_files_arrays_and_series(run, clinic, trained, task_folder, tmp_path):
    segmenter, path = Segmenter(trained), task_folder / "imagesTs" / "sample_014.nii.gz"
    assert "none of the scans is one" in run(
        f"predict {path} --checkpoint {trained} --dicom-seg", status=2
    )
    run(f"predict {path} --checkpoint {trained}")
    expected, found = nibabel.load(tmp_path / "predictions" / path.name), segmenter.predict(path)
    assert (found.mask == expected.get_fdata()).mean() > 0.999
    assert found.volumes_ml["ball"] == pytest.approx((found.mask == 1).sum() * 1.25 / 1000)
    turned = nibabel.load(path).as_reoriented(nibabel.orientations.axcodes2ornt("SLP"))
    segmenter.predict(turned.get_fdata(), turned.affine).save(tmp_path / "turned.nii")
    back = nibabel.as_closest_canonical(nibabel.load(tmp_path / "turned.nii"))
    np.testing.assert_array_equal(back.get_fdata(), found.mask)
    for call, cause in (
        (lambda: segmenter.predict(turned.get_fdata()), "with its affine"),
        (lambda: segmenter.predict(tmp_path / "gone.nii"), r"^(?!.*--skip).*gone\.nii"),
        (lambda: found.save(shutil.copy(path, tmp_path / "scan.nii.gz")), "may hold your work"),
        (lambda: found.save(tmp_path / "mask.dcm"), "refers to a series"),
    ):
        with pytest.raises(UsageError, match=cause):
            call()
    blank = segmenter.predict(np.ones(turned.shape), turned.affine)
    assert blank.doubt > 0.9 > 3 * found.doubt
    nested = Segmenter([clinic / "run/export"]).predict(clinic / "dicom" / "scan 1")
    assert nested.structure("gland").sum() > (nested.mask == 1).sum() + 100


def test_a_corrected_mask_is_never_replaced(run, trained, task_folder, tmp_path):
    scan = task_folder / "imagesTs" / "sample_014.nii.gz"
    line = f"predict {scan} --checkpoint {trained}"
    run(line)
    path = tmp_path / "predictions" / scan.name
    segmentation = Segmenter(trained).predict(scan)
    segmentation.save(path)
    image = nibabel.load(path)
    nibabel.save(nibabel.Nifti1Image(np.ones(image.shape, np.uint8), None, image.header), path)
    corrected = path.read_bytes()
    assert "may hold your work" in run(line, status=2)
    with pytest.raises(UsageError, match="may hold your work"):
        segmentation.save(path)
    assert path.read_bytes() == corrected


def test_reprise_predict_finds_the_app_and_needs_no_tensorflow(clinic, tmp_path):
    registered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["entry-points"]
    (about := tmp_path / "site" / "reprise-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: reprise\n")
    lines = [f"{name} = {target}" for name, target in registered["reprise.predict"].items()]
    (about / "entry_points.txt").write_text("\n".join(["[reprise.predict]", *lines]))
    absent = json.dumps(dict.fromkeys(["tensorflow", "matplotlib", "onnx", "pooch", "psutil"], 0))
    program = f"import sys; sys.modules.update(dict.fromkeys({absent}))"
    program += "; from common.deploy.predict import main; sys.exit(main())"
    words = [clinic / "dicom" / "scan 1", "--checkpoint", clinic / "run"]
    words += ["--dicom-seg", "--dicom-rtstruct"]
    env = os.environ | {"PYTHONPATH": f"{ROOT}:{about.parent}"}
    subprocess.run([sys.executable, "-c", program, *words], cwd=tmp_path, env=env, check=True)
    assert sorted(path.name for path in tmp_path.glob("predictions/[!.]*")) == [
        "review.html",
        *(f"scan 1.{suffix}" for suffix in ("nii.gz", "rtstruct.dcm", "seg.dcm", "seg.nrrd")),
        "volumes.csv",
    ]


def test_the_readmes_example_runs(trained, task_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained / "export", "runs/auto/export")
    shutil.copy(task_folder / "imagesTs" / "sample_014.nii.gz", "scan.nii.gz")
    exec((FOLDER / "README.md").read_text().split("```python")[1].split("```")[0], {})
    assert np.unique(nibabel.load("mask.nii.gz").get_fdata()).tolist() == [0, 1, 2]
