"""A run that is stopped or killed inside an epoch ends as an unbroken one does."""

import random
import signal
import time
from contextlib import suppress

import psutil
import pytest

from tests.contract.driver import logged, wait_until
from tests.devices import DEVICE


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


@pytest.mark.slow
@pytest.mark.parametrize("processes", [1, pytest.param(2, marks=pytest.mark.in_one_app)])
def test_sigterm_in_the_first_epoch_leaves_a_checkpoint(driver, tmp_path, processes):
    run, words = tmp_path / "run", flags(driver, processes)
    first = driver.train(run, *words, "--save-minutes", 0)
    wait_until(lambda: any(run.glob("*/0-step-*")) or first.process.poll() is not None)
    for process in first.processes():  # as Slurm does
        with suppress(psutil.Error):
            process.terminate()
    assert "the same command resumes" in first.finish(128 + signal.SIGTERM).err
    assert "Saved the checkpoint 0-step-" in first.out and not any(run.glob("*/0/manifest.json"))
    assert "0 of 2 epochs done, and" in driver.train(run, *words[2:]).finish().out
    assert_as_unbroken(driver, run, words)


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
