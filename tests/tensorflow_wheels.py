"""For both TensorFlow apps: the search for a library of NVIDIA's wheels."""

import os
import subprocess
import sys

from tests.contract.driver import ROOT


def check_preload(home, start):
    """TensorFlow asks for the library by its bare name. That must work once `start` has run."""
    name, folder = "libcusolver.so.11", home / "nvidia/cusolver/lib"
    folder.mkdir(parents=True)
    empty = ["gcc", "-shared", f"-Wl,-soname,{name}", "-x", "c", os.devnull, "-o", folder / name]
    subprocess.run(empty, check=True)
    program = (
        f"{start}\nimport ctypes\nctypes.CDLL('{name}')\nprint(open('/proc/self/maps').read())"
    )
    variables = os.environ | {"PYTHONPATH": f"{home}{os.pathsep}{ROOT}"}
    assert str(folder) in subprocess.check_output(
        [sys.executable, "-c", program], env=variables, text=True
    )
