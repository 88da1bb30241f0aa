"""The GPUs that the vendors' tools list, and why a framework cannot use them."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from common import watchdog


class _Minimum(NamedTuple):
    driver: int = 0
    capability: float = 0.0


# The oldest that each major version of CUDA supports. common/devices.sh has the same limits.
_MINIMUM_OF_CUDA = {11: _Minimum(450, 6.0), 12: _Minimum(525, 6.0), 13: _Minimum(580, 7.5)}
_FIRST_CAPABILITY_PAST_CU126 = 10  # builds for CUDA 12.6 have no kernels from here on
_NVIDIA_PCI_VENDOR = "0x10de"
_DISPLAY_PCI_CLASS = "0x03"
_HIDING_ALL_DEVICES = ("", "-1", "none", "nodevfiles")  # values of CUDA_VISIBLE_DEVICES
ON_THE_CPU = "This runs on the CPU; --device cpu asks for that."
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Build(NamedTuple):
    """A framework as it is installed, with why it would not use a device that is itself fit."""

    framework: str
    cuda: int | None  # the major version; None for a build without CUDA
    gpu_cause: str
    npu_cause: str = "it has no Ascend back end. docs/hardware.md lists the apps that have one"


class Gpu(NamedTuple):
    name: str
    driver: int | None = None
    capability: float | None = None
    fault: str = ""  # why nvidia-smi cannot reach it


def _run_tool(*command: str) -> tuple[bool, str]:
    """Run a vendor's tool, and return whether it succeeded and what it printed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False, f"{command[0]} is missing or does not answer"
    return done.returncode == 0, (done.stdout + done.stderr).strip()


def _query_gpus(fields: str) -> str:
    """Return what nvidia-smi prints for the comma-separated `fields`: a line for each GPU."""
    _, printed = _run_tool("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")
    return printed


def _has_nvidia_on_the_bus() -> bool:
    """Return whether the PCI bus has an NVIDIA GPU, which shows even without a driver."""
    with suppress(OSError):
        return any(
            (device / "vendor").read_text().strip() == _NVIDIA_PCI_VENDOR
            and (device / "class").read_text().startswith(_DISPLAY_PCI_CLASS)
            for device in _PCI_DEVICES.iterdir()
        )
    return False


def list_gpus() -> list[Gpu]:
    """Return the GPUs that nvidia-smi lists, or one with a `fault` if it cannot reach them."""
    works, listing = _run_tool("nvidia-smi", "-L")
    names = re.findall(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", listing, re.MULTILINE)
    # Each line, such as "535.104.05, 8.0", gives the driver's major version and the capability.
    rows = re.findall(r"(\d+)\.[\d.]+, *(\d+\.\d+)", _query_gpus("driver_version,compute_cap"))
    if rows:
        # A GPU whose name could not be read gets a general one.
        names += ["an NVIDIA GPU"] * (len(rows) - len(names))
        return [
            Gpu(name, int(driver), float(capability))
            for name, (driver, capability) in zip(names, rows, strict=False)
        ]
    if names:  # drivers before 510 do not know compute_cap
        version = re.match(r"\d+", _query_gpus("driver_version"))
        return [Gpu(name, int(version[0]) if version else None) for name in names]
    if works:
        return []
    blames_driver = re.search("NVML|NVIDIA driver", listing)
    if blames_driver or _has_nvidia_on_the_bus():
        return [Gpu("an NVIDIA GPU", fault=listing.partition("\n")[0].rstrip(". "))]
    return []


def read_driver_version(device: str) -> str | None:
    """Return the whole version of the driver for "cuda" or "npu", if the vendor's tool names it."""
    match = None
    if device == "cuda":
        match = re.search(r"^(\d+\.[\d.]+)$", _query_gpus("driver_version"), re.MULTILINE)
    elif device == "npu":
        _, printed = _run_tool("npu-smi", "info")
        match = re.search(r"Version: *(\d\S*)", printed)
    return match[1] if match else None


def has_kernels_for(cuda: int | None, capability: tuple[int, int]) -> bool:
    """Return whether a build for that major version of CUDA runs on a GPU of that capability.

    Frameworks count a GPU that is too old as a device, and then fail at its first kernel. If the
    version is unknown, every GPU passes.
    """
    major, minor = capability
    minimum = _MINIMUM_OF_CUDA.get(cuda or 0, _Minimum())
    # A capability of (7, 5) is written 7.5 in the table.
    return major + minor / 10 >= minimum.capability


def _explain_misfit(gpu: Gpu, cuda: int) -> str:
    """Return why the GPU or its driver is too old for that CUDA, or "" if neither is."""
    driver, capability = _MINIMUM_OF_CUDA.get(cuda, _Minimum())
    if gpu.capability is not None and gpu.capability < capability:
        return (
            f"its compute capability is {gpu.capability}, and CUDA {cuda} builds need "
            f"{capability}. Use a later GPU"
        )
    if gpu.driver is not None and gpu.driver < driver:
        return f"the driver is {gpu.driver}, and CUDA {cuda} needs {driver}. Update the driver"
    return ""


def explain_missing_gpu(build: Build) -> str:
    """Return why the framework has no GPU, and the remedy, as whole sentences."""
    gpus = list_gpus()
    if not gpus:
        return f"{build.framework} sees no GPU, and nvidia-smi lists none. Check the driver."
    oldest = min(gpus, key=lambda gpu: gpu.capability or 0)
    return f"{build.framework} cannot use {oldest.name}: {_find_cause(oldest, build)}."


def _find_cause(gpu: Gpu, build: Build) -> str:
    """Return why the installed framework cannot use a GPU, with the remedy."""
    if gpu.fault:
        return f"{gpu.fault}. Install or reload the driver; give a container or a job its GPUs"
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is not None and visible.strip().lower() in _HIDING_ALL_DEVICES:
        return f"CUDA_VISIBLE_DEVICES={visible} hides it. Unset that"
    misfit = _explain_misfit(gpu, build.cuda or 12)  # a build without CUDA is judged as CUDA 12
    if not misfit:
        # The GPU and its driver are fit, so the cause lies in the installed framework.
        return build.gpu_cause
    # A GPU or a driver that is too old for CUDA 13 may still run the build for CUDA 12.6 (cu126).
    is_too_new = (gpu.capability or 0) >= _FIRST_CAPABILITY_PAST_CU126
    fits_cu126 = not _explain_misfit(gpu, cuda=12) and not is_too_new
    if build.cuda == 13 and fits_cu126:
        return f"{misfit}, or install requirements-cu126.txt, as run.sh does"
    return misfit


def explain_missing_npu(build: Build) -> str:
    return f"{build.framework} cannot use the Ascend NPU: {build.npu_cause}."


def _has_npu() -> bool:
    npu_tool_works, _ = _run_tool("npu-smi", "info")
    return npu_tool_works or Path("/dev/davinci_manager").exists()  # the Ascend driver's device


def is_surely_cpu(requested_device: str) -> bool:
    """Return whether a command will run on the CPU, if that is clear without its framework.

    With an accelerator in the machine, only the framework can use it or say why it cannot.
    """
    if requested_device == "auto":
        return not (list_gpus() or _has_npu())
    return requested_device == "cpu"


def describe_unused(requested_device: str, build: Build) -> tuple[str, ...]:
    """Return a warning for each kind of accelerator that the machine has and the run cannot use.

    Call it when the run is on the CPU. Nothing is returned unless `requested_device` is "auto".
    """
    if requested_device != "auto":
        return ()
    causes = [explain_missing_gpu(build)] if list_gpus() else []
    if _has_npu():
        causes.append(explain_missing_npu(build))
    return tuple(f"{cause} {ON_THE_CPU}" for cause in causes)


def warn_if_unused(requested_device: str, build: Build) -> tuple[str, ...]:
    """Show the warnings of `describe_unused` now, and return them for the summary."""
    warnings = describe_unused(requested_device, build)
    watchdog.warn(warnings)
    return warnings
