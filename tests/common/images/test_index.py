"""An index is made once, may be corrected, and is what a run resumes on."""

import csv
import io
import json
import os
import shutil
import tarfile
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from common import checkpoints
from common.data import digests, seen
from common.errors import UsageError
from common.images import classification, early_start
from common.images.index import program
from common.images.reading import survey
from paddle_resnet.config import Config
from prepare_images import cli, preparation
from tests.pictures import begin, in_this_process, load, tree
from tools.releases import COMMITS

NAMES = [f"{label}/{label}{number}.png" for label in ("cat", "dog") for number in range(10)]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    return tree(tmp_path / "data", *NAMES)


def count_calls(monkeypatch, owner, name):
    calls = Counter()
    original = getattr(owner, name)

    def counting(first, *others, **options):
        calls[str(first)] += 1
        return original(first, *others, **options)

    monkeypatch.setattr(owner, name, counting)
    return calls


def on_ranks(configs):
    barrier = threading.Barrier(len(configs))
    values = [None] * len(configs)

    def load_on(rank):
        def total(value):
            values[rank] = value
            barrier.wait(30)
            return sum(values)

        group = SimpleNamespace(size=len(configs), info=print, all_reduce_sum=total)
        return classification.load_for_training(configs[rank], group)

    with ThreadPoolExecutor(len(configs)) as pool:
        return list(pool.map(load_on, range(len(configs))))


def test_the_program_runs_once_before_four_ranks_which_check_no_file_again(root, monkeypatch):
    statuses = count_calls(monkeypatch, os, "stat")
    preparations = count_calls(monkeypatch, preparation, "prepare")
    with in_this_process(), early_start.prepare_index("train", Config(data=root)):
        assert preparations.total() == 1
        first, *others = on_ranks([Config(data=root)] * 4)
    assert [count for name, count in statuses.items() if name.endswith(".png")] == [1] * 20
    assert preparations.total() == 1 and all(
        data.list_files() == first.list_files() for data in others
    )


def test_ranks_need_no_cache_and_must_agree_on_the_split(root, tmp_path):
    (tmp_path / "cache").write_text("not a folder")
    with early_start.prepare_index("train", Config(data=root)):
        first, second = on_ranks([Config(data=root)] * 2)
        assert first.identity() == second.identity() and len(first.train) == 16
        with pytest.raises(UsageError, match="different training images"):
            on_ranks([Config(data=root), Config(data=root, seed=1)])


def test_a_second_start_reads_only_the_files_that_have_changed(root, monkeypatch):
    good, bad = root / NAMES[0], root / NAMES[1]
    bad.write_bytes(b"no picture")
    with pytest.raises(UsageError, match=r"cat1\.png.*--skip-bad-files"):
        load(root)
    first = load(root, skip_bad_files=True)
    read = count_calls(monkeypatch, survey.decoding, "read_content")
    again = load(root, skip_bad_files=True)
    assert set(read) == {str(bad)} and (again.skipped, again.identity()) == (1, first.identity())
    good.write_bytes(good.read_bytes() + b"\0")
    assert load(root, skip_bad_files=True).list_files() != first.list_files()
    assert set(read) == {str(good), str(bad)}


def test_many_files_are_surveyed_in_processes_as_in_one(root, monkeypatch):
    alone = survey.survey(survey.Images(root), NAMES)
    monkeypatch.setenv("REPRISE_CACHE", str(root.parent / "other cache"))
    monkeypatch.setattr(survey, "_FEWEST_FILES_FOR_PROCESSES", 0)
    assert survey.survey(survey.Images(root), NAMES).tobytes() == alone.tobytes()
    assert (alone["width"][0], alone["height"][0]) == (64, 48)
    assert alone["digest"][0].decode() == digests.hash_bytes((root / NAMES[0]).read_bytes())


def test_a_run_that_resumes_derives_nothing_again(root, tmp_path, monkeypatch):
    first = load(root)
    run = begin(tmp_path / "run", first)
    tree(root, "cat/new.png")
    moved = root.rename(tmp_path / "moved")
    monkeypatch.setattr(preparation, "prepare", None)
    again = load(moved, out=run)
    assert again.identity() == first.identity() and "cat/new.png" in again.notes[-1]


def test_an_ended_run_and_a_changed_table_are_not_taken_for_the_same_data(root, tmp_path):
    run = begin(tmp_path / "run", first := load(root), epochs=1)
    tree(root, "cat/new.png")
    assert load(root, out=run).identity() != first.identity()
    table = tmp_path / "labels.csv"
    table.write_text("".join(f"{name},{name[:3]}\n" for name in NAMES))
    run = begin(tmp_path / "other", first := load(root, train_labels=table))
    table.write_text(table.read_text().replace("cat0.png,cat", "cat0.png,dog"))
    assert load(root, train_labels=table, out=run).identity() != first.identity()


@pytest.fixture
def table(root, tmp_path):
    program.run(["prepare", "--data", str(root), "--out", str(tmp_path / "prepared")], Config.seed)
    return tmp_path / "prepared/index.csv"


def rewrite(table, change=lambda rows: rows, encoding="utf-8", **dialect):
    header, *rows = csv.reader(io.StringIO(table.read_text(encoding="utf-8-sig")))
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(change([header, *rows]))
    table.write_text(text.getvalue(), encoding=encoding, newline="")


def test_prepare_writes_the_table_and_a_page_with_each_guess(root, tmp_path):
    shutil.copy(root / NAMES[0], root / "cat/<b>.png")
    (root / "dog/cut.png").write_bytes(b"\x89PNG")
    assert cli.main(["--data", str(root), "--out", str(tmp_path / "prepared")]) == 0
    with (tmp_path / "prepared/index.csv").open(encoding="utf-8-sig") as file:
        rows = {row["file"]: row for row in csv.DictReader(file)}
    assert list(rows[NAMES[0]]) == ["file", "label", "split", "group", "left_out"]
    assert rows["cat/<b>.png"]["group"] == rows[NAMES[0]]["group"] != ""
    assert rows["dog/cut.png"]["left_out"].startswith("unreadable")
    page = (tmp_path / "prepared/index.html").read_text()
    assert "--val-fraction" in page and "data:image/jpeg" in page and "cat/&lt;b&gt;.png" in page


def test_a_warning_on_the_page_is_a_sentence_that_keeps_the_case_of_names(root, tmp_path):
    shutil.copy(root / NAMES[0], root / "dog/Twin.png")
    assert cli.main(["--data", str(root), "--out", str(tmp_path / "prepared")]) == 0
    page = (tmp_path / "prepared/index.html").read_text()
    assert '<p class="warning">The same image has different labels: ' in page
    assert "dog/Twin.png (dog). Keep one.</p>" in page


@pytest.mark.parametrize(
    "saved",
    [
        {},
        {"delimiter": ";", "quoting": csv.QUOTE_ALL},
        {"delimiter": "\t", "encoding": "utf-16"},
        {"change": lambda rows: [rows[0], *rows[:0:-1], [""] * 5]},
        {"change": lambda rows: [[*row[::-1], "a note"] for row in rows]},
        {"change": lambda rows: [[cell.title() for cell in row[:3]] for row in rows]},
        {"change": lambda rows: [[row[0].replace("/", "\\"), *row[1:]] for row in rows]},
    ],
)
def test_a_table_that_a_spreadsheet_has_saved_trains_as_the_folder(root, table, saved):
    rewrite(table, **saved)
    assert load(table).identity() == load(root).identity()


def test_corrections_are_followed_and_never_replaced(root, table, capsys):
    def correct(rows):
        rows[1][1:3] = ["lynx", "train"]
        rows[2][4] = "blurred"
        rows[3][2:4] = ["train", "Tom"]
        rows[4][2:4] = ["val", "tom"]
        return [*rows, ["new/x.png", "dog", "val", "", ""]]

    tree(root, "new/x.png")
    rewrite(table, correct)
    data = load(table)
    assert data.classes == ["cat", "dog", "lynx"] and data.train.labels[0] == 2
    assert "new/x.png" in data.val.files and data.overlap.left_out == 1
    assert not {NAMES[1], NAMES[3]} & {*data.train.files, *data.val.files}
    corrected = table.read_bytes()
    assert cli.main(["--data", str(root), "--out", str(table.parent)]) == 2
    assert table.read_bytes() == corrected and "may hold your work" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        (["cat/cat0.png", "dog", "val"], "two different rows"),
        (["cat/gone.png", "cat", "train"], r"gone\.png"),
        (["x.png", "cat", "tain"], "'tain'"),
        (["x.png", "", "train"], "no label"),
        (["x.png", "cta", "val"], "'cta'.*spelling"),
        (["x.png", "cat|dog", "train"], "several labels"),
    ],
)
def test_a_wrong_correction_is_refused(root, table, row, cause):
    tree(root, "x.png")
    rewrite(table, lambda rows: [*rows, row])
    with pytest.raises(UsageError, match=cause):
        load(table)


def test_an_index_moves_with_its_data_and_takes_no_flags_of_prepare(root, table, tmp_path):
    identity = load(table).identity()
    with pytest.raises(UsageError, match="--group-by has no effect"):
        load(table, group_by="none")
    (tmp_path / "disk").mkdir()
    root.rename(tmp_path / "disk/data")
    with pytest.raises(UsageError, match=r"index\.json"):
        load(table)
    table.parent.rename(tmp_path / "disk/prepared")
    assert load(tmp_path / "disk/prepared/index.csv").identity() == identity


def test_without_the_program_plain_folders_are_read_and_others_name_it(
    sample, root, tmp_path, monkeypatch
):
    plain = shutil.copytree(sample, tmp_path / "plain")
    shutil.copy(plain / "train/disc/disc_000.jpg", plain / "val/disc/again.jpg")
    with_the_program = load(plain)
    monkeypatch.setattr(program, "_SCRIPT", tmp_path / "prepare_images/__main__.py")
    alone = load(plain)
    assert (alone.identity(), alone.overlap) == (with_the_program.identity(), (1, 0))
    for data, flags in ((root, {}), (plain, {"group_by": "none"})):
        with pytest.raises(UsageError, match="needs prepare_images"):
            load(data, **flags)


def test_an_export_holds_no_digest_of_an_id(root, tmp_path):
    run = begin(tmp_path / "run", load(root, group_by=r"\d"))
    (tmp_path / "export").mkdir()
    seen.carry(run, tmp_path / "export")
    ids = [str(number) for number in range(10)]
    assert seen.read_for_weights(run).has_trained_on_groups(ids).sum() == 8
    exported = (tmp_path / "export" / seen.FILE).read_bytes()
    guesses = seen.digest_each(f"group {number}" for number in ids)
    assert not any(guess.tobytes() in exported for guess in guesses)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """Runs of three releases, without their weights. The archive never changes."""
    folder = tmp_path_factory.mktemp("stored")
    with tarfile.open(Path(__file__).with_name("stored-runs.tar.xz")) as archive:
        archive.extractall(folder, filter="data")
    for release in ("0.1", "0.2", "0.3"):  # the archive names each folder by the release's commit
        (folder / COMMITS[release]).rename(folder / release)
    return folder


RUNS = [f"{release}/{n}" for release in ("0.1", "0.2", "0.3") for n in ("patients", "mice", "flat")]


@pytest.mark.parametrize("name", [*RUNS, "0.2/shards", "0.3/shards", "0.3/tagged"])
def test_a_stored_run_resumes_on_its_own_split_and_then_has_an_index(stored, tmp_path, name):
    run = shutil.copytree(stored / name, tmp_path / "run")
    manifest = checkpoints.find_manifest(run)
    flags = {"out": run, "score_seen": manifest.settings["score_seen"], "takes_several": True}
    if name.endswith("flat"):
        flags["val_labels"] = stored / "data/flat.txt"
    if name.endswith("tagged"):
        flags["train_labels"] = stored / "data/tagged.csv"
    for _ in ("migrated", "from its index"):
        data = load(stored / "data" / Path(name).name, **flags)
        assert manifest.training.data.items() <= data.identity().items()
        assert len(data.val) == json.loads((run / "summary.json").read_text())["examples"]
        data.keep_in(run, is_new=False)
        assert (run / "index.csv").exists()


@pytest.mark.parametrize("name", [*RUNS, "0.2/shards", "0.3/shards"])
def test_a_stored_run_is_scored_on_its_own_split(stored, name):
    flags = {"val_labels": stored / "data/flat.txt"} if name.endswith("flat") else {}
    data = load(stored / "data" / Path(name).name, False, checkpoint=stored / name, **flags)
    assert len(data.val) == json.loads((stored / name / "summary.json").read_text())["examples"]


def test_an_old_record_is_exported_without_its_ids(stored, tmp_path):
    seen.carry(stored / "0.3/patients", tmp_path)
    guesses = seen.digest_each(f"group patient{number}" for number in range(15))
    old = next((stored / "0.3/patients").rglob(seen.FILE)).read_bytes()
    assert any(guess.tobytes() in old for guess in guesses)
    assert not any(guess.tobytes() in (tmp_path / seen.FILE).read_bytes() for guess in guesses)


def test_spaces_after_the_commas_change_no_protected_name(tmp_path):
    root = tree(tmp_path / "data", *(f"{name}/{n}.png" for name in ("007", "=x") for n in range(5)))
    assert cli.main(["--data", str(root), "--out", str(tmp_path / "prepared")]) == 0
    table = tmp_path / "prepared/index.csv"
    table.write_bytes(table.read_bytes().replace(b",", b", "))
    assert load(table).classes == ["007", "=x"]
