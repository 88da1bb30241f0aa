"""Groups from ids, names and looks, and copies. Each guess is also tried on ordinary data."""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance

from common import settings
from common.errors import UsageError
from paddle_resnet.config import Config
from prepare_images import preparation
from prepare_images.entries import Entry
from prepare_images.grouping import groups
from prepare_images.options import Options
from tests.pictures import load, picture, save


def first_of_each(keys):
    return [keys.index(key) if key else item for item, key in enumerate(keys)]


def grouped(pattern, rule=None, classes="ab", more=(), **columns):
    """Two classes of 12 sources with 3 images each."""
    entries = []
    for number in range(72):
        label = classes[number // 36]
        values = {"c": label, "n": number // 3, "i": number % 3, "all": number}
        values["side"] = ("top", "front", "back")[number % 3]
        name = pattern.format(**values) + ".jpg"
        cells = {title: cell.format(**values) for title, cell in columns.items()}
        entries.append(Entry(name, name, (label,), "train", cells))
    entries += [Entry(name, name, (classes[0],), "train") for name in more]
    return first_of_each(list(groups.find_named(entries, Options(group_by=rule), "").keys))


BY_SOURCE = [item // 3 * 3 for item in range(72)]
NONE = list(range(72))


@pytest.mark.parametrize(
    "pattern",
    [
        "{c}/Mrs {n}/{i}",
        "{c}/patient{n:03}_frame{i:02}",
        "{c}/sub-x{n}_ses-{i}_T1w",
        "{c}/IMG_{n}_jpg.rf.{all:032x}",
        "{c}/video{n}/{i}",
        "{c}/{n:04}_slice_{i}",
        "{c}/1{n:03}_{i}",
        "{c}/part{n}-{side}",
        "{c}/{side}_{n:04}",
    ],
)
def test_groups_are_found_in_folders_and_names(pattern):
    assert grouped(pattern) == BY_SOURCE
    assert grouped(pattern, "none") == NONE


def test_stray_names_do_not_turn_a_pattern_off():
    keys = grouped("{c}/1{n:03}_{i}", more=["a/1000_0 (1).jpg", "a/whiteboard.jpg"])
    assert keys == [*BY_SOURCE, 0, 73]


@pytest.mark.parametrize(
    "pattern",
    [
        "{c}/cat_{all:03}",
        "{c}/{c}_{all}",
        "{c}/{c}.{all}",
        "{c}/images/{all}",
        "{c}/IMG_2024_{all:04}",
        "{c}/{all}",
        "{c}/image ({all})",
        "{c}/ILSVRC2012_val_{all:08}",
        "{c}/{all}_{c}",
        "{c}/9{all:04}_c0ffee{all}_n",
        "{c}/Screenshot 2024-05-01 at 10.{i}{n}.{all:02}",
        "{c}/DSC{all:05}_edited",
    ],
)
def test_numbered_images_are_no_groups(pattern):
    assert grouped(pattern) == NONE


def test_ordinary_classes_that_number_their_images_are_no_groups():
    names = (
        "mouse,computer mouse,paper clip,slide rule,pencil case,bookcase,patio,patas,submarine,"
        "person,animal,subject,video game,case,lesion,specimen,donor,pt,vid,n01440764,class 7"
    )
    for name in names.split(","):
        stem = name.replace(" ", "_")
        for pattern in (f"{{c}}/{stem}_{{all:03}}", f"{{c}}/{stem}{{all}}"):
            assert grouped(pattern, classes=(name, name + "s")) == NONE, pattern


def test_imagenets_classes_are_no_groups(real_data):
    lines = (real_data / "imagenet-val-300/classes.txt").read_text().splitlines()
    names = [f"{line}/{line.replace(' ', '_')}_{n}.jpg" for line in lines for n in range(12)]
    entries = [Entry(name, name, (name.partition("/")[0],), "train") for name in names]
    assert not any(groups.find_named(entries, Options(), "").keys)


def test_a_column_is_found_by_its_title_or_named():
    assert grouped("{all}", patient_id="P{n}", width="{i}") == BY_SOURCE
    assert grouped("{all}", "Tile", tile="{n}") == BY_SOURCE
    assert grouped("{all}", patient_id="unknown") == NONE


@pytest.mark.parametrize(
    "title",
    [
        "tile",
        "width",
        "age",
        "sex",
        "site",
        "camera",
        "date",
        "source",
        "group",
        "label_id",
        "image_id",
        "patient_age",
        "case_type",
        "animal_type",
        "showcase",
        "seq_length",
        "person_count",
    ],
)
def test_an_ordinary_column_is_no_group(title):
    assert grouped("{all}", **{title: "{n}"}) == NONE


def test_a_few_kinds_under_a_bare_title_are_no_ids():
    assert grouped("{all}", animal="{side}") == NONE
    assert grouped("{all}", animal="rat {n}") == BY_SOURCE


def test_a_table_or_a_pattern_must_cover_every_image(tmp_path):
    rows = "".join(f"a;{item}.jpg;t{item // 3};{item % 2}\r\n" for item in range(72))
    (table := tmp_path / "t.csv").write_text(f"label;file;tile;camera\r\n{rows}", "utf-8-sig")
    assert grouped("{c}/{all}", f"{table}:tile") == grouped("{c}/x{n}y{i}", r"x(\d+)") == BY_SOURCE
    for rule, cause in ((str(table), ":TITLE"), ("^1", "no group for"), ("(", "regular")):
        with pytest.raises(UsageError, match=cause):
            grouped("{c}/{all}", rule)


def test_a_group_may_be_spelt_in_several_ways(tmp_path):
    spellings = ("Smith {}", "smith {}", " SMITH  {}")
    rows = "".join(f"{n}.jpg,{spellings[n % 3].format(n // 3)}\n" for n in range(72))
    (tmp_path / "t.csv").write_text(f"file,patient\n{rows}")
    assert grouped("{c}/{all}", str(tmp_path / "t.csv")) == BY_SOURCE


@pytest.mark.parametrize("word", ["none", "None", "NONE"])
def test_none_turns_groups_off_in_any_letter_case(word):
    assert settings.convert(Config, "group_by", word, "--group-by") == "none"
    assert settings.convert(Config, "group_by", "null", "a recipe") is None


def shot(thing, random):
    """Another exposure of a thing, with the camera a little elsewhere."""
    left, top = random.integers(0, 20, 2).tolist()
    image = picture([7, thing], (84, 84)).crop((left, top, left + 64, top + 64))
    return ImageEnhance.Brightness(image).enhance(random.uniform(0.6, 1.1))


def turned(thing, random):
    return picture([8, thing]).transpose(Image.Transpose(random.integers(7)))


def prepare(root, **flags):
    return preparation.prepare(Options(root, root.parent / "prepared", **flags))


@pytest.mark.parametrize("view", [shot, turned])
def test_views_of_one_thing_stay_together_whatever_their_names(tmp_path, view):
    random = np.random.default_rng(0)
    things = random.permutation(np.arange(40).repeat(5)).tolist()
    for number, thing in enumerate(things):
        save(view(thing, random), tmp_path / f"data/{'ab'[thing % 2]}/x{number}.jpg", quality=90)

    def count_leaks(**flags):
        rows = prepare(tmp_path / "data", **flags).rows
        splits = {(things[int(row.file[3:-4])], row.split) for row in rows}
        assert 30 <= sum(row.split == "val" for row in rows) <= 50
        return len(splits) - 40

    assert count_leaks() <= 1
    assert count_leaks(group_similar=False) >= 15


def test_unrelated_images_are_hardly_ever_joined(tmp_path):
    for number in range(200):
        save(picture([9, number]), tmp_path / f"data/{'ab'[number % 2]}/x{number}.png")
    rows = prepare(tmp_path / "data").rows
    assert len({row.group or row.file for row in rows}) >= 170


def product(number, has_defect):
    """One part in a jig. Only the sensor's noise and a faint spot tell two shots apart."""
    image = Image.new("L", (128, 128), 40)
    ImageDraw.Draw(image).ellipse((15, 15, 113, 113), 170)
    values = np.asarray(image) + np.random.default_rng(0).normal(0, 5, (128, 128))
    random = np.random.default_rng([1, number])
    top, left = random.integers(40, 80, 2)
    values[top : top + 3, left : left + 3] -= 35 * has_defect
    return Image.fromarray((values + random.normal(0, 1.5, values.shape)).clip(0, 255).astype("u1"))


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("count", [4, 40])
def test_a_fixed_camera_makes_neither_copies_nor_groups(tmp_path, suffix, count):
    for number in range(2 * count):
        split = "train" if number < count else "val"
        name = f"{split}/{('good', 'defect')[number % 2]}/part{number}.{suffix}"
        save(product(number, has_defect=number % 2), tmp_path / "data" / name)
    assert len(load(tmp_path / "data").val) == count
    index = prepare(tmp_path / "data/train")
    assert not any(row.group for row in index.rows) and not index.description.advice


@pytest.mark.parametrize(("size", "quality"), [((160, 120), 70), ((80, 60), 90), ((240, 180), 85)])
def test_an_image_that_is_resized_and_saved_again_is_a_copy_within_its_class(
    tmp_path, size, quality
):
    for number in range(30):
        image = picture(number, (160, 120))
        save(image, tmp_path / f"data/train/{'ab'[number % 2]}/{number}.png")
        if number < 10:
            save(image.resize(size), tmp_path / f"data/val/a/{number}.jpg", quality=quality)
    reasons = {row.file: row.left_out for row in prepare(tmp_path / "data").rows if row.left_out}
    assert reasons == {f"val/a/{n}.jpg": f"copy of train/a/{n}.png" for n in range(0, 10, 2)}


def test_among_varied_photos_a_file_that_was_saved_again_alike_is_a_copy(tmp_path):
    for number in range(40):
        save(picture(number), tmp_path / f"data/train/{'ab'[number % 2]}/{number}.jpg", quality=95)
    with Image.open(tmp_path / "data/train/a/0.jpg") as image:
        save(image, tmp_path / "data/val/a/again.jpg", quality=95)
    assert prepare(tmp_path / "data").rows[-1].left_out == "copy of train/a/0.jpg"
