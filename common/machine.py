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


def count_cores() -> int:
    """Return the number of cores that this process may use, within a container's quota."""
    count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    quota = _system_file("/sys/fs/cgroup/cpu.max").split()
    if quota and quota[0].isdecimal():
        count = min(count, max(1, int(quota[0]) // int(quota[1])))
    return count


def memory_bytes() -> int:
    total = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    limit = _system_file("/sys/fs/cgroup/memory.max").strip()
    return min(total, int(limit)) if limit.isdecimal() else total


def peak_memory_mb() -> float:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1 << 20 if sys.platform == "darwin" else 1 << 10)


def keep_freed_memory() -> None:
    """Stop glibc from unmapping freed activations, which each CPU step would fault in again."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(-4, 0)  # M_MMAP_MAX
        mallopt(-1, -1)  # M_TRIM_THRESHOLD: never


def cpu_has(*flags: str) -> bool:
    return set(flags) <= set(read_cpu_info("flags").split())


def read_cpu_info(key: str) -> str:
    found = re.search(rf"^{key}\s*: (.*)$", _system_file("/proc/cpuinfo"), re.MULTILINE)
    return found[1] if found else ""


def _system_file(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""


def describe_hardware() -> dict[str, Any]:
    return {
        "system": f"{platform.system()} {platform.machine()}",
        "cpu": read_cpu_info("model name") or platform.processor(),
        "cores": count_cores(),
        "memory_gb": round(memory_bytes() / 2**30, 1),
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
    found = {package: version for package in packages if (version := find_version(package))}
    return {"python": platform.python_version(), **found}


def read_pins(requirements: Path) -> dict[str, str]:
    """Return the versions that a requirements file pins for this platform."""
    from packaging.requirements import Requirement

    lines = [line.partition("#")[0].strip() for line in requirements.read_text().splitlines()]
    wanted = [Requirement(line) for line in lines if line and not line.startswith("-")]
    applies = [r for r in wanted if r.marker is None or r.marker.evaluate()]
    return {r.name: str(r.specifier).lstrip("=") for r in applies}
