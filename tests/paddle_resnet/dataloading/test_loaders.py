import dataclasses
import sys

import numpy as np
import pytest
from PIL import Image

from common.data import order
from common.errors import UsageError
from common.images.reading.decoding import EXTENSIONS
from common.images.splits import Split
from paddle_resnet.config import Config
from paddle_resnet.dataloading import transforms
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.distributed.process_group import ProcessGroup

CONFIG = Config(image_shape=(3, 32, 32), image_size=32, resize_short=36, batch_size=4)
MEAN, DEVIATION = np.array(CONFIG.normalize_mean), np.array(CONFIG.normalize_std)
needs_dali = pytest.mark.skipif(sys.platform != "linux", reason="DALI is for Linux")
LOADERS = ["plain", pytest.param("dali", marks=needs_dali)]


def load(folder, training=False, **changes):
    files = sorted(path.name for path in folder.iterdir() if path.suffix.lower() in EXTENSIONS)
    split = Split(folder, files, np.arange(len(files)))
    plan = order.list_evaluation_batches(len(split), 4, 0, 1)
    if training:
        plan = order.draw_training_batches(len(split), 4, 1, 3, 0, 0, 1)
    loaded = list(
        Loader(dataclasses.replace(CONFIG, **changes), ProcessGroup()).load_batches(split, plan)
    )
    labels = np.concatenate([batch.labels.numpy() for batch in loaded])
    return np.concatenate([batch.images.numpy() for batch in loaded]), labels


def draw_image(width=90, height=61):
    coarse = np.random.default_rng(0).integers(0, 256, (5, 7, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


@pytest.fixture(scope="module")
def odd_files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("odd")
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        draw_image().save(folder / f"turned{orientation}.jpg", exif=exif)
    for mode, name in {"CMYK": "c.jpg", "L": "l.jpg", "P": "p.gif", "RGBA": "a.png"}.items():
        draw_image().convert(mode).save(folder / name)
    draw_image(400, 9).save(folder / "strip.png")
    draw_image(1, 1).save(folder / "dot.jpg")
    return folder


def assert_loaders_agree(folder, training):
    plain, labels = load(folder, training, loader="plain")
    dali, dali_labels = load(folder, training, loader="dali")
    assert labels.tolist() == dali_labels.tolist()
    levels = np.abs(plain - dali) * DEVIATION[:, None, None] * 255
    assert levels.mean(axis=(1, 2, 3)).max() < 1.5  # the tolerance in docs/data.md
    assert np.array_equal(dali, load(folder, training, loader="dali")[0])


@needs_dali
@pytest.mark.parametrize("training", [False, True])
def test_both_loaders_give_the_same_batches(odd_files, training):
    assert_loaders_agree(odd_files, training)


@needs_dali
@pytest.mark.parametrize("training", [False, True])
def test_both_loaders_read_the_awkward_files(real_data, training):
    assert_loaders_agree(real_data / "awkward", training)


@pytest.fixture(scope="module")
def noisy_jpegs(tmp_path_factory):
    """Large and sharp enough that a window's edge, or one pixel's shift, would show."""
    folder = tmp_path_factory.mktemp("noisy")
    noise = np.random.default_rng(0).integers(0, 256, (203, 301, 3), dtype=np.uint8)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        Image.fromarray(noise).save(
            folder / f"{orientation}.jpg",
            exif=exif,
            subsampling=orientation % 3,
            progressive=orientation % 2,
        )
    return folder


@needs_dali
@pytest.mark.parametrize("side", [16, 256])  # the crops shrink, or grow
@pytest.mark.parametrize("training", [False, True])
def test_dali_decodes_only_a_window_and_gets_the_same_pixels(
    noisy_jpegs, monkeypatch, side, training
):
    from paddle_resnet.dataloading import dali

    shares = []
    compute_windows = dali._compute_windows

    def note_shares(crop_start, crop_end, sizes, side):
        start, end = compute_windows(crop_start, crop_end, sizes, side)
        shares.extend(np.prod(end - start, axis=1) / np.prod(sizes, axis=1))
        return start, end

    def take_whole_images(crop_start, crop_end, sizes, side):
        return np.zeros((len(sizes), 2), np.int32), np.int32([(h, w) for w, h in sizes])

    size = {"image_shape": (3, side, side), "image_size": side, "resize_short": side * 8 // 7}
    monkeypatch.setattr(dali, "_compute_windows", note_shares)
    from_windows, _ = load(noisy_jpegs, training, loader="dali", **size)
    monkeypatch.setattr(dali, "_compute_windows", take_whole_images)
    from_whole_images, _ = load(noisy_jpegs, training, loader="dali", **size)

    assert np.mean(shares) < 0.65
    levels = np.abs(from_windows - from_whole_images) * DEVIATION[:, None, None] * 255
    assert levels.max() < 1.01 and levels.mean() < 0.01  # rounding


def test_validation_is_a_resize_then_a_centre_crop(tmp_path):
    draw_image().save(tmp_path / "a.png")
    resized = np.asarray(draw_image().resize((53, 36), Image.Resampling.BILINEAR))
    expected = (resized[2:34, 10:42] / 255 - MEAN) / DEVIATION
    np.testing.assert_allclose(load(tmp_path)[0][0].transpose(1, 2, 0), expected, atol=0.02)


@pytest.mark.parametrize("loader", LOADERS)
def test_channels_last_with_a_fourth_channel_of_zeros(odd_files, loader):
    first, _ = load(odd_files, loader=loader)
    last, _ = load(odd_files, loader=loader, data_layout="NHWC", image_shape=(4, 32, 32))
    assert np.array_equal(last[..., :3], first.transpose(0, 2, 3, 1))
    assert last.shape[-1] == 4 and not last[..., 3].any()


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("damage", [lambda b: b[:-300], lambda b: b[:200] + b[-2:], lambda b: b""])
def test_a_bad_file_is_named(tmp_path, loader, damage):
    draw_image().save(tmp_path / "good.jpg")
    (tmp_path / "bad.jpg").write_bytes(damage((tmp_path / "good.jpg").read_bytes()))
    with pytest.raises(UsageError, match=r"cannot read .*bad\.jpg"):
        load(tmp_path, loader=loader)


def test_training_crops_follow_the_settings():
    crops = [
        transforms.choose_crop(CONFIG, order.Sample(0, (1, 0, p)), 500, 375) for p in range(999)
    ]
    left, top, right, bottom = np.array([crop.box for crop in crops]).T
    assert left.min() == top.min() == 0 and (right.max(), bottom.max()) == (500, 375)
    area, ratio = (right - left) * (bottom - top) / (500 * 375), (right - left) / (bottom - top)
    assert area.min() == pytest.approx(0.08, abs=0.005) and area.max() > 0.9
    assert (ratio.min(), ratio.max()) == pytest.approx((3 / 4, 4 / 3), abs=0.02)
    assert np.mean([crop.mirror for crop in crops]) == pytest.approx(0.5, abs=0.05)
