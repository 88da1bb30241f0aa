"""Running a command again resumes it, and checkpoints are whole or absent."""

import json
import resource
import shutil
import signal

import pytest

from tests.contract.driver import EPOCHS, checkpoints, contents, logged, summary
from tests.devices import DEVICE


@pytest.mark.protocol
def test_a_live_run_is_guarded(driver, tmp_path):
    first = driver.train(tmp_path, *driver.app.slowly)
    first.wait_for_checkpoint(tmp_path)
    first.process.send_signal(signal.SIGSTOP)
    driver.train(tmp_path).refused("live run", "--out")
    first.process.kill()
    first.finish(-signal.SIGKILL)


@pytest.mark.protocol(in_each_app=True)
def test_a_killed_run_resumes_to_the_same_bits(driver, unbroken, tmp_path):
    first = driver.train(tmp_path, *driver.app.slowly)
    first.wait_for_checkpoint(tmp_path)
    first.process.kill()
    first.finish(-signal.SIGKILL)
    done = int(checkpoints(tmp_path)[-1].name) + 1
    assert done < EPOCHS
    assert f"{done} of {EPOCHS}" in driver.train(tmp_path).finish().out
    driver.assert_same_weights(tmp_path, unbroken)
    (records, scalars), (their_records, their_scalars) = logged(tmp_path), logged(unbroken)
    assert [step for step, _ in records] == [step for step, _ in their_records]
    assert {step for tag, step, _ in scalars if "step/" not in tag} == set(range(EPOCHS))
    if DEVICE == "cpu":
        assert (records, scalars) == (their_records, their_scalars)


@pytest.mark.slow
@pytest.mark.protocol
def test_changed_files_are_noticed_and_a_gone_one_can_be_passed_over(
    driver, unbroken, copy, tmp_path
):
    last = checkpoints(copy)[-1]
    manifest = json.loads((last / "manifest.json").read_text())
    (last / "manifest.json").write_text(json.dumps(manifest | {"epoch": EPOCHS + 3}))
    data = shutil.copytree(driver.data, tmp_path / "data")
    first, second, *_ = driver.app.kind.files(data, "train")
    driver.app.kind.alter(first)
    driver.train(copy, "--data", data).refused("1 changed", first.name.partition(".")[0])
    shutil.copytree(driver.data, data, dirs_exist_ok=True)
    second.unlink()
    driver.train(copy, "--data", data).refused("--skip-bad-files")
    text = driver.train(copy, "--data", data, "--skip-bad-files").finish().out
    assert f"{last} is damaged" in text and f"{EPOCHS - 1} of {EPOCHS}" in text
    assert summary(copy)["skipped_files"] == 1 and "gone" in summary(copy)["warnings"][0]


@pytest.mark.protocol
def test_a_finished_run_says_so_and_other_training_is_refused(driver, copy, tmp_path):
    before = contents(copy)
    again = driver.train(copy).finish()
    assert "already finished" in again.out and again.err == ""
    assert f"{summary(copy)['metrics'][driver.app.kind.score]:.4f}" in again.out
    other = shutil.copytree(driver.data, tmp_path / "other")
    driver.app.kind.drop_a_training_example(other)
    changed = driver.train(copy, "--batch-size", 3, "--data", other)
    changed.refused("--batch-size", "other training files", "--out")
    assert contents(copy) == before


@pytest.mark.slow
@pytest.mark.protocol
def test_a_full_disk_and_a_damaged_checkpoint_lose_nothing(driver, unbroken, copy):
    *_, good, last = checkpoints(copy)
    (weights,) = last.glob(f"*{driver.app.weights_suffix}")
    size = weights.stat().st_size
    weights.write_bytes(weights.read_bytes()[:-9] + b"bit flips")
    (last / "notes.txt").write_text("mine")
    before = contents(good)

    def leave_no_room():
        resource.setrlimit(resource.RLIMIT_FSIZE, (size // 2, size // 2))

    driver.train(copy, preexec_fn=leave_no_room).refused("cannot write", "space")
    assert contents(good) == before
    assert summary(copy)["status"] == "failed"

    assert f"{last} is damaged" in driver.train(copy).finish().out
    driver.assert_same_weights(copy, unbroken)
    assert [path.read_text() for path in copy.rglob("notes.txt")] == ["mine"]


@pytest.mark.protocol
@pytest.mark.parametrize("command", ["train", "eval"])
def test_a_missing_checkpoint_is_an_error(driver, tmp_path, command):
    (tmp_path / "empty").mkdir()
    flags = ("--data", driver.data, "--out", tmp_path / "out")
    driver.start(command, "--checkpoint", tmp_path / "empty", *flags).refused(tmp_path / "empty")
    assert not checkpoints(tmp_path / "out")


@pytest.mark.protocol
def test_a_folder_with_someone_elses_files_is_left_alone(driver, tmp_path):
    (tmp_path / "config.yaml").write_text("mine: 1")
    driver.train(tmp_path).refused("config.yaml", "--out")
    assert contents(tmp_path) == {tmp_path / "config.yaml": b"mine: 1"}
