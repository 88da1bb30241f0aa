"""WebDataset and Parquet shards list as the folders that they were packed from."""

import gzip
import json
import pickle

import numpy as np
import pytest

from common.errors import UsageError
from common.images import inspection
from common.images.decoding import BadImageError
from common.images.listing.image_folders import list_images
from tests import shards


def as_json(file, _):
    return ".json", json.dumps({"width": 3, "label": file.parent.name})


PACKINGS = {
    "cls": shards.as_tar,
    "json": lambda *p: shards.as_tar(*p, as_json, "./{1}-{0}"),
    "txt": lambda *p: shards.as_tar(*p, lambda f, _: (".txt", f"\ufeff{f.parent.name}\r\n")),
    "folders": lambda *p: shards.as_tar(*p, lambda *_: ("", "")),
    "parquet": lambda *p: pytest.importorskip("pyarrow") and shards.as_parquet(*p),
}


@pytest.mark.parametrize("packing", PACKINGS)
def test_shards_give_the_classes_order_and_pixels_of_the_folders(sample, tmp_path, packing):
    ours, theirs = list_images(PACKINGS[packing](sample, tmp_path)), list_images(sample)
    assert ours.classes == theirs.classes
    for one, other in ((ours.train, theirs.train), (ours.val, theirs.val)):
        one = pickle.loads(pickle.dumps(one))  # as a loader's process may get it
        assert one.labels.tolist() == other.labels.tolist()
        assert one.fingerprints.marks == other.fingerprints.marks
        assert all(np.array_equal(one.image(i), other.image(i)) for i in range(len(other)))
    assert not inspection.overlap(ours.train, ours.val)


def test_bare_indices_are_numbers_or_take_the_names_of_a_class_list(sample, tmp_path):
    root, names = shards.as_tar(sample, tmp_path, key="{0}-{1}"), list_images(sample).classes
    assert list_images(root).classes == ["0", "1", "2", "3"]
    named = list_images(root, classes=names, training=False)
    assert named.val.labels.tolist() == list_images(sample).val.labels.tolist()
    with pytest.raises(UsageError, match="not one of the 2 classes"):
        list_images(root, classes=names[:2])


def test_one_split_is_divided_as_its_folders_are(sample, tmp_path):
    root = shards.as_tar(sample, tmp_path)
    for file in root.glob("*val*"):
        file.unlink()
    ours, theirs = list_images(root), list_images(sample / "train")
    assert ours.val.fingerprints.marks == theirs.val.fingerprints.marks != []
    assert len(list_images(root, training=False).val) == 20


def test_a_changed_image_changes_the_identity(sample, tmp_path):
    picture = next(sample.glob("train/*/*")).read_bytes()
    identities = []
    for content in (picture, picture[:-1] + b"\0"):
        members = {f"{label}/{n}.png": picture for label in "ab" for n in range(3)}
        shards.write_tar(tmp_path / "0.tar", members | {"a/0.png": content})
        identities.append(list_images(tmp_path).identity())
    assert identities[0] != identities[1]


@pytest.mark.parametrize(
    ("damage", "named"),
    [
        (lambda file: file.write_bytes(file.read_bytes()[:3000]), "set-train-000000.tar"),
        (lambda file: file.write_bytes(file.read_bytes().rstrip(b"\0")[:-1]), "set-train-0"),
        (lambda file: file.write_bytes(gzip.compress(file.read_bytes())), "gunzip"),
        (lambda file: file.rename(file.with_name("more.tar")), "of no split"),
    ],
)
def test_a_shard_that_cannot_be_used_is_named(sample, tmp_path, damage, named):
    damage(shards.as_tar(sample, tmp_path) / "set-train-000000.tar")
    with pytest.raises(UsageError, match=named):
        list_images(tmp_path)


def test_captions_and_absent_labels_are_refused_and_a_bad_image_is_named(tmp_path):
    members = {f"{n}.jpg": b"no picture" for n in range(30)}
    shards.write_tar(tmp_path / "0.tar", members)
    with pytest.raises(UsageError, match="no labelled image"):
        list_images(tmp_path)
    shards.write_tar(tmp_path / "0.tar", members | {f"{n}.txt": b"a %d" % n for n in range(30)})
    with pytest.raises(UsageError, match="not captions"):
        list_images(tmp_path)
    shards.write_tar(tmp_path / "0.tar", members | {f"{n}.cls": b"%d" % (n % 2) for n in range(30)})
    with pytest.raises(BadImageError, match=r"0\.tar/\d+\.jpg"):
        list_images(tmp_path).train.image(0)


def test_parquet_passes_over_an_unlabelled_test_split_and_bounds_its_memory(
    sample, tmp_path, monkeypatch
):
    pytest.importorskip("pyarrow")
    from common.images.listing import parquet

    rows, classes = shards.rows_of(sample / "train")
    shards.write_parquet(tmp_path / "train.parquet", rows, classes, row_group_size=2)
    shards.write_parquet(tmp_path / "test.parquet", [(file, -1) for file, _ in rows], classes)
    monkeypatch.setattr(parquet, "_CACHE_BYTES", 1)
    data = list_images(tmp_path)
    assert (len(data.train), len(data.val)) == (16, 4)
    assert all(map(data.train.image, range(16))) and len(parquet._groups) == 1
    monkeypatch.setattr(parquet, "MAX_GROUP_BYTES", 10)
    with pytest.raises(UsageError, match="row_group_size"):
        list_images(tmp_path)


def test_two_classes_of_one_name_stay_apart(sample, tmp_path):
    pytest.importorskip("pyarrow")
    rows, _ = shards.rows_of(sample / "train")
    shards.write_parquet(tmp_path / "all.parquet", rows, ["crane", "owl", "crane", "tit"])
    data = list_images(tmp_path)
    assert data.classes[::2] == ["crane", "crane (2)"] and set(data.train.labels) == {0, 1, 2, 3}
