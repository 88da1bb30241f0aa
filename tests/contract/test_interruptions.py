"""A run that is stopped or killed inside an epoch ends as an unbroken one does."""

import ctypes
import os
import random
import signal
import socket
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from tests.contract.driver import Command, logged, summary, wait_until
from tests.devices import DEVICE

LOOPBACK = b"lo\0"
PIDFD_GETFD = 438  # the number of that system call


def flags(driver, processes, epochs=2):
    """Many steps in an epoch, and all the state that the app can have."""
    average = ("--ema-decay", 0.9) if driver.app.has_training_tools else ()
    batch = 2 if driver.app.accumulates else 1
    return ("--nproc", processes, "--batch-size", batch, "--epochs", epochs, *average)


def assert_as_unbroken(driver, run, words):
    unbroken = run.with_name("unbroken")
    driver.train(unbroken, *words).finish()
    driver.assert_same_weights(run, unbroken)
    if DEVICE == "cpu":
        assert logged(run) == logged(unbroken)


def find_interfaces(process):
    """Yield the interface that each listening socket is confined to, or None if that is hidden."""
    for listener in process.net_connections("tcp"):
        if listener.status != psutil.CONN_LISTEN:
            continue
        if "127.0.0.1" in listener.laddr.ip:
            yield LOOPBACK
            continue
        duplicate = ctypes.CDLL(None).syscall(
            PIDFD_GETFD, os.pidfd_open(process.pid), listener.fd, 0
        )
        if duplicate < 0:
            yield None
            continue
        with socket.socket(fileno=duplicate) as copy:
            yield copy.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, 16)


@dataclass(frozen=True)
class StoppedRun:
    folder: Path
    words: tuple
    command: Command
    status: str  # in its summary, when it had stopped
    interfaces: set  # those that its processes listened on


def stop_in_the_first_epoch(driver, folder, processes):
    """Send SIGTERM to each process of a training, as Slurm does.

    They are frozen meanwhile, so that the epoch does not end while their sockets are looked at.
    """
    words = flags(driver, processes)
    command = driver.train(folder, *words, "--save-minutes", 0, *driver.app.slowly)
    wait_until(lambda: any(folder.glob("*/0-step-*")) or command.process.poll() is not None)
    running = command.processes()
    interfaces = set()
    for act in (
        psutil.Process.suspend,
        lambda process: interfaces.update(find_interfaces(process)),
        psutil.Process.terminate,
        psutil.Process.resume,
    ):
        for process in running:
            with suppress(psutil.Error):
                act(process)
    command.finish(128 + signal.SIGTERM)
    return StoppedRun(folder, words, command, summary(folder)["status"], interfaces)


def assert_saved_and_resumes(driver, stopped):
    errors = stopped.command.err
    assert "SIGTERM" in errors and "the same command resumes" in errors
    assert stopped.status == "stopped" and "error:" not in errors
    assert "Saved the checkpoint 0-step-" in stopped.command.out
    assert not any(stopped.folder.glob("*/0/manifest.json"))
    without_nproc = stopped.words[2:]
    assert "0 of 2 epochs done, and" in driver.train(stopped.folder, *without_nproc).finish().out
    assert_as_unbroken(driver, stopped.folder, stopped.words)


@pytest.fixture(scope="session")
def two_stopped_ranks(driver):
    return stop_in_the_first_epoch(driver, driver.home / "stopped" / "run", processes=2)


@pytest.mark.protocol
def test_sigterm_in_the_first_epoch_leaves_a_checkpoint(driver, tmp_path):
    assert_saved_and_resumes(driver, stop_in_the_first_epoch(driver, tmp_path / "run", processes=1))


@pytest.mark.protocol(in_each_app=True)
def test_sigterm_on_two_processes_leaves_a_checkpoint(driver, two_stopped_ranks):
    assert_saved_and_resumes(driver, two_stopped_ranks)


@pytest.mark.slow
def test_the_ranks_of_one_machine_listen_on_loopback_only(two_stopped_ranks):
    if None in two_stopped_ranks.interfaces:
        pytest.skip("needs the right to look at another process's sockets")
    assert two_stopped_ranks.interfaces == {LOOPBACK}


@pytest.mark.slow
@pytest.mark.protocol
def test_sigterm_to_the_supervisor_alone_stops_the_ranks(driver, tmp_path):
    run = driver.train(tmp_path, "--epochs", 100000, "--nproc", 2, *driver.app.slowly)
    run.wait_for_checkpoint(tmp_path)
    run.process.terminate()
    assert "SIGTERM" in run.finish(128 + signal.SIGTERM).err
    assert summary(tmp_path)["status"] == "stopped" and "error:" not in run.err


@pytest.mark.release
def test_twenty_kills_at_random_moments_change_nothing(driver, tmp_path):
    run, words, draws = tmp_path / "run", flags(driver, 1, epochs=12), random.Random(0)

    def saved():
        return {folder.name for folder in run.glob("*/[0-9]*")}

    for _ in range(20):
        before, attempt = saved(), driver.train(run, *words, "--save-minutes", 0.0003)
        wait_until(lambda: saved() - before)  # noqa: B023
        time.sleep(draws.uniform(0, 0.1))
        attempt.process.kill()
        attempt.finish(-signal.SIGKILL)
    driver.train(run, *words).finish()
    assert_as_unbroken(driver, run, words)


@pytest.mark.slow
def test_muon_and_growing_crops_resume_inside_an_epoch(driver, tmp_path):
    if driver.app.name != "pytorch_fixres_npu":
        pytest.skip("for FixRes")
    run, words = tmp_path / "run", [*flags(driver, 1), "--optimizer", "muon", "--start-size", 8]
    first = driver.train(run, *words, "--workers", 2, "--save-minutes", 0)
    wait_until(lambda: any(run.glob("*/0-step-*")) or first.process.poll() is not None)
    for process in first.processes():  # the loader's process too
        process.terminate()
    assert "Saved the checkpoint 0-step-" in first.finish(128 + signal.SIGTERM).out
    driver.train(run, *words).finish()
    driver.train(tmp_path / "unbroken", *words).finish()
    driver.assert_same_weights(run, tmp_path / "unbroken")
