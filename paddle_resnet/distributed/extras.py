"""Installing the optional parts, DALI and TensorRT, when they are first needed."""

import importlib
import os
import subprocess
from pathlib import Path

import common
from common.errors import UsageError


def require(requirements: Path, purpose: str) -> None:
    """Install an optional part into the environment that run.sh made; any other is left alone."""
    if not os.environ.get("REPRISE_VENV"):
        raise UsageError(f"{purpose} needs more packages: pip install -r {requirements}")
    script = Path(common.__file__).with_name("setup.sh")
    command = ["bash", str(script), str(requirements.parent), requirements.name]
    if subprocess.call(command, env={**os.environ, "PYTHON": ""}, stdout=subprocess.DEVNULL):
        raise UsageError(f"{purpose} needs {requirements}, which could not be installed.")
    importlib.invalidate_caches()
