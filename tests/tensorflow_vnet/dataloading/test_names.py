"""Names as people type them: the guess, the file of names, and versions of a structure set."""

import json
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image

from common.errors import UsageError
from common.manifests import Manifest
from common.run import resuming
from tensorflow_vnet import upgrade
from tensorflow_vnet.commands import check_data
from tensorflow_vnet.config import Config
from tensorflow_vnet.dataloading import (
    cases,
    discovery,
    image_tasks,
    layouts,
    names_file,
    spellings,
)
from tensorflow_vnet.dataloading.task import parse_labels
from tensorflow_vnet.imaging import lookalikes
from tensorflow_vnet.imaging.labels import NO_LABELS
from tests.tensorflow_vnet.dicom_files import box, write_rtstruct, write_series
from tests.tensorflow_vnet.scans import labels_of, save

SCAN = np.random.default_rng(0).integers(0, 900, (8, 8, 4)).astype(np.int16)
SMALL = box((0, 0, 0), (2, 2, 1))  # 4 voxels
LARGE = box((4, 4, 0), (7, 7, 2))  # 18 voxels
ALIKE = [
    "Parotid_L|Lt Parotid|L_Parotid|LeftParotid|LPAROTID|parotid gland (left)|Parotis li",
    "Parotid_R|Rt Parotid|RightParotid|rightparotid|RParotid|Glnd_Parotid_R",
    "SpinalCord|Cord|spinal cord",
    "Mandible|Bone_Mandible|Mandibel|mandible (1)",
    "Esophagus|Oesophagus|Esophgus",
    "OpticNrv_L|Lt Optic Nerve|Nerve_Optic_L",
    "Cavity_Oral|Oral Cavity",
    "GTV|GTV-1|gtv1",
    "PTV_7000|PTV70|PTV 70Gy|ptv_7000cGy",
    "rib_left_1|Rib1_L|Lt Rib 01",
    "SpinalCord_PRV05|Cord PRV5",
]
# No two of these are one structure, nor is any of them one of the above.
DIFFERENT = """
    Parotid, Parotid_L_sup, Parotid_L_PRV, Carotid_L, Parotid_L-PTV, Parotid_L_old, Lung, Lung_L,
    Lung_R, Lung_LUL, Lung_LLL, Lung_RUL, lung_upper_lobe_left, lung_lower_lobe_left, Lung-GTV,
    GTV_Lung, PTV-Rectum, Rectum-PTV, Rectum, Rectum_Wall, Lip_Upper, Lip_Lower, vertebrae,
    vertebrae_L1, vertebrae_L2, vertebrae_T1, vertebrae_T11, vertebrae_C1, L1, L5, T1, T, rib_left,
    rib_left_2, rib_left_11, rib_right_1, Rib, Rib 1, SpinalCanal, SpinalCord_PRV, SpinalCord_PRV03,
    Cord+5, Cord-5, Brain, Brainstem, Brainstem_PRV, GTV2, GTVp, GTVn, CTV, PTV_5600, CTV_7000,
    PTV_10mm, PTV_20mm, PTV_High, PTV_Low, Ileum, Ilium, Ureter, Urethra, Adductor, Abductor,
    Larynx, Pharynx,
    Bladder, Gallbladder, A_Carotid, V_Carotid, Segment_1, Segment, SegmentVI, SegmentIV,
    segmentvii, segmentviii, LN_Neck_II_L, LN_Neck_III_L, LN_Neck_IIA_L, kidneyl, kidneyr, kidney,
    Atrium_L, Atrium_R, Bone, Femur_Head_L, Femur_L, OpticChiasm, Musc_Constrict_S, Musc_Constrict_I
"""


def test_spellings_look_alike_and_other_structures_do_not():
    groups = [line.split("|") for line in ALIKE]
    for first, *others in groups:
        assert [name for name in others if not lookalikes.look_alike(first, name)] == []
    groups += [[name.strip()] for name in DIFFERENT.split(",")]
    joined = [
        (one, other)
        for number, group in enumerate(groups)
        for later in groups[number + 1 :]
        for one in group
        for other in later
        if lookalikes.look_alike(one, other) or lookalikes.look_alike(other, one)
    ]
    assert joined == []


@pytest.mark.parametrize(
    ("by_case", "expected"),
    [
        ([["Lung_L", "GTV"], ["Left Lung", "GTV-1"]], {"GTV": ["GTV-1"], "Lung_L": ["Left Lung"]}),
        ([["Lung_L"], ["Lung_R"]], {}),
        ([["Lung_L", "Left Lung"], ["Lung_L"]], {}),
        ([["PTV_6000"], ["PTV_7000"]], {"PTV": ["PTV_6000", "PTV_7000"]}),
        ([["PTV56", "PTV70"], ["PTV63"], ["PTV_7000"]], {"PTV70": ["PTV_7000"]}),
        ([["PTV_1"], ["PTV_2"]], {}),
    ],
)
def test_only_names_that_never_meet_are_unsettled(by_case, expected):
    occurrences = spellings.list_occurrences(by_case)
    assert spellings.find_unsettled(NO_LABELS, occurrences) == expected


def write_names(folder, text):
    path = folder / "my names.yaml"
    path.write_text(text)
    return path


def test_names_win_over_patterns_which_respect_words(tmp_path):
    text = 'PTV: PTV_*\nBoost: PTV_Boost, Sib\nLeft: ["*_L"]\nBackground: ["*_opt"]'
    synonyms = names_file.read(write_names(tmp_path, text)).synonyms
    expected = {"ptv70": "PTV", "PTV high": "PTV", "ptv boost": "Boost", "SIB": "Boost"}
    expected |= {"EyeL": "Left", "PTV_opt": "background", "Bowel": None, "zPTV": None}
    assert {name: synonyms.find_label(name) for name in expected} == expected
    with pytest.raises(UsageError, match="patterns of Left and of PTV"):
        synonyms.find_label("PTV_L")


def test_a_pattern_may_not_cross_sides(tmp_path):
    labels = names_file.read(write_names(tmp_path, "Parotid_L: Parotid*"))
    with pytest.raises(UsageError, match="Parotid_R to Parotid_L"):
        spellings.check_sides(labels, spellings.list_occurrences([["Parotid_L", "Parotid_R"]]))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a: [x]\nb: [X]", "stands for both a and b"),
        ("a: [b]\nb:", "stands for both a and b"),
        ("spinal cord:\nSpinalCord:", "two lines"),
        ("a: [*_L]", "quotes"),
        ("a: {b: c}", "needs a list"),
        ("a: [0]", "Values are from 1"),
        ("# nothing", "such as 'Parotid_L"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, text, cause):
    with pytest.raises(UsageError, match=cause):
        names_file.read(write_names(tmp_path, text))


def count_voxels(config, trained=NO_LABELS):
    task = discovery.complete_task(layouts.read(config, trained))
    masks = [cases.read_case(task, case)[1] for case in task.cases]
    return task, [mask.count_voxels_by_label()[1:].tolist() for mask in masks]


def write_planners(root, *names_by_case):
    for number, names in enumerate(names_by_case):
        series = write_series(root / f"p{number}", SCAN + number, f"p{number}")
        write_rtstruct(root / f"rt{number}", series, dict(zip(names, (SMALL, LARGE), strict=False)))
    return root


def test_doctor_writes_a_file_that_settles_the_names_and_replaces_none(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = write_planners(tmp_path / "data", ("Lung_L", "GTV"), ("Left Lung", "GTV-1"))
    config = Config(data=data)
    task = layouts.read(config)
    with pytest.raises(UsageError, match=r"Lung_L: \[Left Lung\]"):
        spellings.require_settled(config, task.labels, task.cases, "")
    assert "--names-file names.yaml" in check_data.check(config, None)[0]
    settled = Config(data=data, names_file=Path("names.yaml"))
    task, counts = count_voxels(settled)
    assert task.labels.names[1:] == ("GTV", "Lung_L") and counts == [[18, 4]] * 2
    assert "Read as Lung_L: Left Lung" in discovery.describe_labels(task)
    (other_problem,) = check_data.check(settled, None)
    assert "cannot be trained on" in other_problem  # the two scans are equal

    parted = "GTV: [GTV-1]\nLung_L:\nLeft Lung:\n"
    Path("names.yaml").write_text(parted)
    assert check_data.check(settled, None) == [other_problem]
    assert "names-2.yaml" in check_data.check(config, None)[0]
    assert Path("names.yaml").read_text() == parted


def test_a_label_that_is_asked_for_loses_no_case_to_another_spelling(tmp_path):
    data = write_planners(tmp_path, ("Parotid_L",), ("Lt Parotid",), ("Rt Parotid",))
    task = layouts.read(Config(data=data, labels="Parotid_L"))
    occurrences = spellings.read_occurrences(task.cases)
    assert spellings.propose(task.labels, occurrences) == {"Parotid_L": ["Lt Parotid"]}
    path = write_names(tmp_path, "Parotid_L:\nbackground: Lt Parotid")
    assert count_voxels(Config(data=data, names_file=path))[1] == [[4]]


def test_a_new_dose_is_asked_about_unless_it_meets_its_target(tmp_path):
    labels = names_file.read(write_names(tmp_path, "Target: [PTV_6000]"))
    apart = spellings.list_occurrences([["PTV_6000"], ["PTV54"]])
    assert spellings.find_unsettled(labels, apart) == {"Target": ["PTV54"]}
    together = spellings.list_occurrences([["PTV_6000", "PTV54"], ["PTV54"]])
    assert spellings.find_unsettled(labels, together) == {}


def test_a_network_takes_a_file_in_any_order_and_under_other_names(tmp_path):
    data = write_planners(tmp_path, ("Eye", "Lt Lung"))
    path = write_names(tmp_path, "Heart:\nLt Lung: [Lung_L]\nEye:")
    task, counts = count_voxels(Config(data=data, names_file=path), labels_of("eye", "Lung_L"))
    assert task.labels.names[1:] == ("eye", "Lung_L") and counts == [[4, 18]]


def test_files_of_organs_are_joined(tmp_path):
    save(tmp_path / "a" / "ct.nii", SCAN)
    for name, part in {"rib_1": SCAN < 100, "rib_2": SCAN > 800, "liver": SCAN > 0}.items():
        save(tmp_path / "a" / "segmentations" / f"{name}.nii", part.astype(np.uint8))
    config = Config(data=tmp_path, names_file=write_names(tmp_path, "ribs: rib_*"))
    assert count_voxels(config)[1] == [[(SCAN < 100).sum() + (SCAN > 800).sum()]]


def test_values_are_merged_by_number_or_by_their_listed_names(tmp_path):
    values = SCAN % 6
    save(tmp_path / "imagesTr" / "a_0000.nii", SCAN)
    save(tmp_path / "labelsTr" / "a.nii", values.astype(np.uint8))
    expected = [[(values == 1).sum(), np.isin(values, (3, 4)).sum()]]
    folders = {"images": tmp_path / "imagesTr", "masks": tmp_path / "labelsTr"}
    text = "kidney: [4, 3]\nliver: 1\nignore: 5\n"
    with pytest.raises(UsageError, match="holds 2"):
        count_voxels(Config(**folders, names_file=write_names(tmp_path, text)))
    path = write_names(tmp_path, text + "background: 2")
    task, counts = count_voxels(Config(**folders, names_file=path))
    assert task.labels.values == (0, 1, 3) and counts == expected
    np.testing.assert_array_equal(
        cases.read_case(task, task.cases[0])[1].is_unknown(1), values == 5
    )

    listed = {"liver": 1, "spleen": 2, "kidney_left": 3, "kidney_right": 4, "ignore": 5}
    (tmp_path / "dataset.json").write_text(json.dumps({"labels": listed}))
    path = write_names(tmp_path, "kidney: kidney_*\nliver:")
    task, counts = count_voxels(Config(data=tmp_path, names_file=path))
    assert (task.labels.values, task.labels.ignore, counts) == ((0, 1, 3), 5, expected)


@pytest.mark.parametrize(
    ("shades", "text"),
    [
        ([0, 1, 2, 255], "cell: [1, 2]\nbackground: 255"),
        ([(0, 0, 0), (255, 0, 0), (0, 255, 0), (0, 0, 255)], "cell: [1, 2]\nbackground: 3"),
    ],
)
def test_the_values_of_images_are_merged(tmp_path, shades, text):
    stripes = np.repeat(np.arange(4), 64).reshape(16, 16)
    for name, indices in {"a": stripes, "b": stripes // 3 * 3}.items():
        pictures = {"images": stripes, "masks": np.array(shades)[indices]}
        for folder, pixels in pictures.items():
            (tmp_path / folder).mkdir(exist_ok=True)
            Image.fromarray(pixels.astype(np.uint8)).save(tmp_path / folder / f"{name}.png")
    folders = {"images": tmp_path / "images", "masks": tmp_path / "masks"}
    config = Config(**folders, names_file=write_names(tmp_path, text))
    assert count_voxels(config)[1] == [[128], [0]]


def test_resuming_notices_other_entries_but_not_their_order(tmp_path):
    began = names_file.read(write_names(tmp_path, "a: [x, y]\nb:")).synonyms
    stored = json.loads(json.dumps({"app": "tensorflow_vnet", "synonyms": began.entries}))
    manifest = Manifest.read(stored, tmp_path)
    same = names_file.read(write_names(tmp_path, "# checked\na: Y, x\nb: []")).synonyms
    spellings.require_unchanged(same, manifest, tmp_path)
    moved = names_file.read(write_names(tmp_path, "a: [x]\nb: [y]")).synonyms
    with pytest.raises(UsageError, match="b has gained y; a has lost y"):
        spellings.require_unchanged(moved, manifest, tmp_path)


def test_resuming_notices_that_colours_have_changed_their_labels(tmp_path):
    began = parse_labels("#ff0000=a,#00ff00=b")
    stored = json.loads(json.dumps({"app": "tensorflow_vnet", **began.to_manifest()}))
    manifest = Manifest.read(stored, tmp_path)
    image_tasks.require_same_colours(began, manifest, tmp_path)
    swapped = parse_labels("#00ff00=a,#ff0000=b")
    with pytest.raises(UsageError, match="colours stood for other labels"):
        image_tasks.require_same_colours(swapped, manifest, tmp_path)


def test_doctor_writes_no_file_of_names_that_would_lose_the_colours(tmp_path):
    for folder in ("images", "masks"):
        (tmp_path / folder).mkdir()
        Image.new("RGB", (8, 8), "red").save(tmp_path / folder / "a.png")
    folders = {"images": tmp_path / "images", "masks": tmp_path / "masks"}
    config = Config(**folders, labels="#ff0000=road", names_file=tmp_path / "new.yaml")
    with pytest.raises(UsageError, match="holds no colours"):
        check_data.check(config, None)
    assert not config.names_file.exists()


def write_versions(root, *headers):
    """Write a series with a structure set for each header. Only the first draws the large box."""
    series = write_series(root / "series", SCAN)
    for number, header in enumerate(headers):
        drawn = {"Lt Lung": SMALL} if number else {"Lung_L": LARGE}
        path = write_rtstruct(root / f"rt{number}", series, drawn)
        dataset = pydicom.dcmread(path)
        dataset.update(header)
        dataset.save_as(path)
    return root


OLD = {"StructureSetDate": "20200101", "StructureSetTime": "0930"}
LATER = {"StructureSetDate": "20200101", "StructureSetTime": "093000.5"}
NEW = {"StructureSetDate": "20210101", "StructureSetTime": "0800"}
APPROVED = {"ApprovalStatus": "APPROVED"}


@pytest.mark.parametrize(
    ("headers", "reason"),
    [
        ((OLD | APPROVED, NEW), "the approved rt0"),
        ((NEW, OLD, OLD), "the latest rt0"),
        ((LATER, OLD), "the latest rt0"),
        ((LATER | APPROVED, OLD | APPROVED, NEW), "the latest approved rt0"),
    ],
)
def test_the_approved_or_else_the_latest_structure_set_is_used(tmp_path, headers, reason):
    data = write_versions(tmp_path, *headers)
    for labels in (None, "Lung_L"):
        task, counts = count_voxels(Config(data=data, labels=labels))
        assert counts == [[18]] and f"{reason} is used, and not rt1" in task.notes[-1]


def test_parts_of_a_label_in_a_file_each_are_no_versions(tmp_path):
    series = write_series(tmp_path / "series", SCAN)
    for name, contours in {"PTV56": SMALL, "PTV70": LARGE}.items():
        write_rtstruct(tmp_path / name, series, {name: contours})
    config = Config(data=tmp_path, names_file=write_names(tmp_path, "PTV: PTV_*"))
    assert count_voxels(config)[1] == [[22]]


def test_versions_that_nothing_orders_and_rejected_contours_are_left_out(tmp_path):
    with pytest.raises(UsageError, match="equal approval and age"):
        layouts.read(Config(data=write_versions(tmp_path / "a", NEW, {})))
    with pytest.raises(UsageError, match="rejected"):
        layouts.read(Config(data=write_versions(tmp_path / "b", {"ApprovalStatus": "REJECTED"})))


def test_a_stored_run_keeps_its_spellings_and_its_structure_sets(tmp_path):
    stored = Path(__file__).parents[2] / "common/stored/tensorflow_vnet/checkpoint/manifest.json"
    saved = upgrade.upgrade_manifest(json.loads(stored.read_text()), 2)["settings"]
    config = resuming.restore_settings(Config(data=write_versions(tmp_path, NEW, OLD)), saved, ())
    assert count_voxels(config)[1] == [[4, 18]]
