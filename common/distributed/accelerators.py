"""The cards that the vendors' tools list, and why a framework cannot use them."""

import os
import re
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from common import watchdog

# The oldest driver and compute capability for each CUDA. common/devices.sh has the same limits.
_LEAST = {11: (450, 5.3), 12: (525, 6.0), 13: (580, 7.5)}
ON_THE_CPU = "This runs on the CPU; --device cpu asks for that."
_PCI_DEVICES = Path("/sys/bus/pci/devices")


class Build(NamedTuple):
    """A framework as it is installed. The causes hold where driver and card are fit."""

    framework: str
    cuda: int | None  # the major version; None for a build without CUDA
    gpu_cause: str
    npu_cause: str = "it has no Ascend back end. docs/hardware.md lists the apps that have one"


class Gpu(NamedTuple):
    name: str
    driver: int | None = None
    capability: float | None = None
    fault: str = ""  # why nvidia-smi cannot reach it


def _ask(*command: str) -> tuple[bool, str]:
    """Whether a vendor's tool succeeded, and what it printed."""
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return False, f"{command[0]} is missing or does not answer"
    return done.returncode == 0, (done.stdout + done.stderr).strip()


def _query(fields: str) -> str:
    return _ask("nvidia-smi", f"--query-gpu={fields}", "--format=csv,noheader")[1]


def _has_nvidia_on_the_bus() -> bool:
    with suppress(OSError):
        return any(
            (device / "vendor").read_text().strip() == "0x10de"
            and (device / "class").read_text().startswith("0x03")
            for device in _PCI_DEVICES.iterdir()
        )
    return False


def list_gpus() -> list[Gpu]:
    works, listing = _ask("nvidia-smi", "-L")
    names = re.findall(r"^GPU \d+: (.+?)(?: \(UUID.*)?$", listing, re.MULTILINE)
    rows = re.findall(r"(\d+)\.[\d.]+, *(\d+\.\d+)", _query("driver_version,compute_cap"))
    if rows:
        names += ["an NVIDIA GPU"] * (len(rows) - len(names))
        return [Gpu(name, int(d), float(c)) for name, (d, c) in zip(names, rows, strict=False)]
    if names:  # drivers before 510 do not know compute_cap
        driver = re.match(r"\d+", _query("driver_version"))
        return [Gpu(name, int(driver[0]) if driver else None) for name in names]
    if not works and (re.search("NVML|NVIDIA driver", listing) or _has_nvidia_on_the_bus()):
        return [Gpu("an NVIDIA GPU", fault=listing.partition("\n")[0].rstrip(". "))]
    return []


def has_kernels_for(cuda: int | None, capability: tuple[int, int]) -> bool:
    """A card that is too old is counted as a device, and then fails at its first kernel."""
    return capability[0] + capability[1] / 10 >= _LEAST.get(cuda or 0, (0, 0.0))[1]


def _misfit(gpu: Gpu, cuda: int) -> str:
    driver, capability = _LEAST.get(cuda, (0, 0.0))
    if gpu.capability is not None and gpu.capability < capability:
        return (
            f"its compute capability is {gpu.capability}, and CUDA {cuda} builds need "
            f"{capability}. Use a later card"
        )
    if gpu.driver is not None and gpu.driver < driver:
        return f"the driver is {gpu.driver}, and CUDA {cuda} needs {driver}. Update the driver"
    return ""


def explain_missing_gpu(build: Build) -> str:
    """The cause and the remedy, as whole sentences."""
    found = list_gpus()
    if not found:
        return f"{build.framework} sees no GPU, and nvidia-smi lists none. Check the driver."
    gpu = min(found, key=lambda gpu: gpu.capability or 0)
    visible, cause = os.environ.get("CUDA_VISIBLE_DEVICES"), _misfit(gpu, build.cuda or 12)
    if gpu.fault:
        cause = f"{gpu.fault}. Install or reload the driver; give a container or a job its GPUs"
    elif visible is not None and visible.strip().lower() in ("", "-1", "none", "nodevfiles"):
        cause = f"CUDA_VISIBLE_DEVICES={visible} hides it. Unset that"
    elif cause and build.cuda == 13 and not _misfit(gpu, 12) and (gpu.capability or 0) < 10:
        cause += ", or install requirements-cu126.txt, as run.sh does"
    return f"{build.framework} cannot use {gpu.name}: {cause or build.gpu_cause}."


def explain_missing_npu(build: Build) -> str:
    return f"{build.framework} cannot use the Ascend NPU: {build.npu_cause}."


def describe_unused(wanted: str, build: Build) -> tuple[str, ...]:
    """For a command that has come to the CPU: a warning for each kind of card that it leaves."""
    if wanted != "auto":
        return ()
    causes = [explain_missing_gpu(build)] if list_gpus() else []
    if _ask("npu-smi", "info")[0] or Path("/dev/davinci_manager").exists():
        causes.append(explain_missing_npu(build))
    return tuple(f"{cause} {ON_THE_CPU}" for cause in causes)


def warn_if_unused(wanted: str, build: Build) -> tuple[str, ...]:
    """Show `unused` now, and return it for the summary."""
    warnings = describe_unused(wanted, build)
    watchdog.warn(warnings)
    return warnings
