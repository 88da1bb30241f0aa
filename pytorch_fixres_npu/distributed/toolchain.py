"""What torch.compile needs from the system. Without it, the first step ends in a long traceback."""

import os
import shutil
import sys
import sysconfig
from pathlib import Path


def _list_compilers(kind: str) -> list[str]:
    """Return the compilers of which one must exist: C for Triton, and C++ for Inductor on a CPU."""
    if kind == "cuda":
        return [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return [os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")]


def find_problems(kind: str) -> list[str]:
    """Return a message if the system lacks something to compile for that kind of device."""
    missing = []
    compilers = _list_compilers(kind)
    if not any(map(shutil.which, compilers)):
        missing.append(f"the compiler {' or '.join(compilers)}")
    if sys.platform == "linux" and not Path(sysconfig.get_path("include"), "Python.h").is_file():
        missing.append("Python's headers")
    if not missing:
        return []
    remedy = "(Debian, Ubuntu: apt install g++ python3-dev)."
    return [f"torch.compile on {kind} needs {' and '.join(missing)} {remedy}"]
