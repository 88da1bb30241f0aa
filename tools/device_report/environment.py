"""The source, the machine and the libraries on which a report is made."""

import importlib
import platform
import re
import shutil
import subprocess
from importlib import metadata
from typing import Any

import common
from common import machine
from common.distributed import accelerators
from tools.device_report.request import ROOT, Request

_DEVICE_LIBRARIES = re.compile("nvidia-(cuda-runtime|cudnn|nccl|nvjpeg)|triton")


def describe(request: Request) -> dict[str, Any]:
    """Return the report's entries about where it was made."""
    hardware = machine.describe_hardware()
    hardware["libc"] = " ".join(platform.libc_ver()).strip()
    hardware["gpus"] = [gpu._asdict() for gpu in accelerators.list_gpus()]
    return {
        "release": common.__version__,
        "commit": _find_commit() or request.commit,
        "machine": hardware,
        "driver": accelerators.read_driver_version(request.device),
        "versions": _find_versions(request),
    }


def _find_commit() -> str | None:
    """Return the checkout's commit, with "-dirty" if it has changes, or None outside git."""
    # Without a .git of its own, git would name the commit of a repository around this folder.
    if not (ROOT / ".git").exists() or not shutil.which("git"):
        return None
    words = ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"]
    described = subprocess.run(words, cwd=ROOT, capture_output=True, text=True)
    return described.stdout.strip() or None


def _find_versions(request: Request) -> dict[str, str]:
    """Return the versions of Python, the app's main packages and the devices' libraries."""
    app = importlib.import_module(".".join(request.app.relative_to(ROOT).parts))
    installed = (distribution.name or "" for distribution in metadata.distributions())
    libraries = sorted(filter(_DEVICE_LIBRARIES.match, installed))
    return machine.find_versions([*app.PACKAGES, *libraries])
