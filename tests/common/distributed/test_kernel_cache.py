"""The cache of the kernels that NVIDIA's driver compiles."""

import os

import pytest

from common.distributed import kernel_cache
from common.errors import RunError
from tests.common.distributed.test_supervisor import supervise


def test_kernels_are_kept_in_reprises_cache_unless_the_user_has_chosen(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "environ", {"REPRISE_CACHE": str(tmp_path)})
    kernel_cache.configure()
    assert os.environ["CUDA_CACHE_PATH"] == str(tmp_path / "cuda-kernels")
    assert 2**31 < int(os.environ["CUDA_CACHE_MAXSIZE"]) <= 2**32
    assert not list(tmp_path.iterdir())

    chosen = {"CUDA_CACHE_PATH": "/scratch/kernels", "CUDA_CACHE_MAXSIZE": "1000"}
    monkeypatch.setattr(os, "environ", dict(chosen))
    kernel_cache.configure()
    assert os.environ == chosen


def test_only_the_drivers_files_count_as_progress(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path))
    watch = kernel_cache.CompilationWatch(interval_seconds=0)
    for name, is_kernel in (("job.log", False), ("runs/a/log", False), ("a/3/9f04c1", True)):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text("content")
        assert watch.has_progress() == is_kernel
    assert not watch.has_progress()


@pytest.mark.slow
def test_compiling_may_outlast_the_timeout_and_a_hang_after_it_may_not(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_CACHE_PATH", str(tmp_path))
    kernels = tmp_path / "a" / "3"
    kernels.mkdir(parents=True)
    work = "for number in range(14):\n"
    work += "    time.sleep(0.5)\n"
    work += f"    with open(f'{kernels}/{{number}}', 'w') as file: file.write('code')\n"
    with pytest.raises(RunError, match=r"hangs .* no progress for 5 s"):
        supervise(work + "time.sleep(60)", None, timeout=5)
    assert len(list(kernels.iterdir())) == 14
