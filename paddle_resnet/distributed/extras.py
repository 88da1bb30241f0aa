"""Installing the optional parts, DALI and TensorRT, when they are first needed."""

import importlib
import os
import subprocess
from importlib.util import find_spec
from pathlib import Path

import common
from common.errors import UsageError


def is_dali_installed() -> bool:
    # find_spec raises an error for a module whose parent package is missing.
    return bool(find_spec("nvidia") and find_spec("nvidia.dali"))


def install(requirements: Path, purpose: str) -> None:
    """Install an optional part into the environment that run.sh made.

    Any other environment is the user's, so there this only says what to install.

    `purpose` names what needs the packages, for the error messages.
    """
    # run.sh sets this variable if the environment is its own.
    if not os.environ.get("REPRISE_VENV"):
        raise UsageError(f"{purpose} needs more packages: pip install -r {requirements}")
    script = Path(common.__file__).with_name("setup.sh")
    command = ["bash", str(script), str(requirements.parent), requirements.name]
    # PYTHON is cleared, since it would tell setup.sh that the user provides the environment.
    status = subprocess.call(command, env={**os.environ, "PYTHON": ""}, stdout=subprocess.DEVNULL)
    if status != 0:
        raise UsageError(f"{purpose} needs {requirements}, which could not be installed.")
    importlib.invalidate_caches()
