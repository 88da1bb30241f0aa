"""What a run is told of its images, and how it tells that they have changed."""

import shutil

import numpy as np
import pytest
from PIL import Image

from common.data import fingerprints
from common.deploy.predict import SingleProcess
from common.errors import UsageError
from common.images import predicting
from common.images.doctor import check_images
from common.images.reading.pixels import Reading
from paddle_resnet.config import Config
from tests.pictures import begin, list_images, load, picture, save


@pytest.fixture
def root(sample, tmp_path):
    return shutil.copytree(sample, tmp_path / "data")


def test_a_copy_has_the_same_identity_and_one_changed_byte_another(sample, root):
    before = load(sample)
    assert load(root).identity() == before.identity() and before.warnings == ()
    for split in ("val", "train"):
        file = next((root / split).glob("*/*"))
        file.write_bytes(file.read_bytes()[:-3] + b"?\xff\xd9")
        assert load(root).identity()[f"{split}_contents"] != before.identity()[f"{split}_contents"]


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


def test_the_doctor_reports_imbalance_and_a_picture_under_two_labels(root, capsys):
    def report():
        assert check_images(Config(data=root)) == []
        return capsys.readouterr().out

    assert "Warning" not in report()
    first, second, *_ = sorted(root.glob("train/*"))
    original, *others = sorted(first.iterdir())
    for number in range(5):
        shutil.copy(others[0], first / f"twin{number}.jpg")
    assert "Warning" not in report()
    for file in second.iterdir():
        file.unlink()
    copy = shutil.copy(original, second / "copy.jpg")
    text = report()
    assert f"{first.name} has 10 training images and {second.name} has 1." in text
    assert f"different labels: {original} ({first.name}) and {copy} ({second.name})." in text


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
    before, after = (
        fingerprints.compute_identity(list_images(data).list_files()) for data in (sample, root)
    )
    assert {split for split in before if before[split] != after[split]} == differs


def test_further_pages_are_reported(root):
    page = Image.new("RGB", (8, 8))
    page.save(root / "val/cross/stack.tif", save_all=True, append_images=[page])
    assert "stack.tif have several pages" in load(root).warnings[0]


def test_the_range_of_deep_files_is_found_in_spite_of_hot_pixels_and_stored(tmp_path):
    def write(root, white):
        for number in range(20):
            values = np.asarray(picture([white, number]).convert("L")) * (white / 255)
            values[3, 4] = 65535
            (folder := root / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
            Image.fromarray(values.round().astype(np.uint16)).save(folder / f"{number}.png")
        return root

    data = load(write(tmp_path / "ten", 1023))
    run, twin = begin(tmp_path / "run", data), picture([1023, int(data.val.path(0).stem)])
    scored = load(tmp_path / "ten", False, checkpoint=run)
    assert scored.val.reading == Reading(pixel_range=(0, 1023))
    assert scored.val.image(0).getpixel((9, 9))[0] == twin.convert("L").getpixel((9, 9))
    with pytest.raises(UsageError, match="another bit depth, pass --pixel-range 0,65535"):
        load(write(tmp_path / "sixteen", 65535), False, checkpoint=run)


def test_images_are_read_as_the_weights_were_trained(root, tmp_path):
    run = begin(tmp_path / "run", load(root, pixel_range=(0, 1023), alpha="drop"))
    assert load(root, out=run).val.reading == Reading("drop", (0, 1023))
    assert load(root, False, checkpoint=run, alpha="white").val.reading == Reading(
        "white", (0, 1023)
    )


def test_blank_first_pages_are_named_when_they_pass_for_copies(tmp_path):
    for name in ("train/a/1", "train/a/2", "train/b/1", "train/b/2", "val/a/1"):
        pages = {"save_all": True, "append_images": [picture([*name.encode()])]}
        save(Image.new("RGB", (8, 8)), tmp_path / f"{name}.tif", **pages)
    for data in (tmp_path, tmp_path / "train"):
        with pytest.raises(UsageError, match="several pages"):
            load(data)


def test_predict_notices_one_stack_among_many_files(tmp_path, capsys):
    page = Image.new("RGB", (4, 4))
    for number in range(200):
        page.save(
            tmp_path / f"{number:03}.tif", save_all=True, append_images=[page] * (number == 1)
        )
    predicting.list_inputs(Config(), SingleProcess(), [tmp_path])
    assert "001.tif have several pages" in capsys.readouterr().out


def test_a_folder_called_sample_is_not_the_generated_sample(tmp_path):
    assert Config(data=tmp_path / "sample").data_name != Config(dataset="sample").data_name
