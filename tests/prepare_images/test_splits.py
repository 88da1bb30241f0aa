"""No score comes from pictures that the weights have seen."""

import shutil

import numpy as np
import pytest
from PIL import Image

from common.errors import UsageError
from common.images.doctor import check_images
from paddle_resnet.config import Config
from tests.pictures import begin, load, picture, tree

PLAIN = [f"{name}/{name}{n}.png" for name in "ab" for n in range(20)]
PATIENTS = [f"{'ab'[n % 2]}/Mr {n}/{shot}.png" for n in range(20) for shot in range(3)]


def patients(split):
    return {file.split("/")[1] for file in split.files}


def test_class_folders_are_split_by_seed_and_class(tmp_path):
    counts = {"a": 30, "b": 10, "c": 2, "d": 1}
    tree(tmp_path, *(f"{name}/{n}.jpg" for name, count in counts.items() for n in range(count)))
    # Drawings of 36 patches can look alike by chance, and a pair would be held out whole.
    exact = load(tmp_path, seed=1, group_similar=False)
    assert np.bincount(exact.val.labels, minlength=4).tolist() == [6, 2, 1, 0]
    data = load(tmp_path, seed=1)
    assert len({*data.train.files, *data.val.files}) == len(data.train) + len(data.val) == 43
    assert load(tmp_path, seed=1).val.files == data.val.files != load(tmp_path, seed=2).val.files
    assert len(load(tmp_path, training=False).val) == 43


def test_a_patients_folder_stays_on_one_side_and_the_doctor_says_so(tmp_path, capsys):
    data = load(tree(tmp_path, *PATIENTS))
    assert len(data.val) == 12 and not patients(data.train) & patients(data.val)
    loose = load(tmp_path, group_by="none")
    assert patients(loose.train) & patients(loose.val)
    capsys.readouterr()
    assert check_images(Config(data=tmp_path)) == []
    text = " ".join(capsys.readouterr().out.split())
    assert "Groups: 20, by subfolder, such as mr 0 with 3" in text.replace("Mr", "mr")
    assert "train val class 24 6 a 24 6 b" in text


def test_a_class_of_one_group_is_refused(tmp_path):
    tree(tmp_path, *PATIENTS, *(f"c/Mr 99/{shot}.png" for shot in range(9)))
    with pytest.raises(
        UsageError, match=r"(?s)no image of 'c' can be held out.*--group-by"
    ) as error:
        load(tmp_path)
    assert "none" not in str(error.value)  # that would leak


def test_a_column_of_patients_divides_a_table(tmp_path):
    tree(tmp_path, *(f"images/{n}.png" for n in range(60)))
    rows = "".join(f"{n}.png,P{n % 20},{'ab'[n % 2]}\n" for n in range(60))
    (table := tmp_path / "labels.csv").write_text(f"file,patient_id,label\n{rows}")
    data = load(tmp_path / "images", train_labels=table)
    train, val = ({int(file[:-4]) % 20 for file in own.files} for own in (data.train, data.val))
    assert (len(train), len(val)) == (16, 4)


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_a_column_of_splits_is_followed_and_test_rows_never_train(tmp_path, form):
    root, flags = tree(tmp_path / "images", *(f"{n}.png" for n in range(24))), {}
    sides = ["train", "Train", "valid", "test"] * 6
    columns = {"label": list("aaaabbbb") * 3, "split": sides}
    if form == "csv":
        rows = "".join(f"{n}.png,{columns['label'][n]},{sides[n]}\n" for n in range(24))
        flags["train_labels"] = tmp_path / "labels.csv"
        flags["train_labels"].write_text(f"file,label,split\n{rows}")
    else:
        pa, pq = pytest.importorskip("pyarrow"), pytest.importorskip("pyarrow.parquet")
        images = [
            {"bytes": (root / f"{n}.png").read_bytes(), "path": f"{n}.png"} for n in range(24)
        ]
        (root := tmp_path / "packed").mkdir()
        pq.write_table(pa.table({"image": images} | columns), root / "all.parquet")
    data, test = load(root, **flags), load(root, False, eval_split="test", **flags)
    found = [
        {int(f.split()[-1][:-4]) % 4 for f in s.files} for s in (data.train, data.val, test.val)
    ]
    assert found == [{0, 1}, {2}, {3}] and len(data.train) == 12


def test_copies_in_the_users_val_are_left_out_and_counted(tmp_path):
    root = tree(tmp_path / "data", *(f"train/{f}" for f in PLAIN), "val/a/x.png", "val/b/y.png")
    shutil.copy(root / "train/a/a0.png", root / "val/a/same.png")
    Image.open(root / "train/a/a1.png").resize((96, 72)).save(root / "val/a/again.jpg", quality=90)
    data = load(root)
    assert (data.val.files, data.overlap) == (["a/x.png", "b/y.png"], (2, 0))
    scored = load(root, False, checkpoint=begin(tmp_path / "run", data))
    assert (scored.val.files, scored.overlap) == (data.val.files, (2, 0))
    assert load(root, score_seen=True).overlap == (0, 2)
    shutil.rmtree(root / "val")
    (root / "val").symlink_to("train")
    with pytest.raises(UsageError, match=r"(?s)all 40 images .* are training data.*--score-seen"):
        load(root)


def test_after_a_photo_is_added_only_unseen_ones_are_scored(tmp_path):
    first = load(root := tree(tmp_path / "data", *PLAIN))
    run = begin(tmp_path / "run", first)
    tree(root, "a/0 new.png")
    (root / "b").rename(root / "B")
    scored = load(root, False, checkpoint=run)
    assert {file.lower() for file in scored.val.files} == {*first.val.files, "a/0 new.png"}
    assert load(root, False, checkpoint=run, score_seen=True).overlap == (0, 32)


def test_a_warm_start_on_the_former_validation_pictures_divides_them(tmp_path):
    root = tree(tmp_path / "data", *(f"{split}/{f}" for split in ("train", "val") for f in PLAIN))
    data = load(root / "val", checkpoint=begin(tmp_path / "run", load(root)))
    assert (len(data.train), len(data.val)) == (32, 8)


def test_other_pictures_of_a_patient_who_trained_are_not_scored(tmp_path):
    first = load(tree(tmp_path / "data", *PATIENTS), group_by=r"Mr \d+")
    later = tree(tmp_path / "later", *(name.replace(".png", "-later.png") for name in PATIENTS))
    scored = load(later, False, checkpoint=begin(tmp_path / "run", first))
    assert patients(scored.val) == patients(first.val) and scored.overlap.left_out == 48


def test_another_hospitals_patients_of_the_same_names_are_scored(tmp_path):
    run = begin(tmp_path / "run", load(tree(tmp_path / "here", *PATIENTS)))
    scored = load(tree(tmp_path / "there", *PATIENTS), False, checkpoint=run)
    assert (len(scored.val), scored.overlap) == (60, (0, 0))
    assert "48 of the scored images" in scored.warnings[0] and "--group-by" in scored.warnings[0]
    assert len(load(tmp_path / "there", checkpoint=run).val) == 12


@pytest.mark.parametrize("name", ["mouse", "person", "slide", "paper_clip", "patient", "video"])
def test_a_class_that_is_named_like_a_subject_is_scored_whole(tmp_path, name):
    counts = (("train", 6), ("val", 3))
    files = [f"{s}/{c}/{c}_{n:03}.png" for s, m in counts for c in ("cat", name) for n in range(m)]
    data = load(tree(tmp_path, *files))
    assert (len(data.val), data.warnings) == (6, ())


def test_an_id_on_both_sides_of_the_users_split_is_left_out_and_a_guess_is_not(tmp_path):
    names = [f"{c}/patient{c}{p}_{{}}.png" for c in "ab" for p in range(3)]
    files = [f"train/{name.format(shot)}" for name in names for shot in "xy"]
    tree(tmp_path, *files, f"val/{names[0].format('z')}", "val/b/patientb7_x.png")
    guessed = load(tmp_path)
    assert len(guessed.val) == 2 and "--group-by" in guessed.warnings[0]
    assert load(tmp_path, group_by="^[^_]+").val.files == ["b/patientb7_x.png"]


def test_files_that_are_added_or_moved_leave_the_others_on_their_sides(tmp_path, monkeypatch):
    root = tree(tmp_path / "data", *(f"{c}/{c}{n}.png" for c in "abc" for n in range(30)))
    first = load(root, out=tmp_path / "runs/first")
    begin(tmp_path / "runs/first", first)
    tree(root, *(f"{c}/0-new{n}.png" for c in "ab" for n in range(15)))
    for split in (first.train, first.val):
        split.path(0).rename(root / "c" / split.path(0).name)
    from_the_cache = load(root, out=tmp_path / "elsewhere/second")
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "empty cache"))
    from_the_run = load(root, out=tmp_path / "runs/second")
    for second in (from_the_cache, from_the_run):
        assert set(first.val.file_digests()) < set(second.val.file_digests())
        assert set(first.train.file_digests()) < set(second.train.file_digests())
        assert 23 <= len(second.val) <= 25


def test_without_any_memory_a_new_file_moves_at_most_one_other(tmp_path):
    names = [f"{c}/{n}.png" for c in "ab" for n in range(40)]
    first = load(tree(tmp_path / "one/data", *names))
    second = load(tree(tmp_path / "two/data", *names, "a/0-new.png"))
    assert len(set(first.val.files) - set(second.val.files)) <= 1


def relatives(known, name):
    """The contents and patients that a chain of copies and patients leads to."""
    facts = set(known[name])
    for _ in known:
        facts |= {fact for own in known.values() if facts & set(own) for fact in own}
    return facts


@pytest.mark.parametrize("seed", range(8))
def test_no_content_and_no_group_is_ever_on_both_sides(tmp_path, seed):
    """A set grows three times, by pictures, copies and patients. Each run continues the last."""
    random, root, known = np.random.default_rng(seed), tmp_path / "data", {}
    trained, held, parent = set(), set(), None
    for turn in range(4):
        for _ in range(15 if turn else 70):
            patient, name = random.integers(40 + 10 * turn), f"{len(known)}"
            content = name
            if is_copy := len(known) > 9 and random.random() < 0.15:
                content, owner = list(known.values())[random.integers(len(known))]
                patient = owner if random.random() < 0.7 else patient
            image = picture([seed, int(content)])
            if is_copy and random.random() < 0.5:
                image = image.resize((96, 72))
            form = random.choice(["png", "bmp"])
            file = root / "ab"[patient % 2] / f"patient{patient}_{name}.{form}"
            file.parent.mkdir(parents=True, exist_ok=True)
            image.save(file)
            known[file.name] = (content, patient)
        data = load(root, seed=turn, checkpoint=parent, group_by=r"patient\d+")
        train, val = ({file[2:] for file in split.files} for split in (data.train, data.val))
        before = set(trained)
        trained |= {fact for name in train for fact in known[name]}
        assert val and not trained & {fact for name in val for fact in known[name]}
        for name in held - val:  # it has gained a relative that trained before
            assert relatives(known, name) & before
        held, parent = val, begin(tmp_path / f"run{turn}", data)
