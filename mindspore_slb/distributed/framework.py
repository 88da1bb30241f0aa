"""Importing MindSpore, which reads its environment only once, and keeping it quiet."""

import logging
import os
import shutil
import subprocess
import sys
import warnings
from importlib.util import find_spec
from pathlib import Path

from common import watchdog
from common.distributed import kernel_cache
from common.errors import UsageError
from common.logging import silence_output
from mindspore_slb import FOLDER

_GLOG_FATAL = "4"  # the log level at which MindSpore prints nothing that it survives
_MSRUN_VARIABLES = ("MS_ROLE", "MS_WORKER_NUM", "MS_SCHED_HOST", "RANK_ID", "RANK_SIZE")
_STDERR_DESCRIPTOR = 2


def import_mindspore() -> None:
    """Import MindSpore quietly, after setting the variables that it reads on import."""
    if not find_spec("mindspore"):
        raise UsageError(f"MindSpore is missing: pip install -r {FOLDER / 'requirements.txt'}")
    if "mindspore" not in sys.modules:
        kernel_cache.configure()
        cuda_home = find_cuda_11()
        if cuda_home:
            os.environ["CUDA_HOME"] = str(cuda_home)
    if not _is_verbose():
        os.environ.setdefault("GLOG_v", _GLOG_FATAL)  # its errors also arrive as exceptions
        logging.disable(logging.ERROR)
    with silence_output():
        import mindspore  # noqa: F401
    if not _is_verbose():
        warnings.simplefilter("ignore")


def import_in_child_process() -> None:
    """Import MindSpore in a child process, which is none of msrun's ranks even if its parent is."""
    watchdog.die_with_parent()
    for name in _MSRUN_VARIABLES:
        os.environ.pop(name, None)
    import_mindspore()


def silence_native_errors() -> None:
    """Send the stderr of MindSpore's C++ code to the rank's log file.

    Python's `sys.stderr` stays on the console. This is needed since each rank prints its network
    connections, whatever log level GLOG_v sets.
    """
    if _is_verbose():
        return
    console = os.dup(_STDERR_DESCRIPTOR)
    sys.stderr = os.fdopen(console, "w", buffering=1, errors="backslashreplace")
    os.dup2(watchdog.open_log(), _STDERR_DESCRIPTOR)


def find_cuda_11() -> Path | None:
    """Return the folder of an installed CUDA 11, if there is one.

    MindSpore loads its GPU back end only if $CUDA_HOME/bin/nvcc says that it is CUDA 11.
    """
    for cuda_home in _list_cuda_folders():
        try:
            version = subprocess.check_output([cuda_home / "bin/nvcc", "--version"])
        except (OSError, subprocess.CalledProcessError):
            continue
        if b"release 11." in version:
            return cuda_home
    return None


def _list_cuda_folders() -> list[Path]:
    """Return the places where CUDA may be, with the user's own choice first."""
    folders = []
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        if os.environ.get(variable):
            folders.append(Path(os.environ[variable]))
    nvcc = shutil.which("nvcc")
    if nvcc:
        folders.append(Path(nvcc).resolve().parents[1])
    return folders + sorted(Path("/usr/local").glob("cuda-11*"), reverse=True)


def _is_verbose() -> bool:
    return bool(os.environ.get("REPRISE_VERBOSE"))
