"""What Horovod needs on a machine with a GPU is checked before anything is installed."""

import subprocess
from pathlib import Path

import pytest

from tests.common.setups import environment
from tests.contract.driver import ROOT
from tests.devices import nvidia_smi, stand_in

APP = ROOT / "tensorflow_vnet"
NCCL_FILES = ("include/nccl.h", "lib/libnccl.so")
without_system_nccl = pytest.mark.skipif(
    any(Path(prefix, "include/nccl.h").exists() for prefix in ("/usr", "/usr/local")),
    reason="the system's own NCCL would be found",
)


def write_toolkit(folder, version="12.2", files=()):
    """Write a CUDA toolkit with further empty files, and return a PATH with its nvcc."""
    for name in files:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    banner = f"Cuda compilation tools, release {version}, V{version}.140"
    return stand_in(folder / "bin", "nvcc", f"echo '{banner}'")


def run_on_a_gpu(tmp_path, *flags, **variables):
    """Start the app with Horovod on a full disk, so that it can never begin to install."""
    path = nvidia_smi(tmp_path / "tools", "535.104.05", "8.0")
    stand_in(tmp_path / "tools", "df", "printf 'titles\\ndisk 0 0 0\\n'")
    variables |= {"HOROVOD_CUDA_HOME": tmp_path / "cuda", "REPRISE_VENVS": tmp_path / "venvs"}
    command = ["bash", APP / "run.sh", "--help", "--engine", "horovod", *flags]
    return subprocess.run(
        command, env=environment(PATH=path, **variables), capture_output=True, text=True
    )


@pytest.mark.parametrize(
    ("version", "files", "cause"),
    [
        (None, (), "compiler nvcc, and none was found"),
        ("13.0", NCCL_FILES, "nvcc is of 13.0"),
        ("11.8", NCCL_FILES, "nvcc is of 11.8"),
        pytest.param("12.2", (), "nccl.h", marks=without_system_nccl),
        pytest.param("12.2", ["include/nccl.h"], "libnccl.so", marks=without_system_nccl),
    ],
)
def test_a_missing_need_is_named_and_nothing_is_installed(tmp_path, version, files, cause):
    if version:
        write_toolkit(tmp_path / "cuda", version, files)
    done = run_on_a_gpu(tmp_path)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 2 and cause in line and "--nproc" in line
    assert not (tmp_path / "venvs/tensorflow_vnet-horovod").exists()


def test_a_build_for_the_cpu_and_a_given_python_need_no_toolkit(tmp_path):
    assert "0 MB are free" in run_on_a_gpu(tmp_path, "--device", "cpu").stderr
    stand_in(tmp_path, "python", "echo started")
    assert run_on_a_gpu(tmp_path, PYTHON=tmp_path / "python").stdout == "started\n"


@pytest.mark.parametrize(
    ("files", "variables"),
    [
        (NCCL_FILES, {}),
        (["targets/x86_64-linux/include/nccl.h", "lib64/libnccl_static.a"], {}),
        (["my nccl/include/nccl.h", "my nccl/lib/libnccl.so"], {"HOROVOD_NCCL_HOME": "my nccl"}),
        (["a/include/nccl.h", "a/lib/libnccl.so"], {"CMAKE_PREFIX_PATH": "absent:a"}),
        (["a/nccl.h", "b/libnccl.so"], {"HOROVOD_NCCL_INCLUDE": "a", "HOROVOD_NCCL_LIB": "b"}),
        ((), {"HOROVOD_GPU_OPERATIONS": "MPI"}),
    ],
)
def test_a_machine_that_has_it_all_passes(tmp_path, files, variables):
    path = write_toolkit(tmp_path, files=files)
    variables = {"PATH": path, "HOROVOD_GPU_OPERATIONS": "NCCL"} | variables
    subprocess.run(["bash", APP / "check_horovod.sh"], cwd=tmp_path, env=variables, check=True)
