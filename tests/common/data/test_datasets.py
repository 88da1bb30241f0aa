import functools
import hashlib
import http.server
import io
import sys
import tarfile
import threading

import pytest

from common.cli import recipes
from common.data import datasets, fingerprints
from common.errors import UsageError
from common.images import sets
from mindspore_slb.dataloading import cifar, splits
from tensorflow_vnet.config import HIPPOCAMPUS
from tests.contract.driver import ROOT
from tests.pictures import list_images

ARCHIVES = sets.ARCHIVES | {"cifar10": cifar.ARCHIVE, "hippocampus": HIPPOCAMPUS}


def download(name):
    return datasets.download(ARCHIVES[name])


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves a small archive on loopback, under a public set's file and folder names."""
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def publish(name, member="train/a.txt", md5=None):
        real = ARCHIVES[name]
        file = tmp_path / real.url.rpartition("/")[2]
        with tarfile.open(file, "w" if file.suffix == ".tar" else "w:gz") as tar:
            link = tarfile.TarInfo(f"{real.folder}/train")
            link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
            tar.addfile(link)
            for path in (f"._{real.folder}", f"{real.folder}/{member}"):
                info = tarfile.TarInfo(path)
                info.size = 2
                tar.addfile(info, io.BytesIO(b"ok"))
        url = f"http://127.0.0.1:{server.server_port}/{file.name}"
        md5 = md5 or hashlib.md5(file.read_bytes()).hexdigest()
        monkeypatch.setitem(ARCHIVES, name, real._replace(url=url, md5=md5))
        return file

    yield publish
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", ARCHIVES)
def test_a_download_shows_progress_and_is_unpacked_once(
    publish, tmp_path, name, capsys, monkeypatch
):
    served = publish(name)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (download(name) / "train/a.txt").read_text() == "ok"
    assert "100%" in capsys.readouterr().err
    assert not (tmp_path / "a.txt").exists()  # where the link led
    served.unlink()
    assert (download(name) / "train/a.txt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"member": "../../a.txt"}, "outside its folder"), ({"md5": "0" * 32}, "checksum is wrong")],
)
def test_a_bad_download_leaves_no_data(publish, tmp_path, options, message):
    publish("cifar10", **options)
    with pytest.raises(UsageError, match=message):
        download("cifar10")
    assert not list(tmp_path.rglob("a.txt"))


def test_without_a_download_the_archive_can_be_put_where_the_message_says(publish, tmp_path):
    served = publish("hippocampus")
    content, place = served.read_bytes(), tmp_path / "cache" / served.name
    served.unlink()
    with pytest.raises(UsageError, match=f"Save that file as {place}"):
        download("hippocampus")
    place.write_bytes(content[:100])
    with pytest.raises(UsageError, match="fails its checksum"):
        download("hippocampus")
    assert place.read_bytes() == content[:100]
    place.write_bytes(content)
    assert (download("hippocampus") / "train/a.txt").exists()


@pytest.mark.parametrize(
    ("name", "count"), [("imagenette", 7000), ("flowers", 1000), ("cifar10", 4)]
)
def test_a_subset_takes_the_listed_files_of_the_whole_set(tmp_path, monkeypatch, name, count):
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path))
    lines = next(ROOT.glob(f"[cm]*/**/{name}*.txt")).read_text().split()
    for line in [*lines, "train/other/other.jpg"]:
        file = tmp_path / ARCHIVES[name].folder / line.split("/", name == "flowers")[-1]
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(line)
    subset = splits.locate(f"{name}-subset")
    found = {str(f.relative_to(subset)): f.read_text() for f in subset.rglob("*") if f.is_file()}
    assert found == {line: line for line in lines} and len(found) == count


def test_the_imagenette_list_gives_the_data_that_the_recipes_state(
    real_data, tmp_path, monkeypatch
):
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path))
    (tmp_path / ARCHIVES["imagenette"].folder).symlink_to(real_data / "imagenette")
    identity = fingerprints.compute_identity(
        list_images(splits.locate("imagenette-subset")).list_files()
    )
    for recipe in ROOT.glob("*/recipes/imagenette*.yaml"):
        assert recipes.read_yaml(recipe)["expected"]["data"] == identity, recipe


def test_a_generated_set_gets_back_what_it_lost_and_keeps_what_was_edited(tmp_path, monkeypatch):
    def make(into):
        made.append(into)
        (into / "train").mkdir(parents=True)
        for name in ("gone", "cut", "edited"):
            (into / "train" / name).write_text("content")

    made = []
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path))
    train = datasets.create_once(tmp_path / "sample", make) / "train"
    (train / "gone").unlink()
    for name, text in {"cut": "con", "edited": "mine", "added": "mine"}.items():
        (train / name).write_text(text)
    for _ in range(2):
        datasets.create_once(tmp_path / "sample", make)
    texts = {file.name: file.read_text() for file in train.iterdir()}
    assert texts == {"gone": "content", "cut": "content", "edited": "mine", "added": "mine"}
    assert len(made) == 2
