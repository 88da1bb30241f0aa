"""What this machine has, and the packages that a run needs on it."""

import ctypes
import os
import platform
import re
import resource
import shutil
import sys
from collections.abc import Iterable
from importlib import metadata
from pathlib import Path
from typing import Any

# Parameters of glibc's mallopt, from malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_MAX = -4


def count_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else (os.cpu_count() or 1)
    # The file has the CPU time that is allowed in each period, or "max", and then that period.
    limit = _read_system_file("/sys/fs/cgroup/cpu.max").split()
    if limit and limit[0].isdecimal():
        allowed_time = int(limit[0])
        period = int(limit[1])
        allowed_cores = max(1, allowed_time // period)
        return min(count, allowed_cores)
    return count


def read_memory_bytes() -> int:
    """Return the machine's memory, or a container's limit if that is lower."""
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _read_system_file("/sys/fs/cgroup/memory.max").strip()
    return min(total, int(limit)) if limit.isdecimal() else total


def read_peak_memory_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    units_per_mb = 2**20 if sys.platform == "darwin" else 2**10  # bytes there, and kB on Linux
    return peak / units_per_mb


def keep_freed_memory() -> None:
    """Make glibc keep freed memory for reuse, instead of returning it to the system.

    Each training step on the CPU frees its activations, and the next would pay page faults to get
    that memory back.
    """
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_MAX, 0)  # large blocks come from the heap too
        mallopt(_M_TRIM_THRESHOLD, -1)  # the heap never shrinks


def cpu_has(*flags: str) -> bool:
    """Return whether the CPU has all these features, named as in /proc/cpuinfo."""
    return set(flags) <= set(read_cpu_info("flags").split())


def read_cpu_info(key: str) -> str:
    """Return a field of /proc/cpuinfo, or "" where there is none."""
    match = re.search(rf"^{key}\s*: (.*)$", _read_system_file("/proc/cpuinfo"), re.MULTILINE)
    return match[1] if match else ""


def _read_system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def describe_hardware() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": read_cpu_info("model name") or platform.processor(),
        "cores": count_cores(),
        "memory_gb": round(read_memory_bytes() / 2**30, 1),
    }


def describe() -> list[str]:
    """Return the doctor's lines about the machine."""
    lines = [", ".join(f"{name} {value}" for name, value in describe_hardware().items())]
    if os.path.isdir("/dev/shm"):
        lines.append(f"shared memory {shutil.disk_usage('/dev/shm').free / 2**30:.1f} GB free")
    return lines


def find_version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def find_versions(packages: Iterable[str]) -> dict[str, str]:
    """Return the versions of Python and of those packages that are installed."""
    versions = {"python": platform.python_version()}
    for package in packages:
        if version := find_version(package):
            versions[package] = version
    return versions


def read_pins(requirements: Path) -> dict[str, str]:
    """Return the versions that a requirements file pins for this platform."""
    from packaging.requirements import Requirement

    pins = {}
    for line in requirements.read_text().splitlines():
        text = line.partition("#")[0].strip()
        if not text or text.startswith("-"):  # a comment, or an option of pip
            continue
        requirement = Requirement(text)
        if requirement.marker is None or requirement.marker.evaluate():
            pins[requirement.name] = str(requirement.specifier).lstrip("=")
    return pins
