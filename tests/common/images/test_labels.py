import json

import pytest

from common.errors import UsageError
from common.images.listing.image_folders import list_images
from common.images.listing.labels import read_classes
from common.images.listing.tables import read_table
from tests.pictures import load, tree


def read_labels(path, files, classes):
    labels = read_table(path, files, classes).labels(files, classes)
    return [own[0] if (own := labels.get(item)) else None for item in range(len(files))]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffmy 1.jpg big cat\r\n\r\n2.jpg\tant\r\n",
        'name,class\n"my 1.jpg","Big Cat"\nval/2.JPG,ant,\n',
        "my 1; 1\n2 0\n",
        "my  1.jpg big\xa0cat\n2.jpg ant\n",
        'Label;note;File_Name\nbig cat;"a; b";my 1.jpg\nant;;2.jpg\n',
        "\timage\t\tclass\n\tmy 1\t\t1\n\t2\t\t0\n",
        "filename, ant, big cat\nmy 1.jpg, 0, 1\n2.jpg, 1, 0\n",
        "id,filename,label\n2,my 1.jpg,big cat\n7,2.jpg,ant\n",
        ",image,target\n0,my 1.jpg,1.0\n1,2.jpg,0.0\n",
        ",id,class_id,class_name\n1,2,0,ant\n2,my 1,1,big cat\n",
        "My labels;;\n;;\nfile;width;animal\nC:\\val\\my 1.jpg;1;big cat\n002;1;ant\n",
        "file,label\nmy 1.jpg,2\n2.jpg,1\n",
        "annotator,choice,id,image\n1,big cat,1,/data/upload/3/0a1b2c3d-my 1.jpg\n1,ant,2,2.jpg\n",
        '"my 1.jpg","two\nlines",big cat\n2.jpg,,ant\n',
    ],
)
def test_label_files_as_people_write_them(tmp_path, text):
    (tmp_path / "l").write_text(text)
    assert read_labels(tmp_path / "l", ["2.jpg", "my 1.jpg"], ["ant", "big cat"]) == [0, 1]


@pytest.mark.parametrize(
    ("text", "classes", "message"),
    [
        ("1.jpg a\n2.jpg 2", "ab", "line 2: '2' is not a class"),
        ("1.jpg 0\n2.jpg 1", "12", "line 1: '0' is not a class"),
        ("1.jpg a\n2.jpg b\n1.jpg b", "ab", "two classes"),
        ("file,x,y\n1.jpg,a,b\n2.jpg,b,b", "ab", "could be in the columns 'x', 'y'"),
        ("file,label\n1.jpg,a\n2.jpg,", "ab", "line 3: 2.jpg has no class"),
        ("id,file\n0,1.jpg\n1,2.jpg", "ab", "no column of classes"),
    ],
)
def test_wrong_labels_are_refused(tmp_path, text, classes, message):
    (tmp_path / "l").write_text(text)
    with pytest.raises(UsageError, match=message):
        read_labels(tmp_path / "l", ["1.jpg", "2.jpg"], list(classes))


@pytest.mark.parametrize(
    ("names", "classes", "labels"),
    [
        (["cat", "Cat.", "\uff43at", "cat", "c++", "c"], ["c", "c++", "cat"], [2, 2, 2, 2, 1, 0]),
        (["a", "A", "a"], ["A", "a"], [1, 0, 1]),
    ],
)
def test_a_stray_spelling_makes_no_class_of_its_own(tmp_path, names, classes, labels):
    files = [f"{index}.jpg" for index in range(len(names))]
    (tmp_path / "l").write_text("\n".join(map(",".join, zip(files, names, strict=True))))
    table = read_table(tmp_path / "l", files)
    assert table.classes() == classes
    assert [label for (label,) in table.labels(files, classes).values()] == labels


def test_class_lists(tmp_path):
    (tmp_path / "c").write_text("\ufeffn01440764 tench, Tinca tinca\r\n\r\n big cat \r\n")
    assert read_classes(tmp_path / "c") == ["n01440764", "big cat"]
    (tmp_path / "c").write_text("a\nb\na\n")
    with pytest.raises(UsageError, match="'a' 2 times"):
        read_classes(tmp_path / "c")


@pytest.mark.parametrize(
    "text",
    [
        "class_name\ncat\ndog\n",
        "# pets\ncat  # the first\n\ndog\n",
        ",label\n0,cat\n1,dog\n",
        "id;name;count\n2;dog;7\n1;cat;9\n",
        "0: cat\n1: dog\n",
        '"Classes"\r\n"cat",\r\n"dog",\r\n',
    ],
)
def test_class_lists_with_headers_comments_and_numbers(tmp_path, text):
    (tmp_path / "c").write_text(text)
    assert read_classes(tmp_path / "c") == ["cat", "dog"]


def test_a_known_class_is_neither_a_header_nor_a_comment(tmp_path):
    (tmp_path / "c").write_text("label\n#\nbottle\n")
    assert read_classes(tmp_path / "c", known={"label", "#"}) == ["label", "#", "bottle"]


def test_label_studios_json(tmp_path):
    def task(name, *choices):
        return {
            "data": {"image": name},
            "annotations": [{"result": [{"value": {"choices": choices}}]}],
        }

    (path := tmp_path / "l.json").write_text(json.dumps([task("1.jpg", "b"), task("2.jpg")]))
    assert read_labels(path, ["1.jpg", "2.jpg"], ["a", "b"]) == [1, None]
    path.write_text(json.dumps([task("1.jpg", "a", "b")]))
    assert read_table(path, ["1.jpg"]).labels(["1.jpg"], "ab") == {0: (0, 1)}


def test_names_of_several_words_are_classes_and_lists_of_names_are_not(tmp_path):
    def classes(*cells):
        (tmp_path / "l").write_text("\n".join(f"{n}.jpg,{c}" for n, c in enumerate(cells)))
        return read_table(tmp_path / "l", [f"{n}.jpg" for n in range(len(cells))]).classes()

    assert len(classes("golden retriever", "retriever", "big cat", "big dog")) == 4
    assert classes("rust", "scab", "rust scab", "healthy") == ["healthy", "rust", "scab"]
    assert classes("big cat|dog", "ant") == ["ant", "big cat", "dog"]


@pytest.mark.parametrize(
    "text",
    [
        "file,a,b\n1.jpg,1,1\n2.jpg,0,1\n3.jpg,0,0\n4.jpg,1,0",
        "file,labels\n1.jpg,a b\n2.jpg,b\n3.jpg,\n4.jpg,a",
        'file,labels\n1.jpg,"b, a"\n2.jpg,b\n3.jpg,\n4.jpg,a',
        "file;labels\n1.jpg;['a', 'b']\n2.jpg;['b']\n3.jpg;[]\n4.jpg;['a']",
    ],
)
def test_several_labels_are_read_as_such_and_refused_by_an_app_that_takes_one(tmp_path, text):
    root = tree(tmp_path / "images", "1.jpg", "2.jpg", "3.jpg", "4.jpg")
    (table := tmp_path / "labels.csv").write_text(text)
    data = list_images(root, train_labels=table)
    assert data.classes == ["a", "b"]
    assert data.train.label_sets.astype(int).tolist() == [[1, 1], [0, 1], [0, 0], [1, 0]]
    with pytest.raises(UsageError, match=r"several labels, as in 'a b'\. The FixRes app"):
        load(root, train_labels=table)
