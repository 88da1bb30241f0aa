"""Groups, copies, and the digests by which they are known."""

import io
import os
import time

import numpy as np
import pytest
from PIL import Image

from common.data import copies, digests, groups
from common.errors import UsageError
from tests.pictures import picture


def grouped(pattern, rule=None, **columns):
    """Two classes of 12 sources with 3 examples each."""
    rows = [
        (name, 12 * k + n, i) for k, name in enumerate("ab") for n in range(12) for i in range(3)
    ]
    paths = [pattern.format(c=c, n=n, i=i, all=3 * n + i) for c, n, i in rows]
    cells = {title: [own.format(n=n, i=i) for _, n, i in rows] for title, own in columns.items()}
    keys = groups.find(groups.Clues(paths, [c for c, _, _ in rows], cells), rule).keys
    return [keys.index(key) if key else item for item, key in enumerate(keys)]


BY_SOURCE, NONE = [item // 3 * 3 for item in range(72)], list(range(72))


@pytest.mark.parametrize(
    "pattern",
    [
        "{c}/Mrs {n}/{i}",
        "{c}/patient{n:03}_frame{i:02}",
        "{c}/sub-x{n}_ses-{i}_T1w",
        "{c}/IMG_{n}_jpg.rf.{all:032x}",
        "{c}/video{n}/{i}",
        "{c}/{n:04}_slice_{i}",
    ],
)
def test_groups_are_found_in_folders_and_names(pattern):
    assert grouped(pattern) == BY_SOURCE and grouped(pattern, "none") == NONE


@pytest.mark.parametrize(
    "pattern",
    ["{c}/cat_{all:03}", "{c}/{c}_{all}", "{c}/images/{all}", "{c}/IMG_2024_{all:04}", "{c}/{all}"],
)
def test_numbered_pictures_are_no_groups(pattern):
    assert grouped(pattern) == NONE


def test_a_column_is_found_by_its_title_or_named():
    assert grouped("{all}", patient_id="P{n}", width="{i}") == BY_SOURCE
    assert (
        grouped("{all}", tile="{n}") == NONE and grouped("{all}", "Tile", tile="{n}") == BY_SOURCE
    )
    assert grouped("{all}", patient_id="unknown") == NONE


def test_a_table_or_a_pattern_must_cover_every_example(tmp_path):
    rows = "".join(f"a;{item}.jpg;t{item // 3};{item % 2}\r\n" for item in range(72))
    (table := tmp_path / "t.csv").write_text(f"label;file;tile;camera\r\n{rows}", "utf-8-sig")
    assert grouped("{c}/{all}", f"{table}:tile") == grouped("{c}/x{n}y{i}", r"x(\d+)") == BY_SOURCE
    for rule, cause in ((str(table), ":TITLE"), ("^1", "no group for"), ("(", "regular")):
        with pytest.raises(UsageError, match=cause):
            grouped("{c}/{all}", rule)


def pairs_among(images, place):
    values = [np.asarray(image.convert("YCbCr")) for image in images]
    return copies.find(place, [f"{place}{n}" for n in range(len(values))], values.__getitem__).pairs


@pytest.mark.parametrize(("size", "quality"), [((160, 120), 70), ((80, 60), 90), ((240, 180), 85)])
def test_a_picture_that_is_resized_and_saved_again_is_a_copy(tmp_path, size, quality):
    images = [picture(seed, (160, 120)) for seed in range(30)]
    for image in images[:10]:
        image.resize(size).save(content := io.BytesIO(), "JPEG", quality=quality)
        images.append(Image.open(content))
    assert sorted(pairs_among(images, tmp_path)) == [[n, 30 + n] for n in range(10)]


def test_one_product_on_one_conveyor_is_no_copy(tmp_path):
    scene, random = np.asarray(picture(0, (8, 8)).resize((96, 96))), np.random.default_rng(0)
    shots = [(scene + random.normal(0, 4, (96, 96, 1))).clip(0, 255) for _ in range(40)]
    assert pairs_among([Image.fromarray(s.astype(np.uint8)) for s in shots], tmp_path) == []


def test_a_file_is_hashed_once_and_again_after_any_write(tmp_path, monkeypatch):
    (file := tmp_path / "a").write_bytes(b"one")
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    first, before = digests.of_files(tmp_path, ["a"]), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "mark_of", None)
        assert digests.of_files(tmp_path, ["a"]) == first
    time.sleep(0.02)
    file.write_bytes(b"two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.of_files(tmp_path, ["a"]) == [f"3:{digests.of_bytes(b'two')}"] != first
