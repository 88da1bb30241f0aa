"""No score comes from scans that the weights have seen, and nothing private is passed on."""

import json
import shutil

import pytest
import SimpleITK

from common.data.seen import Seen
from common.files import cache_folder
from tensorflow_vnet import arguments
from tensorflow_vnet.dataloading import cases, discovery, folds, layouts
from tensorflow_vnet.dataloading.auto import cache
from tests.contract.driver import contents, summary
from tests.tensorflow_vnet.scans import write_cases

AUTO = "--recipe auto --widths 4,8 --input-shape 16,16,16 --epochs 1 --epoch-steps 1"


def sides(flags, record=None):
    config = arguments.read(f"train --recipe auto {flags}".split()).config
    task = cases.hashed(discovery.completed(layouts.read(config)))
    found = folds.divide(config, task, record or Seen())
    return *({case.name for case in side} for side in found[:2]), found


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
    listed = [{"image": f"scans/{n}.nii.gz", "label": f"masks/{n}.nii.gz"} for n in "abcdef"]
    index = {"labels": {"1": "organ"}, "training": listed[:3], "validation": listed[3:]}
    (tmp_path / "dataset.json").write_text(json.dumps(index))
    assert sides(f"--data {tmp_path}")[:2] == (set("abc"), set("def"))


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


def test_the_cache_is_private_bounded_and_can_be_emptied(run, tmp_path, monkeypatch):
    def entry(key):
        return cache.entry(lambda folder: (folder / "scan").write_bytes(bytes(1000)), key)

    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "first"))
    old, new = entry("old"), entry("new")
    assert [p.stat().st_mode & 0o77 for p in (old.parent, old, old / "scan")] == [0] * 3
    assert "a run is using" in run("clear-cache", status=2)
    monkeypatch.setenv("REPRISE_CACHE", str(shutil.copytree(cache_folder(), tmp_path / "idle")))
    run("clear-cache")
    assert not list(cache_folder().rglob("scan"))
    monkeypatch.setenv("REPRISE_CACHE", str(shutil.copytree(old.parents[1], tmp_path / "full")))
    monkeypatch.setenv("REPRISE_CACHE_GB", str(1500 / 2**30))
    third = entry("third")
    assert {path.parent.name for path in cache_folder().rglob("scan")} == {new.name, third.name}
