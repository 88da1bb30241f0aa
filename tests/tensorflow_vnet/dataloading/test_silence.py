"""A program that imports this app keeps its own warnings and logging."""

import subprocess
import sys
import warnings
from pathlib import Path

import nibabel
import numpy as np
import pydicom
import pytest
import SimpleITK

from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.imaging.files import dicom, volumes
from tests.tensorflow_vnet.dicom_files import box, write_rtstruct, write_series

HOST = """
import logging, warnings
import nibabel, pydicom, requests, scipy.ndimage, SimpleITK  # some add filters of their own

def state():
    levels = [logging.getLogger(name).level for name in ("", "nibabel.global", "pydicom")]
    shows_itk = SimpleITK.ProcessObject.GetGlobalWarningDisplay()
    return list(warnings.filters), levels, list(logging.root.handlers), shows_itk

before = state()
from tensorflow_vnet import Segmenter
assert state() == before, (before, state())
"""


def test_importing_the_segmenter_changes_no_filter_and_no_level():
    subprocess.run([sys.executable, "-c", HOST], cwd=Path(__file__).parents[3], check=True)


def test_pydicom_is_quiet_for_us_and_warns_the_host(tmp_path, caplog):
    too_long = "p" * 70
    with warnings.catch_warnings(action="ignore"):
        series = write_series(tmp_path / "scan", np.ones((9, 7, 5)), patient=too_long)
        path = write_rtstruct(tmp_path / "rs.dcm", series, {too_long: box((1, 2, 1), (6, 5, 3))})
    caplog.clear()
    with warnings.catch_warnings(record=True, action="always") as remarks:
        task = discovery.complete_task(layouts.read(Config(data=tmp_path)))
        assert cases.read_case(task, task.cases[0])[1].count_voxels_by_label()[1] == 30
        assert dicom.read_patient_id(tmp_path / "scan") == too_long
    assert not remarks and not caplog.records
    assert SimpleITK.ProcessObject.GetGlobalWarningDisplay()
    with pytest.warns(UserWarning, match="exceeds"):
        assert pydicom.dcmread(path).StructureSetROISequence[0].ROIName == too_long
    assert caplog.records


def test_nibabel_is_quiet_for_us_and_logs_for_the_host(tmp_path, caplog):
    path = tmp_path / "scan.nii"
    content = nibabel.Nifti1Image(np.ones((3, 3, 3), np.uint8), np.eye(4)).to_bytes()
    negative_size = np.float32(-1).tobytes()
    path.write_bytes(content[:80] + negative_size + content[84:])  # pixdim[1]
    assert volumes.read(path).shape == (3, 3, 3)
    assert not caplog.records
    nibabel.load(path)
    assert "pixdim" in caplog.text
