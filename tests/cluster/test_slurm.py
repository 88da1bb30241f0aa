"""The documented ways to use Slurm, on a real one. Run with: make test-cluster"""

import os
import re
import shlex
import time
from pathlib import Path

import pytest

from tests.contract.driver import ROOT, checkpoints, summary, wait_until

EXAMPLE = ROOT / "examples" / "train.sbatch"


def tiny(driver, out):
    return ["--recipe", driver.recipe, "--data", driver.data, "--out", out, "--device", "cpu"]


def test_the_readmes_line_trains_on_both_nodes(slurm, driver, tmp_path):
    folder = ROOT / driver.app.name
    text = (folder / "README.md").read_text().replace("\\\n", "")
    (line,) = re.findall(r"^srun .*", text, re.MULTILINE)
    flags = [*tiny(driver, tmp_path), "--nproc", 2]  # later flags win
    flags += ["--replicas", 4] if driver.app.accumulates else []
    assert slurm.run(*shlex.split(line), *flags, cwd=folder).stderr == ""
    result = summary(tmp_path)
    assert (result["status"], result["hardware"]["processes"]) == ("complete", 4)
    assert result["examples"] == driver.app.kind.sizes["val"]
    logs = {*(f"rank-{n}.log" for n in range(4)), "launcher-0.log", "launcher-1.log"}
    assert {file.name for file in (tmp_path / "logs").iterdir()} == logs


def test_a_task_for_each_device_is_refused_with_a_line_that_works(slurm, driver, tmp_path):
    folder, out = ROOT / driver.app.name, tmp_path / "my run"
    command = ["bash", "run.sh", "train", *tiny(driver, out)]
    refused = slurm.run("srun", "--nodes", 1, "--ntasks", 2, *command, cwd=folder, status=2)
    assert not out.exists()
    (line,) = set(re.findall(r"^srun --.*", refused.stderr, re.MULTILINE))
    slurm.run("bash", "-c", line, cwd=folder)
    assert summary(out)["hardware"]["processes"] == 2


def test_the_demo_in_an_allocation_stays_on_one_node(slurm, driver, tmp_path):
    demo = ["bash", ROOT / driver.app.name / "run.sh", "--epochs", 2, "--rank-timeout", 60]
    slurm.run("salloc", "--nodes", 2, *demo, cwd=tmp_path)
    assert summary(tmp_path / "runs" / "demo")["hardware"]["processes"] == 1


def submit_and_interrupt(slurm, folder, out, flags, interrupt, after_epoch=0):
    """Returns the job's output, once it has been requeued and has then ended."""
    output = out.with_name("job.txt")
    words = ["sbatch", "--parsable", "--output", output, EXAMPLE, *flags, "--nproc", 1]
    job = slurm.run(*words, cwd=folder).stdout.strip()

    def has_ended():
        time.sleep(0.2)
        return slurm.job(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

    wait_until(lambda: has_ended() or any(out.glob(f"*/{after_epoch}/manifest.json")), 1800)
    assert not has_ended(), output.read_text()
    interrupt(job)
    wait_until(has_ended, 3600)
    ending = slurm.job(job)
    assert (ending["JobState"], ending["Restarts"]) == ("COMPLETED", "1"), output.read_text()
    assert summary(out)["hardware"]["processes"] == 2
    return output.read_text()


@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_the_batch_example_resumes(slurm, driver, tmp_path, cause):
    def interrupt(job):
        if cause == "pre-emption":
            slurm.run("srun", "--partition", "urgent", "--nodes", 2, "--exclusive", "true")
        else:  # the warning that the example asks Slurm for
            slurm.run("scancel", "--batch", "--signal", "USR1", job)

    out, epochs = tmp_path / "run", 40
    flags = [*tiny(driver, out), "--epochs", epochs]
    text = submit_and_interrupt(slurm, ROOT / driver.app.name, out, flags, interrupt)
    assert 0 < int(re.search(rf"Resuming .* (\d+) of {epochs} epochs done", text)[1]) < epochs
    assert checkpoints(out)[-1].name == str(epochs - 1)


def test_two_nodes_that_start_at_once_install_once(slurm, tmp_path):
    (tmp_path / "requirements.txt").write_text("# size: 1 MB\npip\n")
    variables = {"PYTHON": "", "REPRISE_VENVS": "", "PIP_NO_INDEX": "1"}
    setup = ["bash", ROOT / "common" / "setup.sh", tmp_path]
    done = slurm.run("srun", "--nodes", 2, *setup, variables=variables)
    assert done.stdout == f"{tmp_path}/.venv/bin/python\n" * 2
    assert done.stderr.count("Installing") == 1


def test_vnet_keeps_its_score_on_two_nodes_through_a_requeue(slurm, driver, tmp_path):
    data = Path(os.environ.get("REPRISE_DATA", ""), "Task04_Hippocampus")
    if driver.app.name != "tensorflow_vnet" or not data.is_dir():
        pytest.skip("for V-Net, with Task04_Hippocampus in DATA")
    out = tmp_path / "run"
    flags = ["--recipe", "fast", "--data", data, "--out", out, "--batch-size", 1]
    text = submit_and_interrupt(
        slurm,
        ROOT / driver.app.name,
        out,
        flags,
        lambda job: slurm.run("scontrol", "requeue", job),
        after_epoch=2,
    )
    assert "3 of 8 epochs done" in text
    assert summary(out)["metrics"]["soft_dice"]["Anterior"] >= 0.84
