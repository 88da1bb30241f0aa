"""One rank lists and fingerprints the images, and what it has found is kept."""

import os
import pickle
import shutil
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import pytest

from common.data import digests
from common.deploy.predict import SingleProcess
from common.images import classification, index, sides, splits
from common.images.classification import load_images
from paddle_resnet.config import Config


@pytest.fixture
def config(sample, tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    return Config(data=shutil.copytree(sample, tmp_path / "data"))


def counted(monkeypatch, owner, name):
    calls, original = Counter(), getattr(owner, name)

    def counting(first, *others, **options):
        calls[str(first)] += 1
        return original(first, *others, **options)

    monkeypatch.setattr(owner, name, counting)
    return calls


def on_ranks(config, size):
    barrier, values = threading.Barrier(size), [None] * size

    def load(rank):
        def total(own):
            values[rank] = own
            barrier.wait(30)
            result = sum(values)
            barrier.wait(30)
            return result

        group = SimpleNamespace(rank=rank, size=size, is_main=rank == 0, info=print)
        group.all_reduce_sum, group.barrier = total, lambda: total(0)
        return load_images(config, group)

    with ThreadPoolExecutor(size) as pool:
        return list(pool.map(load, range(size)))


def test_four_ranks_read_each_files_status_once_in_all(config, monkeypatch, tmp_path):
    calls, listings = (
        counted(monkeypatch, os, "stat"),
        counted(monkeypatch, classification, "list_images"),
    )
    first, *others = on_ranks(config, 4)
    assert [count for name, count in calls.items() if name.endswith(".jpg")] == [1] * 32
    assert listings.total() == 1 and all(data.index() == first.index() for data in others)
    assert [file.suffix for file in (tmp_path / "cache/index").iterdir()] == [".index"]


def test_ranks_without_a_cache_do_the_work_themselves(config, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    first, second = on_ranks(config, 2)
    assert first.identity() == second.identity() and len(first.train) == 20


def test_a_second_start_divides_and_decodes_nothing_unless_it_has_changed(config, monkeypatch):
    config, (good, bad, *_) = (
        replace(config, skip_bad_files=True, group_by="none"),
        config.data.glob("train/*/*"),
    )
    bad.write_bytes(b"no picture")
    first = load_images(config, SingleProcess())
    divisions, decoded = (
        counted(monkeypatch, sides, "divide"),
        counted(monkeypatch, splits, "decode"),
    )
    again = load_images(config, SingleProcess())
    assert not (divisions or decoded) and (again.skipped, again.identity()) == (1, first.identity())
    good.write_bytes(good.read_bytes() + b"\0")
    assert load_images(config, SingleProcess()).identity() != first.identity()
    assert set(decoded) == {str(good), str(bad)}
    load_images(replace(config, group_by=None), SingleProcess())
    assert divisions.total() == 2


def test_a_damaged_index_is_made_again_and_one_with_code_is_not_run(config, tmp_path):
    identity = load_images(config, SingleProcess()).identity()
    (file,) = tmp_path.glob("cache/index/*.index")
    file.write_bytes(file.read_bytes()[:-20])
    assert load_images(config, SingleProcess()).identity() == identity
    index._write(file, os.getcwd)
    with pytest.raises(pickle.UnpicklingError):
        index._read(file)
