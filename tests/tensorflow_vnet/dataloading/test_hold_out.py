"""No score comes from scans that the weights have seen, and nothing private is passed on."""

import json
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK

from common.data.seen import Seen
from common.errors import UsageError
from common.files import locate_cache
from tensorflow_vnet import arguments, flag_checks
from tensorflow_vnet.dataloading import cases, discovery, groups, hold_out, layouts
from tensorflow_vnet.dataloading.auto import planning, survey
from tests.contract.driver import contents, summary
from tests.tensorflow_vnet.dicom_files import write_clinic
from tests.tensorflow_vnet.scans import save, write_cases

AUTO = "--recipe auto --widths 4,8 --input-shape 16,16,16 --epochs 1 --epoch-steps 1"


def read_task(command):
    config = arguments.read(command.split()).config
    return config, cases.add_digests(discovery.complete_task(layouts.read(config)))


def sides(flags, record=None):
    config, task = read_task(f"train --recipe auto {flags}")
    found = hold_out.divide_for_training(config, task, record or Seen())
    return *({case.name for case in side} for side in found[:2]), found


def scored(flags, record):
    return hold_out.select_for_evaluation(*read_task(f"eval --checkpoint run {flags}"), [record])


def write_hospital(root, count=10):
    """Write scans that no other folder has, under the names that every hospital uses."""
    flags = write_cases(root, (f"{root.name}{number:03}" for number in range(count)))
    for file in list(root.glob("*/*")):
        file.rename(file.with_name(file.name.replace(root.name, "patient")))
    return flags


def write_listed_split(root, train, val):
    def entries(names):
        return [{"image": f"scans/{n}.nii.gz", "label": f"masks/{n}.nii.gz"} for n in names]

    index = {"labels": {"1": "organ"}, "training": entries(train), "validation": entries(val)}
    (root / "dataset.json").write_text(json.dumps(index))
    return f"--data {root}"


@pytest.mark.parametrize("scheme", ["patient{:03}_frame{:02}", "sub-{}_ses-{}_T1w"])
def test_a_patients_scans_stay_on_one_side_with_no_flag(tmp_path, scheme):
    flags = write_cases(tmp_path, (scheme.format(n, visit) for n in range(10) for visit in (1, 9)))
    train, val, found = sides(flags)
    patients = [{name.split("_")[0] for name in side} for side in (train, val)]
    assert list(map(len, patients)) == [8, 2] and found.notes[0].startswith("Groups: 10")


def test_a_scan_in_another_format_stays_with_its_original(tmp_path):
    flags = write_cases(tmp_path, "abcdefghij")
    for file in list(tmp_path.glob("*/*")):
        SimpleITK.WriteImage(SimpleITK.ReadImage(file), file.with_name(f"x{file.name[0]}.nrrd"))
    train, val, _ = sides(flags)
    assert len(val) == 4 and not {name[-1] for name in train} & {name[-1] for name in val}


def test_a_tasks_validation_list_is_followed(tmp_path):
    write_cases(tmp_path, "abcdef")
    assert sides(write_listed_split(tmp_path, "abc", "def"))[:2] == (set("abc"), set("def"))


def test_only_proof_leaves_a_case_out_of_the_users_split(tmp_path):
    train, val = ["pat1_a", "pat2_a", "pat3_a"], ["pat1_b", "pat4_a", "pat5_a"]
    write_cases(tmp_path, train + val)
    shutil.copy(tmp_path / "scans/pat2_a.nii.gz", tmp_path / "scans/pat5_a.nii.gz")
    flags = write_listed_split(tmp_path, train, val)
    _, by_default, split = sides(flags)
    assert by_default == {"pat1_b", "pat4_a"} and split.overlap.left_out == 1
    assert "such as pat1_b" in "".join(split.notes)
    assert sides(f"{flags} --group-by pat[0-9]")[1] == {"pat4_a"}


def test_a_slightly_changed_copy_stays_with_its_original(tmp_path):
    flags = write_cases(tmp_path, "abcdefghij")
    for name in "abcdefghij":
        voxels = nibabel.load(tmp_path / f"scans/{name}.nii.gz").get_fdata(dtype=np.float32)
        save(tmp_path / f"scans/x{name}.nii.gz", voxels + 0.5)
        shutil.copy(tmp_path / f"masks/{name}.nii.gz", tmp_path / f"masks/x{name}.nii.gz")
    train, val, _ = sides(flags)
    assert len(val) == 4 and not {name[-1] for name in train} & {name[-1] for name in val}


def test_another_hospitals_patients_of_the_same_names_are_unseen(tmp_path):
    record = sides(write_hospital(tmp_path / "first"))[2].record
    flags = write_hospital(tmp_path / "second")
    assert len(scored(flags, record).cases) == 10
    assert len(sides(flags, record)[1]) == 2
    assert len(scored(f"{flags} --group-by patient[0-9]+", record).cases) == 2


def test_a_new_series_of_a_patient_who_has_trained_is_not_scored(tmp_path):
    train, _, split = sides(f"--data {write_clinic(tmp_path / 'clinic')}")
    number = min(train).removeprefix("scan ")
    later = write_clinic(tmp_path / "later", patients=[int(number)], seed=1)
    with pytest.raises(UsageError, match="all 1 cases have trained"):
        scored(f"--data {later}", split.record)


def test_a_record_of_only_the_held_out_cases_scores_only_those(tmp_path):
    flags = write_cases(tmp_path, "abcdefghij")
    _, val, split = sides(flags)
    assert {case.name for case in scored(flags, Seen(held_out=split.record.held_out)).cases} == val


def test_a_table_may_spell_a_patient_in_two_ways(tmp_path):
    names = [f"scan{number}" for number in range(20)]
    rows = [f"{name},{('Smith', 'smith')[n % 2]}{n // 2}" for n, name in enumerate(names)]
    (tmp_path / "groups.csv").write_text("\n".join(["file,patient", *rows]))
    by_table = groups.find_groups(names, [""] * 20, str(tmp_path / "groups.csv"))
    assert by_table.ids == [f"Smith{number // 2}" for number in range(20)]


@pytest.mark.parametrize(
    ("scheme", "count"),
    [
        ("{}_{}", 12),
        ("Anna{}/scan{}", 12),
        ("case_{}_ct{}", 12),
        ("{}_visit{}", 12),
        ("hippocampus_{}{}", 0),
        ("site{1}/liver_{0}", 0),
        ("Task04_{}{}", 0),
    ],
)
def test_groups_are_guessed_from_a_pattern_in_most_names_and_prove_nothing(scheme, count):
    names = [scheme.format(patient, scan) for patient in range(12) for scan in range(2)]
    guess = groups.find_groups([*names, "a stray name"], [""] * 25, rule=None)
    assert groups.count_groups(guess.keys) == count and not any(guess.ids)
    assert not any(groups.find_groups(names, [""] * 24, rule="None").keys)


def test_too_few_patients_are_refused_with_no_advice_that_would_leak(tmp_path):
    flags = write_cases(tmp_path, (f"patient{n % 2}_frame{n}" for n in range(6)))
    with pytest.raises(UsageError, match="Add cases of other patients") as refusal:
        sides(f"{flags} --fold 4")
    assert "none" not in str(refusal.value) and "--score-seen" not in str(refusal.value)


def test_when_a_scan_is_added_the_others_keep_their_side(tmp_path):
    train, val, first = sides(flags := write_cases(tmp_path, "bcdefghijk"))
    write_cases(tmp_path, "a")
    later = sides(flags, first.record)
    assert (later[0] - {"a"}, later[1] - {"a"}) == (train, val)


def test_an_export_scores_only_unseen_scans_and_holds_no_name(run, tmp_path):
    flags = write_cases(tmp_path / "Clinic", (f"Doe{n}" for n in range(10)))
    run(f"train {AUTO} {flags} --out run")
    export = shutil.copytree(tmp_path / "run/export", tmp_path / "handed on")
    for word in (b"Doe0", b"Doe7", b"Clinic", bytes(tmp_path)):
        assert [file for file, content in contents(export).items() if word in content] == []
    write_cases(tmp_path / "Clinic", ["Abel"])
    run(f"eval --checkpoint '{export}' {flags} --out new")
    assert summary(tmp_path / "new")["examples"] == 3
    run(f"eval --checkpoint '{export}' {flags} --out all --score-seen")
    assert summary(tmp_path / "all")["seen"] == {"left_out": 0, "scored": 8}


def test_prepared_scans_are_private_and_are_made_again_when_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    config, task = read_task(f"train --recipe auto {write_cases(tmp_path, 'abcde')}")
    surveyed = survey.survey(config, task, task.cases, print, show_progress=False)
    config = planning.plan(config, task, surveyed.measures)
    scan = survey.prepare_cases(config, task, surveyed, show_progress=False).folders[0] / "scan.npy"
    whole = scan.read_bytes()
    assert [path.stat().st_mode & 0o77 for path in (scan, scan.parent)] == [0, 0]
    for file in (scan, *locate_cache().rglob("measures.json")):
        file.write_bytes(b"damaged")
    survey.prepare_cases(
        config,
        task,
        survey.survey(config, task, task.cases, print, show_progress=False),
        show_progress=False,
    )
    assert scan.read_bytes() == whole


@pytest.mark.parametrize(("recipe", "is_unused"), [("auto", True), ("published", False)])
def test_a_run_on_a_fold_does_not_show_train_split(recipe, is_unused):
    config = arguments.read(["train", "--recipe", recipe, "--dataset", "hippocampus"]).config
    assert ("train_split" in flag_checks.list_unused(config)) == is_unused
