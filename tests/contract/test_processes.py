"""Several processes train as one does, and a failure ends them all."""

import signal

import numpy as np
import pytest

from common.metrics import flatten_scores
from tests.contract.driver import checkpoints, free_master, summary
from tests.devices import DEVICE, VISIBLE, cards

ENDLESS = ("--epochs", 100000)


def assert_same_training(driver, run, unbroken):
    ours, theirs = driver.weights(run), driver.weights(unbroken)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-3, atol=1e-4, err_msg=name)
    assert summary(run)["examples"] == driver.app.kind.sizes["val"]
    assert summary(run)["verdict"] == "reproduced"


def node(driver, out, rank, master, *words):
    own_card = {} if DEVICE == "cpu" else {VISIBLE[DEVICE]: cards()[-rank]}
    place = ("--nnodes", 2, "--node-rank", rank, "--master", master)
    return driver.train(out, *place, *words, variables=own_card)


@pytest.fixture(scope="session")
def on_two_machines(driver):
    master, out = free_master(), driver.home / "two machines"
    first, second = (node(driver, out, rank, master) for rank in (0, 1))
    assert (first.finish().err, second.finish().err, second.out) == ("", "", "")
    return out


@pytest.mark.slow
@pytest.mark.in_one_app
def test_two_machines_train_as_one_process_or_are_a_departure(driver, unbroken, on_two_machines):
    if driver.app.accumulates:
        assert_same_training(driver, on_two_machines, unbroken)
    else:
        assert summary(on_two_machines)["departures"] == ["replicas is 2, not 1"]
        assert summary(on_two_machines)["examples"] == driver.app.kind.sizes["val"]


@pytest.mark.slow
@pytest.mark.in_one_app
def test_the_logs_do_not_list_the_environment(on_two_machines):
    logs = [file.read_text() for file in (on_two_machines / "logs").iterdir()]
    assert len(logs) == 4 and not any("CONTRACT_MARK" in text for text in logs)


@pytest.mark.slow
@pytest.mark.protocol
def test_a_run_of_two_processes_resumes(driver, unbroken, on_two_machines, tmp_path):
    first = driver.train(tmp_path, "--nproc", 2, *driver.app.slowly)
    first.wait_for_checkpoint(tmp_path)
    first.process.kill()
    first.finish(-signal.SIGKILL)  # which also sees that no rank outlives it
    if driver.app.accumulates:
        assert "Resuming" in driver.train(tmp_path, "--nproc", 1).finish().out
        assert_same_training(driver, tmp_path, unbroken)
    else:
        driver.train(tmp_path, "--nproc", 1).refused("2 processes", "--nproc")
        assert "Resuming" in driver.train(tmp_path).finish().out
        driver.assert_same_weights(tmp_path, on_two_machines)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("processes", "batch"), [pytest.param(1, 1, marks=pytest.mark.release), (2, 5)]
)
@pytest.mark.slow
@pytest.mark.in_one_app
def test_scores_are_the_checkpoints_at_any_batch_size_and_count(
    driver, unbroken, tmp_path, processes, batch
):
    flags = ("--nproc", processes, "--batch-size", batch, "--out", tmp_path)
    driver.start("eval", "--checkpoint", unbroken, *flags).finish()
    assert summary(tmp_path)["examples"] == driver.app.kind.sizes["val"]
    assert summary(tmp_path)["weights_sha256"] == summary(unbroken)["weights_sha256"]
    assert flatten_scores(summary(tmp_path)["metrics"]) == pytest.approx(
        flatten_scores(summary(unbroken)["metrics"]), rel=1e-5
    )


@pytest.mark.slow
@pytest.mark.protocol
def test_ctrl_c_ends_the_run(driver, tmp_path):
    run, number = driver.train(tmp_path, *ENDLESS), signal.SIGINT
    run.wait_for_checkpoint(tmp_path)
    run.process.send_signal(number)
    seen = signal.Signals(run.finish(None).process.returncode - 128)
    assert seen == number or (seen == signal.SIGTERM and driver.app.turns_sigint_into_sigterm)
    assert seen.name in run.err
    assert summary(tmp_path)["status"] == "stopped" and "error:" not in run.err


@pytest.mark.slow
@pytest.mark.protocol
def test_a_rank_that_dies_ends_the_other_machine(driver, tmp_path):
    patience = 600 if driver.app.notices_a_lost_machine else 45
    master, flags = free_master(), (*ENDLESS, "--rank-timeout", patience)
    first, second = (node(driver, tmp_path, rank, master, *flags) for rank in (0, 1))
    first.wait_for_checkpoint(tmp_path)
    max(second.processes(), key=lambda process: len(process.parents())).kill()
    assert "rank 1 died" in second.finish(1).err
    assert f"is in {tmp_path / 'logs'}" in second.err
    assert {"rank-1.log", "launcher-1.log"} <= {file.name for file in tmp_path.glob("logs/*")}
    if driver.app.notices_a_lost_machine:
        assert "lost contact with another rank" in first.finish(1, seconds=20).err
    else:
        assert "--rank-timeout" in first.finish(1).err


@pytest.mark.slow
@pytest.mark.protocol
@pytest.mark.parametrize("ranks", [(0,), (0, 0)], ids=["absent", "doubled"])
def test_a_rank_that_is_absent_or_doubled_ends_the_others(driver, tmp_path, ranks):
    master = free_master()
    seconds = driver.app.start_seconds
    started = [node(driver, tmp_path, rank, master, "--rank-timeout", seconds) for rank in ranks]
    errors = [command.finish(1).err for command in started]
    assert all("--node-rank" in error for error in errors)
    assert sum(f"no progress for {seconds} s" in error for error in errors) == 1
    assert sum("--node-rank 0 is already in use" in error for error in errors) == len(ranks) - 1
    assert not checkpoints(tmp_path)


@pytest.mark.slow
@pytest.mark.in_one_app
def test_a_loss_that_is_not_finite_stops_training(driver, tmp_path):
    assert "not finite" in driver.train(tmp_path, "--lr", "1e30").finish(1).err
    assert summary(tmp_path)["status"] == "failed"
    if checkpoints(tmp_path):
        assert all(np.isfinite(values).all() for values in driver.weights(tmp_path).values())
