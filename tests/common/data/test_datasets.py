import functools
import hashlib
import http.server
import io
import sys
import tarfile
import threading

import pytest

from common.data import datasets
from common.errors import UsageError


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves a small archive on loopback, under a public set's file and folder names."""
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def publish(name, member="train/a.txt", md5=None):
        real = datasets.PUBLIC[name]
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
        monkeypatch.setitem(datasets.PUBLIC, name, real._replace(url=url, md5=md5))
        return file

    yield publish
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("name", datasets.PUBLIC)
def test_a_download_shows_progress_and_is_unpacked_once(
    publish, tmp_path, name, capsys, monkeypatch
):
    served = publish(name)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert (datasets.locate(name) / "train/a.txt").read_text() == "ok"
    assert "100%" in capsys.readouterr().err
    assert not (tmp_path / "a.txt").exists()  # where the link led
    served.unlink()
    assert (datasets.locate(name) / "train/a.txt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"member": "../../a.txt"}, "outside its folder"), ({"md5": "0" * 32}, "checksum is wrong")],
)
def test_a_bad_download_leaves_no_data(publish, tmp_path, options, message):
    publish("cifar10", **options)
    with pytest.raises(UsageError, match=message):
        datasets.locate("cifar10")
    assert not list(tmp_path.rglob("a.txt"))


def test_without_a_download_the_archive_can_be_put_where_the_message_says(publish, tmp_path):
    served = publish("hippocampus")
    content, place = served.read_bytes(), tmp_path / "cache" / served.name
    served.unlink()
    with pytest.raises(UsageError, match=f"Save that file as {place}"):
        datasets.locate("hippocampus")
    place.write_bytes(content[:100])
    with pytest.raises(UsageError, match="fails its checksum"):
        datasets.locate("hippocampus")
    assert place.read_bytes() == content[:100]
    place.write_bytes(content)
    assert (datasets.locate("hippocampus") / "train/a.txt").exists()
