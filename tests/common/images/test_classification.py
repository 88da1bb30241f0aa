"""What a run is told of its images, and how it tells that they have changed."""

import shutil
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from common import checkpoints
from common.data import fingerprints
from common.errors import UsageError
from common.images import classification
from common.images.doctor import check_images
from common.images.listing.image_folders import list_images
from common.images.pixels import Reading
from paddle_resnet.config import Config

GROUP = SimpleNamespace(rank=0, size=1, all_reduce_sum=lambda values: values, info=print)


@pytest.fixture
def root(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "data")


def config_for(data, **flags):
    return Config(data=data, **flags)


def load(data, manifest=None, **flags):
    return classification.load_images(config_for(data, **flags), GROUP, manifest=manifest)


def begin(out, data):
    details = {"app": "a", "classes": data.classes, "data": data.identity()}
    checkpoints.save(out / "c/0", lambda _: None, details | data.to_manifest())
    fingerprints.write_index(out, data.index())


def test_a_copy_has_the_same_identity_and_one_changed_byte_another(sample, root):
    before = load(sample)
    assert load(root).identity() == before.identity() and before.warnings == ()
    for split in ("val", "train"):
        file = next((root / split).glob("*/*"))
        file.write_bytes(file.read_bytes()[:-3] + b"?\xff\xd9")
        assert load(root).identity()[f"{split}_contents"] != before.identity()[f"{split}_contents"]


def test_of_a_large_split_every_size_counts_and_a_sample_is_read(root, monkeypatch):
    monkeypatch.setattr(fingerprints, "MAX_FILES", 5)
    before = load(root)
    unread = [i for i, mark in enumerate(before.train.fingerprints.marks) if mark.endswith(":")]
    assert 10 <= len(unread) < 20
    with before.train.path(unread[0]).open("ab") as file:
        file.write(b"\0")
    assert load(root).identity() != before.identity()


def test_a_file_that_has_gone_moves_no_other_between_the_splits(root, tmp_path):
    before = load(root / "train")
    begin(tmp_path / "run", before)
    before.train.path(0).unlink()
    before.val.path(1).write_bytes(b"")
    flags = {"out": tmp_path / "run", "skip_bad_files": True}
    after = load(root / "train", **flags)
    assert after.identity() == before.identity() and after.skipped == 2
    assert len(after.train) == len(before.train) and after.train.files[1:] == before.train.files[1:]
    assert after.val.files == before.val.files[:1] + before.val.files[2:]
    shutil.copy(before.train.path(1), before.train.path(2))
    assert load(root / "train", **flags).identity() != before.identity()


def test_overlapping_splits_are_reported(root):
    shutil.copy(next(root.glob("train/cross/*")), root / "val/cross/copy.jpg")
    assert "1 of 13 validation images are also training images" in load(root).warnings[0]
    shutil.rmtree(root / "val")
    (root / "val").symlink_to("train")
    assert all(word in load(root).warnings[0] for word in ("the same files", "--val-fraction"))


def test_the_doctor_reports_imbalance_and_a_picture_under_two_labels(root, capsys):
    def report():
        assert check_images(config_for(root, checkpoint=None)) == []
        return capsys.readouterr().out

    assert "Warning" not in report()
    first, second, *_ = sorted(root.glob("train/*"))
    picture, *others = sorted(first.iterdir())
    for number in range(5):
        shutil.copy(others[0], first / f"twin{number}.jpg")
    assert "Warning" not in report()
    for file in second.iterdir():
        file.unlink()
    copy = shutil.copy(picture, second / "copy.jpg")
    text = report()
    assert f"{first.name} has 10 training images and {second.name} has 1." in text
    assert f"different labels: {picture} ({first.name}) and {copy} ({second.name})." in text


def test_a_narrow_range_and_further_pages_are_reported(root):
    pytest.importorskip("tifffile")
    Image.fromarray(np.full((8, 8), 4000, np.uint16)).save(root / "train/cross/deep.png")
    page = Image.new("RGB", (8, 8))
    page.save(root / "val/cross/stack.tif", save_all=True, append_images=[page])
    pages, narrow = load(root).warnings
    assert "1 of 2 files have several pages" in pages and "--pixel-range 0,4095" in narrow
    told = load(root, pixel_range=(0, 4095))
    assert told.warnings == (pages,)
    assert told.train.image(told.train.files.index("cross/deep.png")).getpixel((0, 0))[0] == 249


def test_images_are_read_as_the_weights_were_trained(root, tmp_path):
    Image.new("RGBA", (8, 8)).save(root / "val/cross/clear.png")
    begin(tmp_path / "new", load(root, pixel_range=(0, 1023)))
    assert load(root, out=tmp_path / "new").val.reading == Reading("white", (0, 1023))
    dropped = load(root, alpha="drop").to_manifest()
    old = load(root, dropped)
    assert old.val.reading == Reading("drop") and "--alpha white" in old.warnings[0]
    assert load(root, dropped, alpha="white").val.reading == Reading()


def test_predict_checks_first_that_it_can_write(root):
    (root / "taken").touch()
    with pytest.raises(UsageError, match=r"cannot write .*taken"):
        classification.list_inputs(config_for(None, out=root / "taken/out"), GROUP, [root])


@pytest.mark.parametrize(
    ("change", "differs"),
    [("rename", set()), ("edit", {"val"}), ("relabel", {"val"}), ("swap", {"train", "val"})],
)
def test_the_datas_identity_follows_contents_labels_and_sides(sample, tmp_path, change, differs):
    root = shutil.copytree(sample, tmp_path / "data")
    one, other = root / "val/disc/disc_000.jpg", root / "train/disc/disc_000.jpg"
    content = one.read_bytes()
    if change == "edit":
        one.write_bytes(content[:-3] + bytes([content[-3] ^ 1]) + content[-2:])
    elif change == "swap":
        one.write_bytes(other.read_bytes())
        other.write_bytes(content)
    else:
        one.rename(root / ("val/ring/z.jpg" if change == "relabel" else "val/disc/z.jpg"))
    before, after = (fingerprints.identity(list_images(data).index()) for data in (sample, root))
    assert {split for split in before if before[split] != after[split]} == differs
