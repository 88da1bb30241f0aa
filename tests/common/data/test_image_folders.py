import numpy as np
import pytest

from common.data.image_folders import list_images
from common.data.labels import read_classes, read_labels
from common.errors import UsageError


def tree(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    return root


def labelled(split):
    return dict(zip(split.files, split.labels.tolist(), strict=True))


def test_folders_as_people_have_them(tmp_path):
    root = tree(
        tmp_path / "data",
        *("Train/ant/1.JPG", "Train/big cat/deep/2.png", "Train/caf\u00e9/3.jpeg"),
        *("Train/ant/._1.JPG", "Train/__MACOSX/x.jpg", "Train/ant/a.txt", "Train/ant/b.HEIC"),
        *("Validation/Cafe\u0301/4.jpg", "Validation/ant/.DS_Store"),
    )
    (root / "Validation/big cat").symlink_to(tree(tmp_path / "elsewhere", "5.jpg"))
    (root / "Train/ant/loop").symlink_to(root / "Train")
    data = list_images(root)
    assert data.classes == ["ant", "big cat", "caf\u00e9"]
    assert labelled(data.train) == {"ant/1.JPG": 0, "big cat/deep/2.png": 1, "caf\u00e9/3.jpeg": 2}
    assert labelled(data.val) == {"Cafe\u0301/4.jpg": 2, "big cat/5.jpg": 1}
    assert data.notes == ["Passed over files that are not images: 1 .txt, 1 .heic"]


def test_class_folders_are_split_by_seed_and_class(tmp_path):
    counts = {"a": 30, "b": 10, "c": 2, "d": 1}
    tree(tmp_path, *(f"{name}/{n}.jpg" for name, count in counts.items() for n in range(count)))
    data = list_images(tmp_path, seed=1)
    assert np.bincount(data.val.labels, minlength=4).tolist() == [6, 2, 1, 0]
    assert len({*data.train.files, *data.val.files}) == len(data.train) + len(data.val) == 43
    assert list_images(tmp_path, seed=1).val.files == data.val.files
    assert list_images(tmp_path, seed=2).val.files != data.val.files
    assert len(list_images(tmp_path, training=False).val) == 43
    assert len(list_images(tmp_path, scoring=False).train) == 43


@pytest.mark.parametrize(
    ("names", "options", "message"),
    [
        (["val/1.jpg"], {}, "--val-labels"),
        (["val/c/1.jpg"], {}, "val/c is not one of the 2 classes"),
        (["val/a/1.jpg", "valid/a/1.jpg"], {}, "both val/ and valid/"),
        (["val/a/1.jpg"], {"val_fraction": 0.5}, "--val-fraction has no effect"),
        ([], {}, "no validation images"),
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


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffmy 1.jpg big cat\r\n\r\n2.jpg\tant\r\n",
        'name,class\n"my 1.jpg","Big Cat"\nval/2.JPG,ant,\n',
        "my 1; 1\n2 0\n",
        "my  1.jpg big\xa0cat\n2.jpg ant\n",
        'Label;note;File_Name\nbig cat;"a; b";my 1.jpg\nant;;2.jpg\n',
        "\timage\t\tclass\n\tmy 1\t\t1\n\t2\t\t0\n",
    ],
)
def test_label_files_as_people_write_them(tmp_path, text):
    (tmp_path / "l").write_text(text)
    assert read_labels(tmp_path / "l", ["2.jpg", "my 1.jpg"], ["ant", "big cat"])[0] == [0, 1]


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("1.jpg a", "ab", "no class for 1 images, such as 2.jpg"),
        ("1.jpg a\n2.jpg 2", "ab", "line 2: '2' is not a class"),
        ("1.jpg 0\n2.jpg 1", "12", "line 1: '0' is not a class"),
        ("1.jpg a\n2.jpg b\n1.jpg b", "ab", "two classes"),
    ],
)
def test_wrong_labels_are_refused(tmp_path, text, classes, message):
    (tmp_path / "l").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_labels(tmp_path / "l", ["1.jpg", "2.jpg"], list(classes))


def test_class_lists(tmp_path):
    (tmp_path / "c").write_text("\ufeffn01440764 tench, Tinca tinca\r\n\r\n big cat \r\n")
    assert read_classes(tmp_path / "c") == ["n01440764", "big cat"]
    (tmp_path / "c").write_text("a\nb\na\n")
    with pytest.raises(UsageError, match="'a' 2 times"):
        read_classes(tmp_path / "c")
