"""Crops that the device cuts are those of the host. With DEVICE=cuda, this runs on the GPU."""

import os
import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from common.errors import UsageError
from pytorch_fixres_npu.config import Config
from pytorch_fixres_npu.dataloading import (
    cache,
    device_crops,
    gpu_batches,
    sampler,
    training_input,
    transforms,
    workers,
)
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed import device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from tests.devices import DEVICE
from tests.pictures import list_images

pytestmark = pytest.mark.filterwarnings("ignore:The image decoding:DeprecationWarning")
CONFIG = Config(image_size=24, batch_size=5, repeats=2, workers=1)


@pytest.fixture
def group():
    return ProcessGroup(device.select(DEVICE))


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("shape", [(24, 24), (32, 96)])
def test_crops_of_any_size_match_the_hosts(group, interpolation, shape, monkeypatch):
    monkeypatch.setattr(device_crops, "_MOST_FRAME_VALUES", 10**6)  # so that groups are divided
    random = np.random.default_rng(0)
    sizes = [(1, 1), (9, 700), (1100, 13), (600, 520), (530, 640), (375, 500), (40, 41), (17, 15)]
    pictures = [random.integers(0, 256, (*size, 3), dtype=np.uint8) for size in sizes]
    planes = [torch.from_numpy(pixels).permute(2, 0, 1) for pixels in pictures]
    images = device_crops.join([image.to(group.device.place) for image in planes])
    whole = [(0, 0, width, height) for height, width in sizes]
    corners = [(width // 3, height // 2, width, height) for height, width in sizes]
    items = np.tile(np.arange(len(sizes)), 2)
    boxes = np.array(whole + corners)

    crops = device_crops.crop(images.take(items), boxes, shape, interpolation).cpu().numpy()

    for item, box, crop in zip(items, boxes.tolist(), crops, strict=True):
        left, top, right, bottom = box
        expected = transforms.resize(pictures[item][top:bottom, left:right], *shape, interpolation)
        assert np.abs(crop.astype(int) - expected).max() <= 2, (sizes[item], box)


@pytest.fixture
def mixed_files(tmp_path):
    """Smooth pictures, saved in ways that the GPU's decoder takes, and in some others."""
    rotated = Image.Exif()
    rotated[0x0112] = 6
    ways = {
        "plain.jpg": ("RGB", {}),
        "full-colour.jpg": ("RGB", {"subsampling": 0}),
        "half-colour.jpg": ("RGB", {"subsampling": 1}),
        "rgb.jpg": ("RGB", {"keep_rgb": True}),
        "restarts.jpg": ("RGB", {"restart_marker_rows": 1}),
        "grey.jpg": ("L", {}),
        "cmyk.jpg": ("CMYK", {}),
        "progressive.jpg": ("RGB", {"progressive": True}),
        "rotated.jpg": ("RGB", {"exif": rotated}),
        "lossless.png": ("RGB", {}),
    }
    random = np.random.default_rng(0)
    for split in ("train", "val"):
        for number, (name, (mode, options)) in enumerate(ways.items()):
            coarse = Image.fromarray(random.integers(0, 256, (3, 4, 3), dtype=np.uint8))
            path = tmp_path / split / f"class{number % 2}" / name
            path.parent.mkdir(parents=True, exist_ok=True)
            coarse.resize((151 + 9 * number, 120)).convert(mode).save(path, quality=95, **options)
    return list_images(tmp_path).train


def test_the_gpu_decodes_only_baseline_ycbcr_files(mixed_files):
    decoded_there = set()
    for item in range(len(mixed_files)):
        jpeg = transforms.read_plain_jpeg(mixed_files.file(item))
        if jpeg and gpu_batches.suits_nvjpeg(jpeg[0]):
            decoded_there.add(os.path.basename(mixed_files.path(item)))
    assert decoded_there == {"plain.jpg", "full-colour.jpg", "half-colour.jpg", "restarts.jpg"}


def load_epoch(config, group, split, kind, first_step=0):
    samples = sampler.order_batches(config, len(split), 0, 0, 1, first_step=first_step)
    batches = list(training_input.open_loader(config, group, split, kind).batches(samples))
    return [torch.cat(part).cpu() for part in zip(*batches, strict=True)]


@pytest.mark.parametrize("kind", ["resident", "nvjpeg"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"flip_vertical": True, "interpolation": "bicubic", "workers": 3},
        {"start_size": 16, "flip": False, "flip_vertical": True},
        {"whole_picture": True, "aspect_ratio": 4.0, "image_size": 64},
    ],
)
def test_the_batches_are_those_of_the_host(group, mixed_files, kind, changes):
    config = replace(CONFIG, **changes)
    items, pixels, labels, draws = load_epoch(config, group, mixed_files, kind)
    expected = load_epoch(config, group, mixed_files, "cpu")
    assert set(items.tolist()) == set(range(len(mixed_files)))
    assert all(map(torch.equal, (items, labels, draws), (expected[0], *expected[2:])))
    errors = (pixels.int() - expected[1]).abs().flatten(1)
    # nvJPEG enlarges the colour planes in another way than libjpeg does.
    is_other_decoder = kind == "nvjpeg" and DEVICE == "cuda"
    assert errors.max() <= (12 if is_other_decoder else 2)
    assert errors.float().mean(1).max() < (1.5 if is_other_decoder else 0.3)
    resumed = load_epoch(config, group, mixed_files, kind, first_step=1)
    assert torch.equal(resumed[1], pixels[config.batch_size :])


def test_a_resident_set_takes_the_shrunk_images_of_the_cache(group, mixed_files, tmp_path):
    config = replace(CONFIG, cache=True, cache_size=30, cache_dir=tmp_path / "cache")
    resident, host = (load_epoch(config, group, mixed_files, kind) for kind in ("resident", "cpu"))
    assert (resident[1].int() - host[1]).abs().max() <= 2
    decoded = cache.open_cache(config, mixed_files)
    size = sum(decoded[item].size for item in range(len(mixed_files)))
    assert training_input._count_decoded_bytes(config, mixed_files) == pytest.approx(size, rel=0.01)


@pytest.mark.parametrize("kind", ["resident", "nvjpeg"])
def test_a_damaged_file_is_named(group, sample, tmp_path, kind):
    split = list_images(shutil.copytree(sample, tmp_path / "data")).train
    os.truncate(split.path(3), 900)
    with pytest.raises(UsageError, match=f"^cannot read {split.path(3)}"):
        load_epoch(CONFIG, group, split, kind)


def describe_machine(*, memory, kind="cuda"):
    return SimpleNamespace(device=SimpleNamespace(kind=kind, total_bytes=lambda: memory))


@pytest.mark.parametrize(
    ("changes", "machine", "expected"),
    [
        ({}, {"memory": 2**30}, "resident"),
        ({}, {"memory": 2**22}, "cpu"),
        ({"loader": "nvjpeg"}, {"memory": 2**22}, "nvjpeg"),
        ({"mixup": 0.2}, {"memory": 2**30}, "cpu"),
        ({"stage": "finetune"}, {"memory": 2**30}, "cpu"),
        ({"epochs": 1, "fit_classifier": True}, {"memory": 2**30}, "cpu"),
        ({"loader": "cpu"}, {"memory": 2**30}, "cpu"),
        ({}, {"memory": 2**30, "kind": "npu"}, "cpu"),
    ],
)
def test_the_default_loader(mixed_files, changes, machine, expected):
    config = replace(Config(batch_size=2), **changes)
    assert training_input.choose(config, describe_machine(**machine), mixed_files) == expected


@pytest.mark.parametrize(
    ("changes", "machine", "cause"),
    [
        ({"loader": "nvjpeg"}, {"memory": 2**30, "kind": "cpu"}, "needs a GPU"),
        ({"loader": "nvjpeg", "cutmix": 1.0}, {"memory": 2**30}, "CutMix"),
        ({"loader": "resident"}, {"memory": 2**20}, "the GPU's memory"),
    ],
)
def test_a_loader_that_cannot_work_is_refused(mixed_files, changes, machine, cause):
    with pytest.raises(UsageError, match=cause):
        training_input.choose(replace(CONFIG, **changes), describe_machine(**machine), mixed_files)


def test_shared_memory_is_counted_for_all_ranks(monkeypatch, mixed_files):
    eight_gigabytes = SimpleNamespace(total=8 * 2**30, used=0, free=8 * 2**30)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: eight_gigabytes)
    config = Config(batch_size=256, workers=16)
    cpu = device.Device("cpu")
    assert workers.count_workers(config, ProcessGroup(cpu)) == 15
    with pytest.raises(UsageError, match=r"120 loader processes need 13230 MB.*--shm-size 13g"):
        Loader(config, ProcessGroup(cpu, size=8, ranks_on_machine=8), mixed_files)
