"""What torch.compile needs from the system. Without it, the first step ends in a long traceback."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def _compilers(kind: str) -> list[str]:
    """Triton builds its launchers in C; Inductor's own code is C++."""
    if kind == "cuda":
        return [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return [os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")]


def problems(kind: str) -> list[str]:
    missing = []
    compilers = _compilers(kind)
    if not any(map(shutil.which, compilers)):
        missing.append(f"the compiler {' or '.join(compilers)}")
    if sys.platform == "linux" and not Path(sysconfig.get_path("include"), "Python.h").is_file():
        missing.append("Python's headers")
    remedy = "(Debian, Ubuntu: apt install g++ python3-dev). Or pass --compile false."
    return [f"torch.compile on {kind} needs {' and '.join(missing)} {remedy}"] if missing else []
