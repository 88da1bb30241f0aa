"""The cache has one bound, heals, and removes nothing that is in use or is not its own."""

import errno
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from common import cache
from common.cache import eviction
from common.errors import UsageError

ENTRY_BYTES = 10_000
USER = f"""
import sys
from common import cache
for key in sys.argv[1:]:
    cache.open_entry("test", [key], lambda folder: (folder / key).write_bytes(bytes({ENTRY_BYTES})))
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@contextmanager
def live_run(*keys):
    command = [sys.executable, "-c", USER, *keys]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, cwd=Path(cache.__file__).parents[2], **pipes) as process:
        assert process.stdout.readline() == b"holding\n"
        yield process


def finished_run(*keys):
    with live_run(*keys):
        pass


def stored_keys(root):
    return {path.name for path in root.glob("derived/test-*/[!.]*")}


def fill(folder):
    (folder / "inner").mkdir()
    (folder / "inner" / "pixels").write_bytes(b"pixels")


def test_an_entry_is_private_and_made_once_among_threads():
    made = []

    def make(folder):
        made.append(folder)
        time.sleep(0.05)
        fill(folder)

    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: cache.open_entry("test", ["a", 1], make), range(4)))
    assert len(made) == 1
    assert not any(path.stat().st_mode & 0o077 for path in [folder, *folder.rglob("*")])
    assert cache.open_entry("test", ["a1"], fill) != folder


def overwrite(path):
    path.write_bytes(b"PIXELS")
    os.utime(path, (1, 1))


@pytest.mark.parametrize(
    "damage",
    [
        lambda folder: os.truncate(folder / "inner" / "pixels", 3),
        lambda folder: overwrite(folder / "inner" / "pixels"),
        lambda folder: shutil.rmtree(folder / "inner"),
        lambda folder: [os.truncate(path, 0) for path in folder.rglob("*") if path.is_file()],
        lambda folder: shutil.rmtree(folder.parent),
    ],
)
def test_a_damaged_entry_is_made_again(damage):
    damage(cache.open_entry("test", [], fill))
    assert (cache.open_entry("test", [], fill) / "inner" / "pixels").read_bytes() == b"pixels"


def test_a_copied_cache_is_not_made_again(root, tmp_path, monkeypatch):
    cache.open_entry("test", [], fill)
    shutil.copytree(root, tmp_path / "copy", copy_function=shutil.copy)
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "copy"))
    assert cache.open_entry("test", [], pytest.fail).is_relative_to(tmp_path / "copy")


def test_a_value_is_replaced_and_a_damaged_one_is_absent(root):
    with cache.lock_value("test", [1]):
        assert cache.read("test", [1]) is None
        cache.write("test", [1], b"first")
        cache.write("test", [1], b"second")
    assert cache.read("test", [1]) == b"second"
    os.truncate(next(root.rglob("content")), 2)
    assert cache.read("test", [1]) is None


def test_the_least_recently_used_go_but_none_that_a_live_run_uses(root, monkeypatch):
    monkeypatch.setenv("REPRISE_CACHE_GB", str(3.5 * ENTRY_BYTES / 2**30))
    with live_run("held"):
        for key in ("a", "b", "a", "c"):
            finished_run(key)
        assert stored_keys(root) == {"held", "a", "c"}
    with live_run("d", "e", "f", "g"):
        assert stored_keys(root) == {"d", "e", "f", "g"}
    assert len(stored_keys(root)) == 3


def test_clearing_spares_a_live_run_but_not_a_killed_one(root):
    finished_run("idle")
    with live_run("held") as process:
        with pytest.raises(UsageError, match="a run is using 1 "):
            cache.clear()
        assert stored_keys(root) == {"held"}
        process.kill()
    cache.clear()
    assert not stored_keys(root)


def test_clearing_removes_what_any_release_derived_and_nothing_else(root):
    short, long = "0123456789abcdef", "0123456789abcdef" * 2
    derived = [
        *(f"derived/test-{long}/a", f"derived/.test-{long}.01234567.partial/a"),
        *(f"decoded-{short}/pixels", f"volumes/{long}/scan.npy", f"parquet/{short}/{short}/images"),
        *(f"digests/{short}.json", f"index/{short}-{short}-{short}.index"),
    ]
    others = [
        *("python/bin/python3", "uv/uv", "ci/app/pyvenv.cfg", "imagenette2.tgz", "decoded-notes/a"),
        *("derived/thesis.tex", "volumes/liver/1.nii", "parquet/a.parquet", "index/index.html"),
    ]
    for name in derived + others:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("content")
    (root / "derived" / f"link-{long}").symlink_to(root / "python")
    cache.clear()
    assert [name for name in derived + others if (root / name).exists()] == others


def test_a_full_disk_is_named_and_an_error_of_the_data_is_not_taken_for_it(root):
    def fail_with(code):
        def make(folder):
            fill(folder)
            raise OSError(code, os.strerror(code))

        cache.open_entry("test", [], make)

    with pytest.raises(cache.CacheError, match=r"No space left.*REPRISE_CACHE"):
        fail_with(errno.ENOSPC)
    with pytest.raises(FileNotFoundError):
        fail_with(errno.ENOENT)
    assert not list(root.rglob("pixels"))


def test_a_cache_that_cannot_be_written_only_stops_those_who_need_it(root):
    root.write_text("a file is in the way")
    cache.write("test", [], b"value")
    assert cache.read("test", []) is None
    with pytest.raises(cache.CacheError, match="REPRISE_CACHE"):
        cache.open_entry("test", [], fill)


@pytest.mark.parametrize("value", ["20GB", "-1", "nan"])
def test_a_wrong_bound_is_refused(monkeypatch, value):
    monkeypatch.setenv(eviction.BOUND_VARIABLE, value)
    with pytest.raises(UsageError, match="number of gigabytes"):
        cache.open_entry("test", [], fill)
