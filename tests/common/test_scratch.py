import os
import subprocess
import sys

from tests.contract.driver import ROOT, wait_until

HOLD = """
from common.scratch import scratch_folder
with scratch_folder() as folder:
    print(folder, flush=True)
    input()
"""


def hold(temporary):
    environment = os.environ | {"TMPDIR": str(temporary), "PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    process = subprocess.Popen([sys.executable, "-c", HOLD], env=environment, text=True, **pipes)
    return process, process.stdout.readline().strip()


def test_a_scratch_folder_goes_with_its_process_and_no_other_does(tmp_path):
    for name in ("reprise-abandoned/.scratch.lock", "reprise-mine/notes"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    (killed, first), (ended, _) = hold(tmp_path), hold(tmp_path)
    ended.communicate("\n")
    assert {str(path) for path in tmp_path.iterdir()} == {first, str(tmp_path / "reprise-mine")}
    killed.kill()
    killed.communicate()
    wait_until(lambda: not os.path.exists(first), seconds=10)
