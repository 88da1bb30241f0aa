from dataclasses import replace
from pathlib import Path

import pytest

from common.errors import UsageError
from tests.pictures import begin, list_images, load, tree


def labelled(split):
    return dict(zip(split.files, split.labels.tolist(), strict=True))


def test_folders_as_people_have_them(tmp_path):
    root = tree(
        tmp_path / "data",
        *("Train/ant/1.JPG", "Train/big cat/deep/2.png", "Train/caf\u00e9/3.jpeg"),
        *("Train/ant/._1.JPG", "Train/__MACOSX/x.jpg", "Train/ant/a.txt", "Train/ant/b.CR2"),
        *("Validation/Cafe\u0301/4.jpg", "Validation/ant/.DS_Store"),
    )
    (root / "Validation/big cat").symlink_to(tree(tmp_path / "elsewhere", "5.jpg"))
    (root / "Train/ant/loop").symlink_to(root / "Train")
    data = list_images(root)
    assert data.classes == ["ant", "big cat", "caf\u00e9"]
    assert labelled(data.train) == {"ant/1.JPG": 0, "big cat/deep/2.png": 1, "caf\u00e9/3.jpeg": 2}
    assert labelled(data.val) == {"Cafe\u0301/4.jpg": 2, "big cat/5.jpg": 1}
    assert data.notes == [
        f"Passed over {root / 'Train/ant/loop'}, a link to a folder above it",
        "Passed over files that are not images: 1 .txt, 1 .cr2",
    ]


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["val/1.jpg"], {}, "--val-labels"),
        (["val/c/1.jpg"], {}, "val/c is not one of the 2 classes"),
        (["val/a/1.jpg", "valid/a/1.jpg"], {}, "both val/ and valid/"),
        (["val/a/1.jpg"], {"val_fraction": 0.5}, "--val-fraction has no effect"),
    ],
)
def test_a_wrong_layout_names_the_remedy(tmp_path, names, options, message):
    with pytest.raises(UsageError, match=message):
        list_images(tree(tmp_path, "train/a/1.jpg", "train/b/1.jpg", *names), **options)


def test_a_flat_val_folder_with_kaggles_labels(tmp_path):
    tree(tmp_path, "train/n01440764/a.JPEG", "train/n02102040/b.JPEG", "val/v1.JPEG", "val/v2.JPEG")
    labels = tmp_path / "LOC_val_solution.csv"
    labels.write_text("ImageId,PredictionString\nv2,n01440764 1 2 3 4 \nv1,n02102040 5 6 7 8 \n")
    assert labelled(list_images(tmp_path, val_labels=labels).val) == {"v1.JPEG": 1, "v2.JPEG": 0}
    with pytest.raises(UsageError, match=r"no class for 1 images, such as v3\.JPEG"):
        list_images(tree(tmp_path, "val/v3.JPEG"), val_labels=labels)


def classes_in(root, *folders, classes="ab"):
    return tree(
        root, *(f"{f}/{name}/{n}.jpg" for f in folders for name in classes for n in range(5))
    )


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("Training", "Testing"),
        ("train", "test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("train_set", "Validation Set"),
        ("ILSVRC2012_img_train", "ILSVRC2012_img_val"),
        ("TrainImages", "val2017"),
    ],
)
def test_splits_under_their_usual_names(tmp_path, train, val):
    data = list_images(tree(classes_in(tmp_path, train, val), "annotations/all.json"))
    assert (data.train.root, data.val.root) == (tmp_path / train, tmp_path / val)
    assert (data.classes, len(data.train), len(data.val)) == (["a", "b"], 10, 10)
    assert all(f"{Path(name).name}/ is the" in data.notes[0] for name in (train, val))


@pytest.mark.parametrize(
    "classes", [["bus", "train"], ["invalid", "valid"], ["bus", "steam train", "test tube"]]
)
def test_classes_may_be_named_like_splits(tmp_path, classes):
    assert list_images(classes_in(tmp_path, ".", classes=classes)).classes == classes


def test_a_test_folder_is_named_and_can_be_evaluated(tmp_path):
    classes_in(tmp_path, "train", "val", "test")
    assert list_images(tmp_path).notes == ["test/ is not used here; eval --split test scores it"]
    for split in ("train", "val", "test"):
        assert load(tmp_path, False, eval_split=split).val.root == tmp_path / split


def test_an_unlabelled_test_folder_is_left_to_predict(tmp_path):
    data = load(tree(classes_in(tmp_path, "train"), "test/1.jpg"))
    assert (len(data.train), len(data.val)) == (8, 2) and "predict" in data.notes[0]
    with pytest.raises(UsageError, match="--val-labels"):
        list_images(tmp_path, training=False, split="test")


def test_numbered_classes_are_in_numeric_order_unless_weights_have_their_own(tmp_path):
    classes_in(tmp_path, "train", "val", classes=["1", "10", "2"])
    data = list_images(tmp_path)
    assert data.classes == ["1", "2", "10"] and labelled(data.val)["10/0.jpg"] == 2
    assert data.train.labels.tolist() == sorted(data.train.labels)
    earlier = begin(tmp_path / "run", replace(load(tmp_path), classes=["1", "10", "2"]))
    assert load(tmp_path, checkpoint=earlier, score_seen=True).classes == ["1", "10", "2"]
    assert labelled(list_images(tmp_path, classes=["10", "02", "01"]).val)["2/0.jpg"] == 1


def test_a_link_upwards_brings_no_other_split_in(tmp_path):
    classes_in(tmp_path, "train", "val")
    (tmp_path / "train/a/all").symlink_to("../..")
    (tmp_path / "train/top").symlink_to("..")
    data = list_images(tmp_path)
    assert (data.classes, len(data.train)) == (["a", "b"], 10)
    assert "train/a/all" in data.notes[0] and "train/top" in data.notes[1]


def test_tiny_imagenets_layout(tmp_path):
    tree(tmp_path, "train/a/images/1.jpg", "train/b/images/2.jpg", "val/images/v.jpg")
    (table := tmp_path / "val/val_annotations.txt").write_text("v.jpg\tb\t0\t1\t44\t62\n")
    assert labelled(list_images(tmp_path, val_labels=table).val) == {"images/v.jpg": 1}
    with pytest.raises(UsageError, match="--val-labels"):
        list_images(tmp_path)


def test_kaggles_layout_with_a_table_for_training(tmp_path):
    tree(tmp_path, *(f"{f}_images/{n}.jpg" for f in ("train", "test") for n in range(11)))
    rows = "".join(f"{n},{('pug', 'Collie')[n % 2]}\n" for n in range(10))
    (table := tmp_path / "train.csv").write_text(f"id,breed\n{rows}")
    data = load(tmp_path, train_labels=table)
    assert data.classes == ["Collie", "pug"] and (len(data.train), len(data.val)) == (8, 2)
    assert labelled(data.train) | labelled(data.val) == {f"{n}.jpg": 1 - n % 2 for n in range(10)}
    assert any("names 10 of 11 images" in note for note in data.notes)
    with pytest.raises(UsageError, match="--train-labels"):
        list_images(tmp_path)


def test_two_tables_over_one_folder_and_one_table_over_two(tmp_path):
    one, both = tree(tmp_path / "one", *(f"images/{n}.jpg" for n in "xyz")), tmp_path / "both.csv"
    (one / "t.csv").write_text("x.jpg,10\ny.jpg,2.0\n")
    (one / "v.csv").write_text("z.jpg,10\n")
    data = list_images(one, train_labels=one / "t.csv", val_labels=one / "v.csv")
    assert (data.classes, labelled(data.val)) == (["2", "10"], {"images/z.jpg": 1})
    both.write_text("path,label\ntrain/1.jpg,a\ntrain/2.jpg,b\nval/1.jpg,b\n")
    two = tree(tmp_path / "two", "train/1.jpg", "train/2.jpg", "val/1.jpg")
    data = list_images(two, train_labels=both, val_labels=both)
    assert (labelled(data.train)["1.jpg"], labelled(data.val)) == (0, {"1.jpg": 1})


def test_thumbnails_masks_and_runs_are_no_pictures_of_a_class(tmp_path):
    classes_in(tmp_path, ".")
    tree(tmp_path, "a/@eaDir/0.jpg/SYNOPHOTO_THUMB_M.jpg", "@eaDir/x.jpg", "b/1_mask.png")
    (tmp_path / "runs/own-data").mkdir(parents=True)
    (tmp_path / "runs/own-data/config.yaml").touch()
    data = list_images(tmp_path)
    assert (data.classes, len(data.train)) == (["a", "b"], 10)


def test_hugging_faces_metadata_is_found_beside_its_pictures(tmp_path):
    tree(tmp_path, "train/1.jpg", "train/2.jpg")
    lines = '{"file_name": "1.jpg", "label": "dog"}\n{"file_name": "2.jpg", "label": "cat"}\n'
    (tmp_path / "train/metadata.jsonl").write_text(lines)
    data = list_images(tmp_path)
    assert (data.classes, labelled(data.train)) == (["cat", "dog"], {"1.jpg": 1, "2.jpg": 0})


@pytest.mark.parametrize(
    ("names", "remedy"),
    [
        (["train/good/1.jpg", "val/good/2.jpg", "val/crack/3.jpg"], "val/, such as crack, into tr"),
        (["train/good/1.jpg", "test/good/2.jpg", "test/crack/3.jpg"], "test/, such as crack"),
        (["good/1.jpg", "good/2.jpg"], "Add training images of another class"),
        (["good/a/1.jpg", "good/b/2.jpg"], "If the folders inside good/ are the classes"),
    ],
)
def test_one_class_is_refused_with_its_cause(tmp_path, names, remedy):
    with pytest.raises(UsageError, match=rf"one class only \(good\).*tells two or more.*{remedy}"):
        list_images(tree(tmp_path, *names))
