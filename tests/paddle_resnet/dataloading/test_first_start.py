"""DALI needs each image's size beforehand, and no device waits for a pass that could be spared."""

from collections import Counter

import pytest

from common.data import digests, order
from common.images import classification
from common.images.reading import decoding
from paddle_resnet import cli
from paddle_resnet.config import Config
from paddle_resnet.dataloading.loader import Loader
from paddle_resnet.distributed.process_group import ProcessGroup
from tests.paddle_resnet.dataloading.test_loaders import needs_dali
from tests.pictures import in_this_process, picture

pytestmark = needs_dali
TRAINING_IMAGES = 20


@pytest.fixture
def photos(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    for number in range(TRAINING_IMAGES + 2):
        split = "train" if number < TRAINING_IMAGES else "val"
        path = tmp_path / "photos" / split / f"class{number % 2}" / f"{number}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        picture([number]).save(path)
    with in_this_process():
        yield tmp_path / "photos"


@pytest.fixture
def reads(monkeypatch):
    """How often Python has read each image. DALI's reading is not counted."""
    counts = Counter()
    read = decoding._read

    def count(path):
        counts[str(path)] += 1
        return read(path)

    monkeypatch.setattr(decoding, "_read", count)
    return counts


def load_first_epoch(photos):
    config = Config(data=photos, out=photos.with_name("run"), loader="dali", batch_size=4)
    group = ProcessGroup()
    split = classification.load_for_training(config, group).finetune_split
    samples = order.draw_training_batches(len(split), 4, 1, 0, 0, 0, 1)
    return list(Loader(config, group).load_batches(split, samples))


def test_a_first_start_reads_each_file_once(photos, reads):
    assert len(load_first_epoch(photos)) == TRAINING_IMAGES / 4
    assert list(reads.values()) == [1] * (TRAINING_IMAGES + 2)


def test_a_start_after_fetch_reads_no_file(photos, reads):
    assert cli.main(["fetch", "--data", str(photos)]) == 0
    reads.clear()
    assert len(load_first_epoch(photos)) == TRAINING_IMAGES / 4
    assert not reads


@pytest.mark.parametrize("command", ["benchmark", "train.py --benchmark --run-scope train_only"])
def test_a_benchmark_reads_only_the_images_that_it_times(photos, reads, run, command):
    network = "--model-arch-name ResNet8 --image-shape 3,16,16 --eager --device cpu"
    steps = "--batch-size 2 --benchmark-warmup-steps 1 --benchmark-steps 2"
    run(f"{command} --data {photos} --loader dali {network} {steps}")
    assert list(reads.values()) == [1] * 6
