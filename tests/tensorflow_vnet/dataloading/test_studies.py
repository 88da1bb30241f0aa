"""The series of a DICOM study as the channels of one scan, in training and in prediction."""

import numpy as np
import pydicom
import pytest

from common.errors import UsageError
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import cases, discovery, layouts
from tensorflow_vnet.deploy import segmenter
from tensorflow_vnet.imaging import grid, sequences
from tensorflow_vnet.imaging.files import dicom_rtstruct, dicom_seg, masks, reading, search
from tensorflow_vnet.imaging.sequences import Channel, Description
from tests.tensorflow_vnet.dicom_files import STEPS, box, write_rtstruct, write_series
from tests.tensorflow_vnet.scans import save

SHAPE = (8, 6, 4)
GLAND = {"gland": box((2, 2, 1), (6, 4, 3))}


@pytest.mark.parametrize(
    ("kind", "texts"),
    [
        ("FLAIR", "Ax T2 FLAIR;t2_tirm_tra_dark-fluid;3D_Brain_VIEW_FLAIR;FLAIR post;t2f"),
        ("T1", "t1_mprage_sag;Ax T1 FLAIR;sT1W_3D_TFE;T1 pre contrast;T1 w/o contrast;t1n"),
        ("T1c", "Ax T1 +C;t1_se_tra_KM;AX T1 POST;T1Gd;t1ce;T1c;MPRAGE+C;T1 FLAIR Gd"),
        ("T1", "t1 ohne KM;T1 sans gado;T1 post-op;AX T1 POST FOSSA;T1 pregad;T1FS"),
        ("T1c", "T1 POSTGAD;T1 +C pre-op;T1 post wo FS;T1 Gadovist;T1FS+C"),
        ("MRI", "t2_haste_localizer;T1 survey"),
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
    channels = sequences.parse_channels(network)
    return discovery.complete_task(layouts.read(config, network_channels=channels))


@pytest.mark.parametrize(
    ("study", "drawn_on", "modality", "network", "names", "values"),
    [
        (BRAIN, "c", "FLAIR,T1c", (), "FLAIR,T1c", [3, 2]),
        (BRAIN, "c", "t1ce,T1,flair", (), "t1ce,T1,flair", [2, 1, 3]),
        (BRAIN, "a", "FLAIR=smith,T1c", (), "FLAIR,T1c", [3, 2]),
        (BRAIN, "b", None, ("FLAIR", "T1c"), "FLAIR,T1c", [3, 2]),
        (BRAIN, "b", None, ("FLAIR=tirm", "T1c"), "FLAIR,T1c", [3, 2]),
        (PET_CT, "pet", None, ("CT=b70", "PET"), "CT,PET", [1, 4]),
        (PET_CT, "raw", "CT=b30,PET", (), "CT,PET", [2, 4]),
        (PET_CT, "raw", "PET", (), "PET", [3]),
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
    scans, _, errors = search.find_scans([tmp_path], [Channel("T1")])
    assert list(scans) == [tmp_path / "p1/a"]
    assert [error.path for error in errors] == [tmp_path / "p2/b"]


def test_the_ids_in_a_bids_name_are_no_description():
    assert Description.of_file("sub-01_ses-post_T1w").kind == "T1"
    assert Description.of_file("sub-01_ce-gad_T1w").kind == "T1c"
    assert Description.of_file("t1_post_sub").kind == ""


def describe(text, **fields):
    return {"SeriesDescription": text, **fields}


UNCORRECTED = describe("PET", modality="PT", CorrectedImage=["DECY"])
DERIVED = {"ImageType": ["DERIVED", "PRIMARY"]}


@pytest.mark.parametrize(
    ("study", "modality", "expected"),
    [
        ({"a": UNCORRECTED, "b": PET_CT["pet"]}, "PET", "b"),
        ({"a": UNCORRECTED}, "PET=pet", "a"),
        ({"a": UNCORRECTED}, "PET", "none of the series is PET"),
        ({"a": UNCORRECTED, "b": PET_CT["soft"]}, "CT,PET", "none of the series is PET"),
        ({"a": describe("WB NAC", modality="PT")}, "PET", "none of the series is PET"),
        ({"a": describe("AAHead_Scout"), "b": describe("t2_tse", **DERIVED)}, "MRI", "b"),
        ({"a": describe("t2_tse"), "b": describe("ADC", **DERIVED)}, "MRI", "2 series could be"),
        ({"a": BRAIN["a"]}, "T1c", "none of the series is T1c"),
        ({"a": BRAIN["a"]}, "FLAIR", "none of the series is FLAIR"),
        ({"a": BRAIN["b"]}, "T1", "a"),
        ({"a": describe("Ax FRFSE")}, "T2", "a"),
    ],
)
def test_no_other_kind_of_series_stands_in_for_a_channel(tmp_path, study, modality, expected):
    write_study(tmp_path, 1, study)
    scans, _, errors = search.find_scans([tmp_path], sequences.parse_channels(modality.split(",")))
    if expected in study:
        assert list(scans) == [tmp_path / "p1" / expected] and not errors
    else:
        assert not scans and expected in str(errors[0])


def test_series_that_are_named_one_by_one_are_all_segmented(archive, monkeypatch):
    monkeypatch.chdir(archive / "p1")
    lung = archive / "p1/lung"
    soft = archive / "p1/soft"
    for places in ([lung, soft], [lung.relative_to(lung.parent), next(soft.iterdir())]):
        scans, _, errors = search.find_scans(places, [Channel("CT")])
        assert list(scans) == [lung, soft] and not errors
    assert list(search.find_scans([archive / "p1/a"], [Channel("FLAIR")])[0]) == [archive / "p1/a"]


def test_a_series_folder_stands_for_that_series_whatever_else_it_holds(tmp_path):
    write_series(tmp_path, np.full(SHAPE, 7))
    save(tmp_path / "converted.nii.gz", np.ones(SHAPE, np.uint8))
    assert segmenter._locate_scan(tmp_path, [Channel("MRI")]).read().voxels.max() == 7


def test_patients_without_ids_are_not_taken_for_one(tmp_path):
    write_series(tmp_path / "a", np.ones(SHAPE), "", **BRAIN["a"])
    write_series(tmp_path / "b", np.ones(SHAPE), "", **BRAIN["b"])
    _, _, errors = search.find_scans([tmp_path], [Channel("T1")])
    assert [error.path for error in errors] == [tmp_path / "b"]


@pytest.mark.parametrize(("drawn", "name"), [(BRAIN["b"], "T1"), (describe("Ax FRFSE"), "T2")])
def test_a_drawn_series_is_not_swapped_for_one_with_a_clearer_name(tmp_path, drawn, name):
    headers = write_study(tmp_path, 1, {"drawn": drawn, "other": describe(name)})
    write_rtstruct(tmp_path / "rt", headers["drawn"], GLAND)
    with pytest.raises(UsageError, match=f"2 series could be {name}"):
        read_task(tmp_path, name)
    (case,) = read_task(tmp_path, name, structure_rules="basic").cases  # eval of an earlier run
    assert case.image.name == "drawn"


def test_a_drawn_study_without_the_sequence_is_not_just_left_out(tmp_path):
    for patient, series in enumerate((BRAIN["a"], BRAIN["b"], PET_CT["pet"])):
        header = write_study(tmp_path, patient, {"scan": series})["scan"]
        write_rtstruct(tmp_path / f"rt{patient}", header, GLAND)
    with pytest.raises(UsageError, match=r"p0/scan: .*none of the series is T1c"):
        read_task(tmp_path, "T1c")
    assert [case.name for case in read_task(tmp_path, "PET").cases] == ["p2/scan"]


def test_words_that_fit_several_patients_are_stored_and_choose_again(tmp_path):
    for patient, text in enumerate(("Venous B30", "Venous B30", "Smith")):
        study = PET_CT | {"soft": describe(text, modality="CT")}
        write_rtstruct(tmp_path / f"{patient}", write_study(tmp_path, patient, study)["pet"], GLAND)
    task = read_task(tmp_path, "CT=b30|smith,PET")
    assert task.channel_words == {"CT": ["b30"], "PET": []}
    stored = {"modalities": task.modalities, "channel_words": task.channel_words}
    scans, _, _ = search.find_scans([tmp_path / "p0"], sequences.restore_channels(stored))
    assert list(scans) == [tmp_path / "p0/soft"]

    files = [tmp_path / "converted" / name for name in ("ct.nii.gz", "pet.nii.gz")]
    for file in files:
        save(file, np.ones(SHAPE, np.uint8))
    assert list(search.find_scans(files, sequences.restore_channels(stored))[0]) == files[:1]


@pytest.mark.parametrize("writer", [dicom_rtstruct, dicom_seg])
def test_contours_of_the_second_channel_go_back_onto_the_first(tmp_path, writer):
    coarse = {"modality": "PT", "PixelSpacing": [2 * STEPS[1], STEPS[0]]}
    headers = write_study(tmp_path, 1, {"ct": {"modality": "CT"}, "pet": coarse})
    write_rtstruct(tmp_path / "drawn", headers["pet"], {"lesion": box((1, 1, 1), (3, 4, 3))})
    task = read_task(tmp_path, "CT,PET")
    scan, truth = cases.read_case(task, task.cases[0])
    path = tmp_path / "prediction.dcm"
    path.write_bytes(writer.encode(truth, task.labels, scan))

    uids = {one.value for one in pydicom.dcmread(path).iterall() if one.VR == "UI"}
    for name, header in headers.items():
        for uid in (header.SeriesInstanceUID, header.SOPInstanceUID):
            assert (uid in uids) == (name == "ct")
    mask, _ = masks.read([path], scan, task.labels)
    assert truth.codes.any()
    np.testing.assert_array_equal(mask.codes, truth.codes)
    assert read_task(tmp_path, "CT,PET").cases == task.cases  # it is no truth yet


def test_a_long_series_keeps_all_its_slices(tmp_path):
    write_series(tmp_path, np.ones((2, 2, 103)))
    assert reading.Source(tmp_path).read().shape == (2, 2, 103)
