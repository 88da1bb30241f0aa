import functools
import hashlib
import http.server
import io
import tarfile
import threading

import pytest

from common import datasets
from common.errors import UsageError


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Serves an archive with one member on loopback, as the data set 'tiny'."""
    monkeypatch.setenv("REPRISE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()

    def publish(member, md5=None, name="t.tgz"):
        with tarfile.open(tmp_path / "t.tgz", "w:gz") as tar:
            info = tarfile.TarInfo(member)
            info.size = 2
            tar.addfile(info, io.BytesIO(b"ok"))
        md5 = md5 or hashlib.md5((tmp_path / "t.tgz").read_bytes()).hexdigest()
        url = f"http://127.0.0.1:{server.server_port}/{name}"
        monkeypatch.setitem(datasets.PUBLIC, "tiny", datasets.Archive(url, md5, "set"))

    yield publish
    server.shutdown()
    server.server_close()


def test_a_download_is_unpacked_once(publish, tmp_path):
    publish("set/a.txt")
    assert (datasets.locate("tiny") / "a.txt").read_text() == "ok"
    (tmp_path / "t.tgz").unlink()
    assert (datasets.locate("tiny") / "a.txt").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"member": "../a.txt"}, "outside its folder"),
        ({"member": "set/a.txt", "md5": "0" * 32}, "checksum is wrong"),
        ({"member": "set/a.txt", "name": "gone.tgz"}, r"Save that file as .*cache/gone\.tgz"),
    ],
)
def test_a_bad_download_leaves_no_data(publish, tmp_path, options, message):
    publish(**options)
    with pytest.raises(UsageError, match=message):
        datasets.locate("tiny")
    assert not list(tmp_path.rglob("a.txt"))
