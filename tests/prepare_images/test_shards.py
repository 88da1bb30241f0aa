"""WebDataset and Parquet shards list as the folders that they were packed from."""

import gzip
import json
import pickle
import tarfile

import numpy as np
import pytest

from common.errors import UsageError
from common.images.reading.decoding import BadImageError
from tests import shards
from tests.pictures import begin, list_images, load, tree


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
        assert one.sized_digests == other.sized_digests
        assert all(np.array_equal(one.image(i), other.image(i)) for i in range(len(other)))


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
    ours, theirs = load(root), load(sample / "train")
    assert ours.val.sized_digests == theirs.val.sized_digests != []
    assert len(load(root, training=False).val) == 20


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
    from prepare_images.shards import row_groups

    rows, classes = shards.rows_of(sample / "train")
    shards.write_parquet(tmp_path / "train.parquet", rows, classes, row_group_size=2)
    shards.write_parquet(tmp_path / "test.parquet", [(file, -1) for file, _ in rows], classes)
    data = load(tmp_path, group_similar=False)
    assert (len(data.train), len(data.val)) == (16, 4)
    assert all(map(data.train.image, range(16)))
    monkeypatch.setattr(row_groups, "MAX_GROUP_BYTES", 10)
    with pytest.raises(UsageError, match="row_group_size"):
        list_images(tmp_path)


def test_two_classes_of_one_name_stay_apart(sample, tmp_path):
    pytest.importorskip("pyarrow")
    rows, _ = shards.rows_of(sample / "train")
    shards.write_parquet(tmp_path / "all.parquet", rows, ["crane", "owl", "crane", "tit"])
    data = list_images(tmp_path)
    assert data.classes[::2] == ["crane", "crane (2)"] and set(data.train.labels) == {0, 1, 2, 3}


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        ("train-0-of-2 train-1-of-2 train-0-of-1", "two exports"),
        ("train-0-of-3 train-2-of-3", "2 of the 3 shards"),
        ("00000 00001 00003", "number 2 is missing"),
        ("large/train small/train", "one set at two sizes"),
    ],
)
def test_stale_missing_and_doubled_shards_are_refused(tmp_path, names, cause):
    for name in names.split():
        shards.write_tar(tmp_path / f"{name}.tar", {"a/1.jpg": b"1", "b/2.jpg": b"2"})
    with pytest.raises(UsageError, match=cause):
        list_images(tmp_path)


def test_a_table_beside_a_tar_is_passed_over_and_a_link_in_it_is_its_picture(tmp_path):
    shards.write_tar(tmp_path / "0.tar", {"a/1.jpg": b"one", "b/2.jpg": b"two"})
    (tmp_path / "0.parquet").touch()
    with tarfile.open(tmp_path / "0.tar", "a") as archive:
        link = tarfile.TarInfo("b/3.jpg")
        link.type, link.linkname = tarfile.SYMTYPE, "2.jpg"
        archive.addfile(link)
    train = list_images(tmp_path).train
    assert [train.file(item).read_bytes() for item in range(3)] == [b"one", b"two", b"two"]


def test_parquet_with_two_columns_of_labels_or_with_paths_alone(tmp_path):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    labels = {"fine_label": ["pug", "manx", "collie"], "coarse_label": ["dog", "cat", "dog"]}
    pq.write_table(pa.table({"image": [b"1", b"2", b"3"]} | labels), tmp_path / "train.parquet")
    assert list_images(tmp_path, label_column="coarse_label").classes == ["cat", "dog"]
    with pytest.raises(UsageError, match="--label-column"):
        list_images(tmp_path)
    names = ["images/1.jpg", "images/2.jpg"]
    pq.write_table(pa.table({"path": names, "label": ["b", "a"]}), tmp_path / "train.parquet")
    assert list_images(tree(tmp_path, *names)).train.labels.tolist() == [1, 0]


@pytest.mark.parametrize("compression", ["none", "snappy"])
def test_a_parquet_image_is_read_without_its_row_group(sample, tmp_path, monkeypatch, compression):
    pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
    contents = [file.read_bytes() for file in sorted(sample.glob("train/*/*"))]

    def listed(images):
        table = pa.table({"image": images, "label": [n // 5 for n in range(20)]})
        pq.write_table(table, tmp_path / "train.parquet", 8, compression=compression)
        list_images(tmp_path)
        with monkeypatch.context() as patch:
            patch.delattr(pq.ParquetFile, "read_row_group")
            train = list_images(tmp_path).train
            return [train.file(item) for item in range(20)]

    for images in (contents, contents[::-1]):  # the second replaces the shard
        members = listed(images)
        assert [member.read_bytes() for member in members] == images
    (copy,) = {member.copy for member in members}
    assert (copy is None) == (compression == "none")


@pytest.mark.parametrize("damaged", ["images", "places.npy"])
def test_a_damaged_copy_of_a_shard_is_made_again_also_for_a_run_that_resumes(
    sample, tmp_path, damaged
):
    pytest.importorskip("pyarrow")
    first = load(root := shards.as_parquet(sample, tmp_path / "data"))
    run = begin(tmp_path / "run", first)
    for flags in ({}, {"out": run}):
        file = first.train.file(0).copy.with_name(damaged)
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        again = load(root, **flags)
        assert again.identity() == first.identity()
        assert all(map(again.train.image, range(len(again.train))))


def test_uncompressed_parquet_needs_no_cache(sample, tmp_path, monkeypatch):
    pytest.importorskip("pyarrow")
    rows, classes = shards.rows_of(sample / "train")
    (tmp_path / "cache").write_text("not a folder")
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    shards.write_parquet(tmp_path / "a/all.parquet", rows, classes, compression="none")
    assert len(load(tmp_path / "a", group_similar=False).val) == 4
    shards.write_parquet(tmp_path / "b/all.parquet", rows, classes, compression="snappy")
    with pytest.raises(UsageError, match="REPRISE_CACHE"):
        load(tmp_path / "b")
