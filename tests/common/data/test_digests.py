import os
import time

from common.data import digests


def test_a_file_is_hashed_once_and_again_after_any_write(tmp_path, monkeypatch):
    (file := tmp_path / "a").write_bytes(b"one")
    monkeypatch.setattr(digests, "_SETTLED_NS", 0)
    first, before = digests.hash_files(tmp_path, ["a"]), file.stat()
    with monkeypatch.context() as patch:
        patch.setattr(digests, "hash_file", None)
        assert digests.hash_files(tmp_path, ["a"]) == first
    time.sleep(0.02)
    file.write_bytes(b"two")
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert digests.hash_files(tmp_path, ["a"]) == [f"3:{digests.hash_bytes(b'two')}"] != first
