import json

import pytest

from common.errors import UsageError
from common.images.class_lists import ClassList, read_class_list
from prepare_images.options import Options
from prepare_images.tables import label_table
from tests.pictures import list_images, load, tree


def read_classes(path, known=()):
    return read_class_list(path, known).names


def read_table(path, files, classes=(), **flags):
    return label_table.read(path, files, ClassList(list(classes)), (), Options(**flags))


def read_labels(path, files, classes):
    resolved = read_table(path, files, classes).resolve(classes)
    numbers = {row.file: classes.index(labels[0]) for row, labels in resolved if labels}
    return [numbers.get(item) for item in range(len(files))]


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
    assert table.find_classes() == classes
    assert [classes.index(label) for _, (label,) in table.resolve(classes)] == labels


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
    assert [labels for _, labels in read_table(path, ["1.jpg"]).resolve("ab")] == [("a", "b")]


def classes_of(folder, cells, **flags):
    rows = "\n".join(f'{n}.jpg,"{cell}"' for n, cell in enumerate(cells))
    (folder / "l").write_text(rows)
    return read_table(folder / "l", [f"{n}.jpg" for n in range(len(cells))], **flags).find_classes()


@pytest.mark.parametrize(
    "cells",
    [
        ["golden retriever", "retriever", "big cat", "big dog"],
        ["tench, Tinca tinca", "goldfish, Carassius auratus", "hen"],
        ["salt & pepper", "c++", "and/or", "grade 1", "grade 2"],
    ],
)
def test_a_name_of_several_words_is_one_class(tmp_path, cells):
    assert classes_of(tmp_path, cells) == sorted(cells)


def test_cells_that_could_be_lists_are_refused_until_a_flag_decides(tmp_path):
    shop = ["apple", "pie", "apple pie", "hot dog"]
    with pytest.raises(UsageError, match=r"'apple pie'.*--multi-label false.*--multi-label to"):
        classes_of(tmp_path, shop)
    assert classes_of(tmp_path, shop, multi_label=False) == sorted(shop)
    assert classes_of(tmp_path, shop[:3], multi_label=True) == ["apple", "pie"]
    assert classes_of(tmp_path, ["big cat|dog", "ant"]) == ["ant", "big cat", "dog"]
    assert classes_of(tmp_path, ["a|b", "c"], multi_label=False) == ["a|b", "c"]


def test_a_list_of_pythons_may_hold_an_apostrophe(tmp_path):
    assert classes_of(tmp_path, ["""[""men's shoes"", 'bag']"""]) == ["bag", "men's shoes"]


@pytest.mark.parametrize(
    "text",
    [
        "0.jpg 0.33 big cat\n1.jpg 1.0 poly\n",
        "0.jpg big cat 0.33\n1.jpg poly 0.5\n",
        "0.jpg big cat\n1.jpg poly\n",
    ],
)
def test_a_measurement_between_spaces_is_no_part_of_a_class(tmp_path, text):
    (tmp_path / "l").write_text(text)
    assert read_table(tmp_path / "l", ["0.jpg", "1.jpg"]).find_classes() == ["big cat", "poly"]


def test_columns_between_spaces_follow_their_header_or_a_number(tmp_path):
    files = ["0.jpg", "1.jpg", "2.jpg"]
    (path := tmp_path / "l").write_text("file site label\n0.jpg x a\n1.jpg y b\n2.jpg x b\n")
    assert read_table(path, files).find_classes() == ["a", "b"]
    path.write_text("0.jpg 0.33 poly\n1.jpg 1.0 mono\n2.jpg 1.0 poly\n")
    assert read_table(path, files, label_column="2").find_classes() == ["0.33", "1"]
    path.write_text("0.jpg grade 1\n1.jpg grade 2\n2.jpg grade 2\n")
    assert read_table(path, files).find_classes() == ["grade 1", "grade 2"]


def table_of(folder, header, *rows):
    tree(folder / "images", *(f"{n}.jpg" for n in range(len(rows))))
    lines = [f"file,{header}", *(f"{n}.jpg,{row}" for n, row in enumerate(rows))]
    (folder / "labels.csv").write_text("\n".join(lines))
    return lambda **flags: list_images(
        folder / "images", train_labels=folder / "labels.csv", **flags
    )


def test_a_table_of_findings_is_read_once_its_columns_and_its_doubts_are_settled(tmp_path):
    listed = table_of(tmp_path, "Sex,Age,Edema,Mass", "F,30,1.0,", "M,41,-1.0,1.0", "F,52,1.0,1.0")
    with pytest.raises(UsageError, match="--label-column 'Edema,Mass'"):
        listed()
    with pytest.raises(UsageError, match="--uncertain-labels"):
        listed(label_column="Edema,Mass")
    for choice, expected in (("no", [[1, 0], [0, 1], [1, 1]]), ("yes", [[1, 0], [1, 1], [1, 1]])):
        data = listed(label_column="Edema, mass", uncertain_labels=choice)
        assert (data.classes, data.train.label_sets.tolist()) == (["Edema", "Mass"], expected)
    kept = listed(label_column="Edema,Mass", uncertain_labels="leave-out").train
    assert kept.files == ["0.jpg", "2.jpg"]


def test_a_one_hot_class_may_be_called_train_or_person(tmp_path):
    data = table_of(tmp_path, "person,train,boat", "1,0,0", "0,1,0", "0,0,1")()
    assert (data.classes, len(data.train)) == (["boat", "person", "train"], 3)


def test_a_switch_called_train_beside_one_hot_classes_is_a_split(tmp_path):
    data = table_of(tmp_path, "bus,car,train", "1,0,1", "0,1,1", "0,1,0")()
    assert (data.classes, data.val.files) == (["bus", "car"], ["2.jpg"])


def test_a_column_called_train_among_several_labels_needs_a_flag(tmp_path):
    listed = table_of(tmp_path, "bus,car,train", "1,1,1", "0,1,1", "0,0,0")
    with pytest.raises(UsageError, match=r"--split-column none.*--split-column train"):
        listed()
    assert listed(split_column="none").classes == ["bus", "car", "train"]
    assert listed(split_column="train").val.files == ["2.jpg"]


@pytest.mark.parametrize(
    "title",
    [
        "invalid",
        "validated",
        "is_validated",
        "valuable",
        "interval",
        "tested",
        "latest",
        "contest",
        "trained",
        "is_trained",
        "in_testimony",
        "constraint",
        "train_id",
        "test_score",
        "value",
        "verified",
        "blurry",
        "folder",
        "splitter",
    ],
)
def test_an_ordinary_column_of_marks_is_no_split(tmp_path, title):
    data = table_of(tmp_path, f"label,{title}", "a,1", "b,0", "a,0")()
    assert (len(data.train), len(data.val)) == (3, 0)


@pytest.mark.parametrize(
    "title", ["is_valid", "isValidation", "in_val", "validation", "is_val_set"]
)
def test_a_switch_with_an_exact_title_is_a_split(tmp_path, title):
    assert table_of(tmp_path, f"label,{title}", "a,1", "b,0", "a,0")().val.files == ["0.jpg"]


def test_a_column_called_valid_needs_a_flag_and_vehicles_are_no_splits(tmp_path):
    with pytest.raises(UsageError, match=r"--split-column valid .*--split-column none"):
        table_of(tmp_path, "label,valid", "a,1", "b,0")()
    assert len(table_of(tmp_path, "label,object", "a,steam train", "b,test tube")().train) == 2


@pytest.mark.parametrize(
    "text",
    [
        "file,a,b\n1.jpg,1,1\n2.jpg,0,1\n3.jpg,0,0\n4.jpg,1,0",
        "file,labels\n1.jpg,a|b\n2.jpg,b\n3.jpg,\n4.jpg,a",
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
