"""The supervisor, over ranks that need no framework."""

import os
import sys
import textwrap
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import pytest

from common.distributed import supervisor
from common.distributed.cluster import Cluster
from common.errors import RunError
from tests.contract.driver import ROOT

ALONE = Cluster(1, 1, 0, None)
RANK = """
import os, sys, time
from common import errors, logging, watchdog
print("from the launcher", flush=True)
def work():
{}
sys.exit(watchdog.run_as_rank(work, {}))
"""


def supervise(work, out, where=ALONE, timeout=60):
    program = RANK.format(textwrap.indent(work, "    "), where.node_rank)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    supervisor.supervise(
        lambda _: [sys.executable, "-c", program], environment, where, timeout, out
    )


def test_error_output_is_kept_and_the_failure_points_to_it(tmp_path, capfd):
    work = "with logging.silence_output(): os.write(2, b'native')\n"
    work += "os.write(2, b'last words')\nos.abort()"
    for _ in range(2):
        with pytest.raises(RunError, match=f"(?s)rank 0 died.*is in {tmp_path / 'logs'}"):
            supervise(work, tmp_path)
    assert capfd.readouterr().err == "last words" * 2
    kept = (tmp_path / "logs/rank-0.log").read_text()
    assert [kept.count(text) for text in ("native", "last words", "in work")] == [2, 2, 2]
    assert "from the launcher" in (tmp_path / "logs/launcher-0.log").read_text()


@pytest.mark.parametrize("kind", ["IoException", "TimeoutException"])
def test_a_rank_that_gloo_aborts_is_said_to_have_lost_another(tmp_path, kind):
    work = f"os.write(2, b'terminate called after throwing gloo::{kind}')\nos.abort()"
    with pytest.raises(RunError, match=r"^lost contact with another rank"):
        supervise(work, tmp_path)


def test_a_long_tmpdir_does_not_break_the_socket(tmp_path, monkeypatch, capfd):
    (long := tmp_path / ("x" * 150)).mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(long))
    supervise("print(os.getcwd())", None)
    assert capfd.readouterr().out == f"{os.getcwd()}\n" and not list(long.iterdir())


def test_a_refusal_writes_nothing(tmp_path):
    with pytest.raises(RunError, match=r"^no$"):
        supervise("raise errors.UsageError('no')", tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
def test_a_quiet_phase_may_outlast_the_timeout_and_a_hang_after_it_may_not(tmp_path):
    work = "with watchdog.suspend_timeout(): time.sleep(7)\n"
    work += f"open({str(tmp_path / 'done')!r}, 'w')\n"
    with pytest.raises(RunError, match=r"hangs .* no progress for 5 s"):
        supervise(work + "time.sleep(60)", None, timeout=5)
    assert (tmp_path / "done").exists()


@pytest.mark.slow
def test_a_machine_waits_for_another_that_is_busy(tmp_path):
    done = repr(str(tmp_path / "done"))
    busy = f"with watchdog.suspend_timeout(): time.sleep(10)\nopen({done}, 'w')"
    waiting = f"while not os.path.exists({done}): time.sleep(0.1)"
    # Not threads: a supervisor changes its process's folder for a moment.
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        machines = [
            pool.submit(supervise, work, tmp_path, Cluster(1, 2, rank, "127.0.0.1:1"), 6)
            for rank, work in enumerate((busy, waiting))
        ]
    assert [machine.exception() for machine in machines] == [None, None]
    assert {path.name for path in tmp_path.iterdir() if path.suffix != ".lock"} == {"done", "logs"}


def test_a_crash_at_a_finished_ranks_exit_does_not_end_one_that_still_works(tmp_path):
    done = repr(str(tmp_path / "done"))
    works = ("import atexit; atexit.register(os.abort)", f"time.sleep(3); open({done}, 'w')")
    ranks = [RANK.format(f"    {work}", rank) for rank, work in enumerate(works)]
    # As the frameworks' launchers do, it ends the other rank when one exits with a failure.
    launcher = ["bash", "-c", '"$0" -c "$2" & "$0" -c "$1" || kill $!; wait']
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    supervisor.supervise(
        lambda _: [*launcher, sys.executable, *ranks], environment, Cluster(2, 1, 0, None), 60
    )
    assert (tmp_path / "done").exists()
