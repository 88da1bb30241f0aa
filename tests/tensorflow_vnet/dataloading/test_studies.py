"""The series of a DICOM study as the channels of one scan, in training and in prediction."""

import numpy as np
import pydicom
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.imaging import grid, sequences
from tensorflow_vnet.imaging.files import reading, search
from tensorflow_vnet.imaging.sequences import Description
from tests.tensorflow_vnet.dicom_files import STEPS, box, write_rtstruct, write_series

SHAPE = (8, 6, 4)
GLAND = {"gland": box((2, 2, 1), (6, 4, 3))}


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("FLAIR", "Ax T2 FLAIR;t2_tirm_tra_dark-fluid;3D_Brain_VIEW_FLAIR;FLAIR post;t2f"),
        ("T1", "t1_mprage_sag;Ax T1 FLAIR;sT1W_3D_TFE;T1 pre contrast;T1 w/o contrast;t1n"),
        ("T1c", "Ax T1 +C;t1_se_tra_KM;AX T1 POST;T1Gd;t1ce;T1c;MPRAGE+C;T1 FLAIR Gd"),
        ("T2", "t2_tse_tra;T2W_TSE"),
        ("ADC", "ep2d_diff_tra_ADC;Apparent Diffusion Coefficient (mm2/s)"),
        ("MRI", "T2*;t2_star;T1 map;t1_vibe_post_SUB;T10;cine;posterior fossa;T1 T2"),
    ],
)
def test_a_sequence_is_known_by_its_usual_descriptions(kind, texts):
    for text in texts.split(";"):
        assert Description.of_series(text, "MRI", has_contrast_agent=False).kind == kind, text
        assert Description.of_series(text, "CT", has_contrast_agent=True).kind == "CT"


def write_study(root, patient, series, study=1):
    """`series` maps folders to fields. Each series' voxels are its place in that list, from 1."""
    shared = {"StudyInstanceUID": f"1.{patient}.{study}"}
    shared["FrameOfReferenceUID"] = f"2.{patient}.{study}"
    return {
        name: write_series(
            root / f"p{patient}" / name, np.full(SHAPE, value), f"id{patient}", **shared | fields
        )
        for value, (name, fields) in enumerate(series.items(), start=1)
    }


BRAIN = {
    "a": {"SeriesDescription": "t1_mprage"},
    "b": {"SeriesDescription": "t1_mprage", "ContrastBolusAgent": "Dotarem"},
    "c": {"SeriesDescription": "t2_flair Smith"},
    "d": {"SeriesDescription": "t2_flair_MPR", "ImageType": ["DERIVED", "SECONDARY"]},
}
PET_CT = {
    "lung": {"modality": "CT", "SeriesDescription": "Lung B70"},
    "soft": {"modality": "CT", "SeriesDescription": "Venous B30"},
    "raw": {"modality": "PT", "SeriesDescription": "WB NAC", "CorrectedImage": ["DECY"]},
    "pet": {"modality": "PT", "SeriesDescription": "WB", "CorrectedImage": ["DECY", "ATTN"]},
}


def read_task(root, modality=None, network=(), **settings):
    config = Config(data=root, modality=modality, **settings)
    return discovery.complete_task(layouts.read(config, network_channels=network))


@pytest.mark.parametrize(
    ("study", "drawn_on", "modality", "network", "names", "values"),
    [
        (BRAIN, "c", "FLAIR,T1c", (), "FLAIR,T1c", [3, 2]),
        (BRAIN, "c", "t1ce,T1,flair", (), "t1ce,T1,flair", [2, 1, 3]),
        (BRAIN, "a", "FLAIR=smith,T1c", (), "FLAIR,T1c", [3, 2]),
        (BRAIN, "b", None, ("FLAIR", "T1c"), "FLAIR,T1c", [3, 2]),
        (BRAIN, "b", "FLAIR", (), "FLAIR", [3]),
        (BRAIN, "c", None, (), "FLAIR", [3]),
        (BRAIN, "c", "cine", (), "cine", [3]),
        (PET_CT, "soft", "CT,PET", (), "CT,PET", [2, 4]),
        (PET_CT, "pet", "venous,PT", (), "venous (CT),PT", [2, 4]),
    ],
)
def test_series_become_channels(tmp_path, study, drawn_on, modality, network, names, values):
    write_rtstruct(tmp_path / "rt", write_study(tmp_path, 1, study)[drawn_on], GLAND)
    task = read_task(tmp_path, modality, network)
    (case,) = task.cases
    scan, mask = cases.read_case(task, case)
    assert task.modalities == names.split(",")
    assert scan.voxels[0, 0, 0].tolist() == values
    assert mask.count_voxels_by_label()[1] == 16


def test_structures_of_a_coarser_channel_are_resampled_and_the_first_channel_wins(tmp_path):
    coarse = {"modality": "PT", "PixelSpacing": [2 * STEPS[1], STEPS[0]]}
    headers = write_study(tmp_path, 1, {"ct": {"modality": "CT"}, "pet": coarse})
    write_rtstruct(tmp_path / "organs", headers["ct"], GLAND)
    drawn = {"Gland": box((0, 0, 0), (1, 1, 1)), "lesion": box((0, 0, 3), (2, 3, 4))}
    write_rtstruct(tmp_path / "targets", headers["pet"], drawn)
    task = read_task(tmp_path, "CT,PET", labels="gland,lesion")
    scan, mask = cases.read_case(task, task.cases[0])
    expected = np.zeros(SHAPE)
    expected[2:6, 2:4, 1:3] = 1
    expected[:2, :4, 3] = 2  # rows 0 and 1 of the PET lie at rows 0 and 2 of the CT
    np.testing.assert_array_equal(scan.as_stored(mask.codes), expected)

    before = cases.add_digests(task).cases[0].digest
    file = task.cases[0].later_series[0][0]
    file.write_bytes(file.read_bytes() + b"\0\0")
    assert cases.add_digests(task).cases[0].digest != before


def test_a_study_with_no_or_two_series_for_a_channel_is_refused(tmp_path):
    write_rtstruct(tmp_path / "1", write_study(tmp_path, 1, PET_CT)["pet"], GLAND)
    with pytest.raises(UsageError, match=r"2 series could be CT.*Lung B70.*CT=WORDS in --modality"):
        read_task(tmp_path, "CT,PET")
    write_rtstruct(tmp_path / "2", write_study(tmp_path, 2, {"pet": PET_CT["pet"]})["pet"], GLAND)
    with pytest.raises(UsageError, match="none of the series is CT"):
        read_task(tmp_path, "CT=b30,PET")
    assert len(read_task(tmp_path, "CT=b30,PET", skip_bad_files=True).cases) == 1


def test_pet_gives_the_same_input_in_any_unit_and_with_a_slope_for_each_slice(tmp_path):
    activity = np.random.default_rng(0).integers(1, 50, SHAPE) * 12
    write_series(tmp_path / "suv", activity, modality="PT", RescaleSlope=0.001, RescaleIntercept=0)
    write_series(tmp_path / "becquerel", activity // np.arange(1, 5), modality="PT")
    for file in (tmp_path / "becquerel").iterdir():
        image = pydicom.dcmread(file)
        image.RescaleSlope = 700.5 * round((image.ImagePositionPatient[2] - 20) / STEPS[2] + 1)
        image.RescaleIntercept = 0
        image.save_as(file)
    inputs = []
    for name in ("suv", "becquerel"):
        scan = reading.read_scan(reading.Source(tmp_path / name), ["PET"])
        inputs.append(grid.fit_scan_to_grid(Config(), scan.voxels, ["PET"]))
    np.testing.assert_allclose(*inputs, atol=1e-4)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    root = tmp_path_factory.mktemp("archive")
    write_study(root, 1, BRAIN)
    write_study(root, 1, PET_CT, study=2)
    return root


@pytest.mark.parametrize(
    ("modality", "expected"),
    [
        ("FLAIR,T1c", {"c": [3, 2]}),
        ("PET,CT=b70", {"pet": [4, 1]}),
        ("T1", {"a": [1]}),
        ("PET", {"pet": [4]}),
        ("CT=*", {"lung": [1], "soft": [2]}),
        ("CT", "2 series could be CT"),
        ("MRI", "3 series could be MRI"),
        ("FLAIR,ADC", "none of the series is ADC"),
        ("T2=tse", "none of the series is T2"),
    ],
)
def test_a_patients_other_series_are_no_scans(archive, modality, expected):
    channels = sequences.parse_channels(modality.split(","))
    scans, notes, errors = search.find_scans([archive], channels)
    if isinstance(expected, str):
        assert not scans and expected in str(errors[0]) and "--modality" in str(errors[0])
        return
    values = {
        place.name: reading.read_scan(source, source.channel_names).voxels[0, 0, 0].tolist()
        for place, source in scans.items()
    }
    assert values == expected and not errors and "get no mask" in notes[-1]


def test_a_patient_who_lacks_the_sequence_is_an_error_and_one_of_another_modality_is_not(tmp_path):
    write_study(tmp_path, 1, {"a": BRAIN["a"]})
    write_study(tmp_path, 2, {"b": BRAIN["b"]})
    write_study(tmp_path, 3, {"pet": PET_CT["pet"]})
    scans, _, errors = search.find_scans([tmp_path], [sequences.Channel("T1")])
    assert list(scans) == [tmp_path / "p1/a"]
    assert [error.path for error in errors] == [tmp_path / "p2/b"]
