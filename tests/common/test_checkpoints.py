import json

import pytest

from common import checkpoints
from common.errors import UsageError
from common.logging import Log
from common.records import DamagedError
from common.run import exports


def writing(name, text="w"):
    return lambda folder: (folder / name).write_text(text)


def save(run, *epochs):
    for epoch in epochs:
        checkpoints.save(run / "net" / str(epoch), writing("weights"), {"app": "a"})


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_pruning_keeps_the_last_two_the_wanted_and_what_is_not_ours(tmp_path):
    save(tmp_path, 0, 1, 2, 3, 9, 10)
    (tmp_path / "net/2/notes").touch()
    (tmp_path / "net/4").mkdir()
    checkpoints.prune(tmp_path / "net", lambda epoch: epoch == 1)
    assert names(tmp_path / "net") == ["1", "10", "2", "4", "9"]


def test_damaged_or_foreign_later_folders_do_not_displace_good_checkpoints(tmp_path):
    save(tmp_path, 7, 8, 9)
    (tmp_path / "net/7/weights").write_text("x")
    (tmp_path / "net/8/weights").unlink()
    (tmp_path / "net/9/manifest.json").write_text("{")
    (tmp_path / "net/2024").mkdir()
    for epoch in (0, 1, 2):
        save(tmp_path, epoch)
        checkpoints.prune(tmp_path / "net", lambda epoch: False)
        assert checkpoints.find_latest(tmp_path, "a", print).folder.name == str(epoch)
    assert names(tmp_path / "net") == ["1", "2", "2024", "7", "8", "9"]


def test_damage_is_named_and_never_means_a_fresh_start(tmp_path):
    warnings = []
    assert checkpoints.find_latest(tmp_path, "a", warnings.append) is None
    save(tmp_path, 8, 9, 10)
    (tmp_path / "net/10/manifest.json").write_text("{")
    (tmp_path / "net/9/weights").unlink()
    assert checkpoints.find_latest(tmp_path, "a", warnings.append).folder.name == "8"
    assert "10 is damaged" in warnings[0] and "9 is damaged: weights" in warnings[1]
    (tmp_path / "net/8/weights").write_text("x")
    with pytest.raises(UsageError, match="every checkpoint"):
        checkpoints.find_latest(tmp_path, "a", warnings.append)


def test_another_app_or_a_newer_format_is_refused(tmp_path):
    save(tmp_path, 0)
    with pytest.raises(UsageError, match="belongs to a"):
        checkpoints.find(tmp_path, "b", print)
    manifest = tmp_path / "net/0/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format_version": 99}))
    with pytest.raises(UsageError, match="newer release"):
        checkpoints.find(tmp_path, "a", print)


def test_an_export_replaces_only_an_export(tmp_path):
    (tmp_path / "mine.onnx").write_text("mine")
    exports.save(tmp_path, writing("old.onnx"), {"app": "a"})
    exports.save(tmp_path, writing("new.onnx"), {"app": "a"})
    with pytest.raises(UsageError, match=r"would replace .*mine\.onnx"):
        exports.save(tmp_path, writing("mine.onnx"), {"app": "a"})
    assert names(tmp_path) == ["manifest.json", "mine.onnx", "new.onnx"]
    assert (tmp_path / "mine.onnx").read_text() == "mine"
    assert checkpoints.verify(tmp_path, "a").file(".onnx").name == "new.onnx"


def test_a_log_drops_a_torn_line_and_never_appends_to_another_file(tmp_path, capsys):
    path = tmp_path / "log.json"
    path.write_text('DLLL {"whole": 1}\nDLLL {"tor')
    Log(path).record([2, 10], {"a": 1, "b": 0.5})
    first, second = (json.loads(line[5:]) for line in path.read_text().splitlines())
    assert (first, second["step"], second["data"]) == ({"whole": 1}, [2, 10], {"a": 1, "b": 0.5})
    assert capsys.readouterr().out.endswith(" - Epoch: 2 Iteration: 10  a : 1  b : 0.5 \n")
    path.write_text("my notes")
    with pytest.raises(UsageError, match="not a log"):
        Log(path)
    assert path.read_text() == "my notes"


APPS_OWN = {
    "app": "a",
    "network": {"depth": 8},
    "preprocessing": {"image_size": 8},
    "classes": [],
    "settings": {},
}
APPS_OWN |= {"weights_sha256": "", "data": {}, "samples": 1, "seconds": 1}


@pytest.mark.parametrize("has_checksum", [True, False], ids=["now", "first release"])
@pytest.mark.parametrize("edit", ["epoch", "history", "classes", "files", "seconds"])
def test_a_manifest_with_another_epoch_or_without_a_key_is_damaged(tmp_path, has_checksum, edit):
    for epoch in (0, 1):
        details = APPS_OWN | {"epoch": epoch, "history": [{"epoch": epoch}]}
        saved = checkpoints.save(tmp_path / f"net/{epoch}", writing("weights"), details)
        manifest = dict(saved.manifest.stored)
        if not has_checksum:
            del manifest["manifest_sha256"]
            manifest["format_version"] = 1
        if epoch == 1 and edit == "epoch":
            manifest["epoch"] = 7
        elif epoch == 1:
            del manifest[edit]
        (saved.folder / "manifest.json").write_text(json.dumps(manifest))
    warnings = []
    sound = checkpoints.find_latest(tmp_path, "a", warnings.append)
    assert sound.folder.name == "0" and "net/1 is damaged" in warnings[0]
    with pytest.raises(DamagedError, match="has no 'width'"):
        sound.manifest.network["width"]
