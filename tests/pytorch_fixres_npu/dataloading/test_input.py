"""The sampler and the transforms, against the published rules and torchvision."""

import itertools
import os
import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional as tv

from common.errors import UsageError
from common.images.reading import decoding
from pytorch_fixres_npu.config import DEVIATION, MEAN, Config
from pytorch_fixres_npu.dataloading import augment, cache, sampler, transforms
from pytorch_fixres_npu.dataloading.batches import Batches
from pytorch_fixres_npu.dataloading.loader import Loader
from pytorch_fixres_npu.distributed.device import Device
from pytorch_fixres_npu.distributed.process_group import ProcessGroup
from pytorch_fixres_npu.engine import optimizers
from tests.pictures import list_images

PUBLISHED = Config(replicas=8)
CPU = ProcessGroup(Device("cpu"))


def draw_noise(width, height, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)


def test_repeated_augmentation_as_published():
    config = Config(replicas=4, batch_size=3)
    ranks = [list(sampler.order_batches(config, 12, 0, rank, 4)) for rank in range(4)]
    by_rank = [[sample for batch in batches for sample in batch] for batches in ranks]
    samples = [sample for together in zip(*by_rank, strict=True) for sample in together]
    entries = [sample.item for sample in samples]
    assert len(entries) == 36 and entries[24:] == entries[:12]
    assert entries[0:24:3] == entries[1:24:3] == entries[2:24:3]
    assert set(Counter(entries[:24]).values()) == {3}
    assert len({sample.draw for sample in samples}) == 36
    alone = list(sampler.order_batches(config, 12, 0, 0, 1))
    assert alone == [batch for step in zip(*ranks, strict=True) for batch in step]
    assert sampler.count_steps(PUBLISHED, 1281167) == 5005


def test_fine_tuning_sees_each_image_once_in_a_new_order():
    config = Config(stage="finetune", batch_size=5)
    first, second = (
        [s.item for batch in sampler.order_batches(config, 20, epoch, 0, 1) for s in batch]
        for epoch in (0, 1)
    )
    assert sorted(first) == sorted(second) == list(range(20)) and first != second


def test_learning_rates():
    stepped = [optimizers.learning_rate(PUBLISHED, epoch * 7, 7) for epoch in (0, 29, 30, 119)]
    assert stepped == pytest.approx([0.16, 0.16, 0.016, 0.00016])
    finetune = replace(PUBLISHED, stage="finetune", lr=1e-3)
    assert optimizers.learning_rate(finetune, 0, 7) == pytest.approx(0.008)
    cosine = Config(schedule="cosine", epochs=11, warmup_epochs=1, lr=1)
    rates = [optimizers.learning_rate(cosine, step, 10) for step in (0, 9, 60, 110)]
    assert rates == pytest.approx([0.1, 1, 0.5, 0])


def test_flip_jitter_and_normalisation_match_torchvision_in_every_order():
    adjust = (tv.adjust_brightness, tv.adjust_contrast, tv.adjust_saturation)
    random, pixels, draws, expected = np.random.default_rng(0), [], [], []
    for number, kinds in enumerate(itertools.permutations(range(3))):
        turns = list(zip(kinds, random.uniform(0.5, 1.5, 3), strict=True))
        pixels.append(draw_noise(9, 9, number))
        draws.append(augment.encode(turns, flip=bool(number % 2)))
        image = tv.to_tensor(pixels[-1])
        image = tv.hflip(image) if number % 2 else image
        for kind, factor in turns:
            image = adjust[kind](image, factor)
        expected.append(tv.normalize(image, MEAN, DEVIATION))
    batch = (torch.from_numpy(np.stack(part)) for part in (pixels, draws))
    actual = augment.Augment(torch.channels_last)(*batch)
    torch.testing.assert_close(actual, torch.stack(expected), rtol=0, atol=1e-5)


def test_each_image_has_its_own_draw():
    draws = np.array([augment.draw(np.random.default_rng(n), 0.3) for n in range(600)])
    factors = draws[:, 1::3]
    assert (factors.min(), factors.max()) == pytest.approx((0.7, 1.3), abs=0.01)
    assert draws[:, 0].mean() == pytest.approx(0.5, abs=0.06)
    assert (draws[:, 2::3] != 0).mean(axis=0) == pytest.approx([1 / 3] * 3, abs=0.06)


@pytest.mark.parametrize("resize", ["height", "shorter"])
@pytest.mark.parametrize(("width", "height"), [(500, 375), (301, 777), (40, 41)])
def test_the_test_transform_matches_torchvision(resize, width, height):
    pixels = draw_noise(width, height)
    size = [109, int(109 * width / height)] if resize == "height" else [109]
    expected = np.asarray(tv.center_crop(tv.resize(Image.fromarray(pixels), size), [96, 96]))
    actual = transforms.centre_crop(Config(image_size=96, resize=resize), pixels)
    assert np.abs(actual.astype(int) - expected).max() <= 2  # noise shows any lack of antialiasing


def test_v2_moves_the_crop_to_the_margins():
    pixels, config = draw_noise(100, 64), Config(image_size=56)
    assert np.array_equal(transforms.centre_crop(config, pixels, -1), pixels[4:60, :56])
    assert np.array_equal(transforms.centre_crop(config, pixels, 1), pixels[4:60, 44:])


def test_the_awkward_files_decode_as_in_every_app(real_data):
    paths = [
        p for p in (real_data / "awkward").iterdir() if p.suffix.lower() in decoding.EXTENSIONS
    ]
    assert len(paths) > 10
    for path in paths:
        difference = transforms.read(path).astype(int) - np.asarray(decoding.decode(path))
        assert np.abs(difference).max() <= 1, path


def epoch(config, split, decoded=None):
    plan = sampler.order_batches(config, len(split), 0, 0, 1)
    batches = list(Loader(config, CPU, split, Batches(config, split, decoded)).batches(plan))
    return [torch.cat(part) for part in zip(*batches, strict=True)]


def test_workers_and_the_cache_change_no_pixel(sample, tmp_path):
    config = Config(image_size=24, batch_size=4, cache_dir=tmp_path / "cache")
    split = list_images(shutil.copytree(sample, tmp_path / "data")).train
    plain = epoch(config, split)
    assert plain[1].dtype == torch.uint8
    cached = epoch(replace(config, workers=3), split, cache.open_cache(config, split))
    assert all(map(torch.equal, plain, cached))
    os.truncate(next(config.cache_dir.rglob("pixels")), 100)
    assert all(map(torch.equal, plain, epoch(config, split, cache.open_cache(config, split))))
    assert cache.open_cache(replace(config, cache_size=24), split)[0].shape == (24, 28, 3)
    Image.new("RGB", (5, 4)).save(split.path(0))
    next_run = list_images(tmp_path / "data").train
    assert cache.open_cache(config, next_run)[0].shape == (4, 5, 3)


def test_a_bad_file_is_named_from_a_worker_and_leaves_no_cache(sample, tmp_path):
    config = Config(image_size=24, batch_size=4, repeats=1, workers=2, cache_dir=tmp_path / "cache")
    split = list_images(shutil.copytree(sample, tmp_path / "data")).train
    os.truncate(split.path(3), 900)
    for attempt in (epoch, cache.open_cache):
        with pytest.raises(UsageError, match=f"^cannot read {split.path(3)}"):
            attempt(config, split)
    assert not [path for path in config.cache_dir.iterdir() if path.is_dir()]
