"""A run that a signal stops is `stopped`, and one whose rank fails is `failed`."""

import os
import signal
import subprocess
import sys

import pytest

from common.run import run_folder
from tests.contract.driver import ROOT

# A run without a framework. With RANKS, it supervises that many copies of itself.
PROGRAM = """
import os, sys, time
from pathlib import Path
from contextlib import ExitStack
from common import errors, signals, watchdog
from common.distributed import cluster, supervisor
from common.run import run_folder

out, phase, rank = Path(sys.argv[1]), sys.argv[2], int(os.environ.get("RANK", 0))
ranks = int(os.environ.pop("RANKS", 0))

def launch():
    script = f'for rank in $(seq 0 {ranks - 1}); do RANK=$rank "$@" & done; wait'
    command = ["bash", "-c", script, "-", sys.executable, *sys.argv]
    supervisor.supervise(lambda _: command, os.environ, cluster.Cluster(ranks, 1, 0, None), 60, out)

def work():
    with ExitStack() as stack:
        if rank == 0:
            stack.enter_context(run_folder.record_failure(out, {}))
        deferring = watchdog.defer_stop_until_saved()
        pending = [] if phase == "export" else stack.enter_context(deferring)
        time.sleep(0.1)  # for the supervisor to hear of it
        os.write(1, f"{rank} {os.getpid()}\\n".encode())
        while not (out / "agreed").exists():
            if pending:
                (out / "agreed").touch()
            time.sleep(0.01)
        if phase == "full disk":
            raise errors.UsageError("cannot save")
        if phase == "slow main rank" and rank == 0:
            time.sleep(0.5)
            (out / "undisturbed").touch()
        signals.stop(signal_number, is_saved=True)

signal_number = int(sys.argv[3])
sys.exit(watchdog.run_as_rank(launch if ranks else work, rank))
"""


def signal_a_run(out, ranks, phase, number, target_rank=None):
    """Return the exit status, the summary's status and all error output."""
    (out / "program.py").write_text(PROGRAM)
    command = [sys.executable, out / "program.py", out, phase, str(int(number))]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "RANKS": str(ranks)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            pids = dict(map(int, process.stdout.readline().split()) for _ in range(ranks or 1))
            os.kill(pids.get(target_rank, process.pid), number)
            errors = process.communicate(timeout=30)[1]
        finally:
            process.kill()
    logs = "".join(file.read_text() for file in out.glob("logs/rank-*"))
    return process.returncode, run_folder.read_summary(out).status, errors + logs


@pytest.mark.parametrize(
    ("ranks", "phase", "number", "target_rank"),
    [
        (0, "training", signal.SIGUSR1, None),
        (2, "training", signal.SIGINT, None),
        (2, "training", signal.SIGTERM, 1),  # as a machine sees a signal to another one
        (2, "export", signal.SIGTERM, None),
    ],
)
def test_a_stop_is_no_failure(tmp_path, ranks, phase, number, target_rank):
    code, status, output = signal_a_run(tmp_path, ranks, phase, number, target_rank)
    assert (code, status) == (128 + number, "stopped")
    assert f"stopped by {number.name}" in output and "error:" not in output


def test_the_first_rank_to_stop_does_not_end_the_others(tmp_path):
    assert signal_a_run(tmp_path, 2, "slow main rank", signal.SIGTERM)[1] == "stopped"
    assert (tmp_path / "undisturbed").exists()


def test_a_rank_that_is_ended_because_another_died_has_failed(tmp_path):
    code, status, output = signal_a_run(tmp_path, 2, "training", signal.SIGKILL, target_rank=1)
    assert (code, status) == (1, "failed") and "error: rank 1 died" in output


def test_a_stop_does_not_hide_that_the_save_failed(tmp_path):
    code, status, output = signal_a_run(tmp_path, 1, "full disk", signal.SIGTERM)
    assert (code, status) == (2, "failed") and "error: cannot save" in output
