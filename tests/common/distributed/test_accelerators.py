"""Choosing a build by the machine, and naming cards that it cannot use."""

import os
import shutil
import subprocess

import pytest

from common import machine
from common.distributed import accelerators
from common.distributed.accelerators import Build
from tests.contract.driver import ROOT
from tests.devices import nvidia_smi, stand_in

BUILD = Build("Torch", 13, "it is broken")


@pytest.fixture(autouse=True)
def _no_real_tools(tmp_path, monkeypatch):
    stand_in(tmp_path / "bin", "npu-smi", "exit 1")
    monkeypatch.setenv("PATH", stand_in(tmp_path / "bin", "nvidia-smi", "true"))
    for name in ("CUDA_VISIBLE_DEVICES", "REPRISE_CUDA", "ASCEND_HOME_PATH", "PYTHON"):
        monkeypatch.delenv(name, raising=False)


def set_up_by(app, home, *words):
    """The requirements files that an app's run.sh asks for, and what CANN's script has set."""
    for file in (f"{app}/run.sh", "common/devices.sh"):
        (home / file).parent.mkdir(exist_ok=True)
        shutil.copy(ROOT / file, home / file)
    recorder = 'reprise_setup() { echo "${@:2}" "${CANN:-}"; PYTHON=true; }'
    (home / "common/setup.sh").write_text(recorder)
    return subprocess.check_output(["bash", home / app / "run.sh", *words], text=True).split()


@pytest.mark.parametrize(
    ("driver", "capabilities", "paddle", "fixres", "tensorflow"),
    [
        ("580.65.06", ["9.0"], "gpu", None, "gpu"),
        ("580.65.06", ["12.0"], "gpu", None, "gpu"),
        ("535.104.05", ["8.0"], "cu126", "cu126", "gpu"),
        ("580.65.06", ["8.0", "7.0"], "cu126", "cu126", "gpu"),
        ("570.86.10", ["10.0"], None, None, "gpu"),
        ("470.256.02", ["8.0"], None, None, None),
        ("580.65.06", [], None, None, None),
    ],
)
def test_the_driver_and_the_cards_choose_the_build(
    tmp_path, driver, capabilities, paddle, fixres, tensorflow
):
    nvidia_smi(tmp_path / "bin", driver, *capabilities)
    builds = {"paddle_resnet": paddle, "pytorch_fixres_npu": fixres}
    builds |= dict.fromkeys(("tensorflow_vnet", "tensorflow_epl_resnet"), tensorflow)
    for app, build in builds.items():
        files = [f"requirements-{build}.txt"] if build else []
        assert set_up_by(app, tmp_path, "train") == files
        assert all((ROOT / app / file).exists() for file in files)
        assert set_up_by(app, tmp_path, "train", "--device=cpu") == []


def test_a_login_node_can_install_for_other_nodes(tmp_path, monkeypatch):
    monkeypatch.setenv("REPRISE_CUDA", "12")
    assert set_up_by("paddle_resnet", tmp_path) == ["requirements-cu126.txt"]
    assert set_up_by("mindspore_slb", tmp_path, "fetch", "--device=npu") == ["requirements-npu.txt"]
    assert "-r requirements-dali.txt" in (ROOT / "paddle_resnet/requirements-gpu.txt").read_text()


def test_fetch_for_an_absent_card_asks_for_its_build(tmp_path, capfd):
    stand_in(tmp_path / "bin", "nvidia-smi", "exit 9")
    with pytest.raises(subprocess.CalledProcessError):
        set_up_by("paddle_resnet", tmp_path, "fetch", "--device", "cuda")
    assert "REPRISE_CUDA=13" in capfd.readouterr().err


@pytest.mark.parametrize("app", ["pytorch_fixres_npu", "mindspore_slb"])
def test_an_npu_brings_cann_and_what_it_imports(tmp_path, monkeypatch, app):
    stand_in(tmp_path / "bin", "npu-smi", "true")
    (tmp_path / "set_env.sh").write_text("export CANN=loaded$UNSET")
    monkeypatch.setenv("ASCEND_SET_ENV", str(tmp_path / "set_env.sh"))
    assert set_up_by(app, tmp_path) == ["requirements-npu.txt", "loaded"]
    assert set_up_by(app, tmp_path, "--device", "cpu") == []
    pinned = machine.read_pins(ROOT / app / "requirements-npu.txt")
    own = "sympy" if app == "mindspore_slb" else "scipy"
    assert {"decorator", "attrs", "cffi", "cython", "pathlib2", "absl-py", own} <= pinned.keys()
    assert "Ascend NPU" in accelerators.describe_unused("auto", BUILD)[-1]


@pytest.mark.parametrize(
    ("driver", "capability", "cause"),
    [
        ("535.104.05", "8.0", "the driver is 535, and CUDA 13 needs 580. Update the driver, or"),
        ("580.65.06", "7.0", "need 7.5. Use a later GPU, or install requirements-cu126.txt"),
        ("570.86.10", "10.0", "Update the driver. This runs on the CPU"),
        ("580.65.06", "9.0", "Torch cannot use Card 9.0: it is broken"),
    ],
)
def test_an_unused_card_has_a_cause_and_a_remedy(tmp_path, driver, capability, cause):
    nvidia_smi(tmp_path / "bin", driver, capability)
    assert cause in accelerators.describe_unused("auto", BUILD)[0]
    assert accelerators.describe_unused("cpu", BUILD) == ()


def test_a_hidden_card_and_a_broken_driver_are_named(tmp_path, monkeypatch):
    nvidia_smi(tmp_path / "bin", "580.65.06", "9.0")
    monkeypatch.setitem(os.environ, "CUDA_VISIBLE_DEVICES", "")
    assert "CUDA_VISIBLE_DEVICES= hides it" in accelerators.explain_missing_gpu(BUILD)
    broken = "Failed to initialize NVML: Driver/library version mismatch"
    stand_in(tmp_path / "bin", "nvidia-smi", f"echo '{broken}'; exit 18")
    assert broken in accelerators.describe_unused("auto", BUILD)[0]


def test_a_volta_card_has_no_cuda_13_kernels():
    assert [accelerators.has_kernels_for(cuda, (7, 0)) for cuda in (12, 13)] == [True, False]
