"""Calling a reader in a process with little memory and time."""

import os
import subprocess
import sys

from tests.contract.driver import ROOT

PROGRAM = """
import importlib, pathlib, psutil, resource, sys
from common.errors import run_for_exit_status
read = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + (300 << 20),) * 2)
sys.exit(run_for_exit_status(lambda: read(pathlib.Path(sys.argv[3]))))
"""


def refusal(module, function, path):
    command = [sys.executable, "-c", PROGRAM, module, function, path]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=30)
    assert done.returncode == 2 and len(done.stderr) < 1000, done.stderr[-1000:]
    return done.stderr
