"""What a user has edited is never replaced."""

import pytest

from common import editable_files, files
from common.errors import UsageError


def test_an_untouched_file_is_replaced_also_after_its_folder_has_moved(tmp_path):
    editable_files.write(tmp_path / "old" / "a.csv", b"first")
    path = (tmp_path / "old").rename(tmp_path / "new") / "a.csv"
    editable_files.check([path])
    editable_files.write(path, b"second")
    assert path.read_bytes() == b"second"


@pytest.mark.parametrize("was_written", [True, False])
def test_an_edited_or_unknown_file_is_refused_by_name_and_stays(tmp_path, was_written):
    path = tmp_path / "a.csv"
    if was_written:
        editable_files.write(path, b"cat")
    path.write_bytes(b"dog")
    with pytest.raises(UsageError, match=r"a\.csv may hold your work.*another --out"):
        editable_files.check([path])
    with pytest.raises(UsageError, match=r"a\.csv"):
        editable_files.write(path, b"cat")
    assert path.read_bytes() == b"dog"


def test_one_mask_copied_over_another_is_an_edit(tmp_path):
    paths = [tmp_path / f"{number}.nii.gz" for number in range(20)]
    for path in paths:
        editable_files.write(path, path.name.encode())
    paths[7].write_bytes(paths[8].read_bytes())
    assert editable_files.find_edited([*paths, tmp_path / "absent"]) == [paths[7]]


@pytest.mark.parametrize("is_replaced", [True, False])
def test_a_kill_during_a_write_leaves_an_untouched_file(tmp_path, monkeypatch, is_replaced):
    def die(path, content):
        if is_replaced:
            path.write_bytes(content)
        raise KeyboardInterrupt

    path = tmp_path / "a.csv"
    editable_files.write(path, b"first")
    with (tmp_path / editable_files.DIGESTS).open("ab") as digests:
        digests.write(b"\n12ab")  # an earlier kill cut this line short
    monkeypatch.setattr(files, "write_bytes", die)
    with pytest.raises(KeyboardInterrupt):
        editable_files.write(path, b"second")
    assert editable_files.find_edited([path, path]) == []


def test_an_edit_during_the_work_loses_neither_the_edit_nor_the_work(tmp_path, capsys):
    path = tmp_path / "a.nii.gz"
    path.write_bytes(b"corrected")
    for content in (b"first", b"second"):
        assert editable_files.write_or_divert(path, content) == tmp_path / "a-2.nii.gz"
    assert path.read_bytes() == b"corrected"
    assert (tmp_path / "a-2.nii.gz").read_bytes() == b"second"
    assert "a-2.nii.gz" in capsys.readouterr().err


def test_the_check_creates_nothing(tmp_path):
    editable_files.check([tmp_path / "out" / "a.csv"])
    assert not list(tmp_path.iterdir())


def test_a_file_with_a_fixed_name_keeps_each_edit_beside_it(tmp_path):
    path = tmp_path / "config.yaml"
    for edit in (b"lr: 1", b"lr: 2"):
        editable_files.write_keeping_edits(path, b"lr: 0.1")
        path.write_bytes(edit)
    for content in (b"lr: 0.2", b"lr: 0.3"):
        editable_files.write_keeping_edits(path, content)
    assert {file.name: file.read_bytes() for file in tmp_path.glob("*.yaml")} == {
        "config.yaml": b"lr: 0.3",
        "config-earlier.yaml": b"lr: 1",
        "config-earlier-2.yaml": b"lr: 2",
    }
