"""The documented ways to use Slurm, on a real one. Run with: make test-cluster"""

import os
import re
import shlex
import time
from pathlib import Path

import pytest

from common.images.generated import write_sample
from tests.contract.driver import ROOT, summary, wait_until

EXAMPLE = ROOT / "examples" / "train.sbatch"


def tiny(driver, out):
    return ["--recipe", driver.recipe, "--data", driver.data, "--out", out, "--device", "cpu"]


def test_the_manuals_line_trains_on_both_nodes(slurm, driver, tmp_path):
    folder = ROOT / driver.app.name
    text = (ROOT / "docs" / "clusters.md").read_text().replace("\\\n", "")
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


def test_srun_from_sallocs_shell_trains_on_both_nodes(slurm, driver, tmp_path):
    train = ["srun", "bash", "run.sh", "train", *tiny(driver, tmp_path / "run")]
    shell = tmp_path / "shell"  # it types that line, on the terminal that `script` gives
    shell.write_text(f"#!/bin/bash\necho port $SLURM_PTY_PORT\n{shlex.join(map(str, train))}\n")
    shell.chmod(0o755)
    salloc = f"SHELL={shell} salloc --nodes 2 --ntasks-per-node 1"
    done = slurm.run("script", "-qec", salloc, os.devnull, cwd=ROOT / driver.app.name)
    assert re.search(r"port \d+", done.stdout)
    assert summary(tmp_path / "run")["hardware"]["processes"] == 2


def submit_and_interrupt(slurm, folder, out, flags, interrupt, after="2"):
    """Returns the job's output, once it has been requeued and has then ended."""
    output = out.with_name("job.txt")
    words = ["sbatch", "--parsable", "--output", output, EXAMPLE, *flags]
    job = slurm.run(*words, cwd=folder).stdout.strip()

    def has_ended():
        time.sleep(0.2)
        return slurm.job(job)["JobState"] in ("COMPLETED", "FAILED", "CANCELLED")

    wait_until(lambda: has_ended() or any(out.glob(f"*/{after}/manifest.json")), 1800)
    assert not has_ended(), output.read_text()
    interrupt(job)
    wait_until(has_ended, 3600)
    ending = slurm.job(job)
    assert (ending["JobState"], ending["Restarts"]) == ("COMPLETED", "1"), output.read_text()
    assert summary(out)["hardware"]["processes"] == 2
    return output.read_text()


@pytest.fixture(scope="session")
def longer_data(driver):
    """Its epoch lasts for longer than Slurm takes to interrupt a job."""
    folder = driver.home / "longer"
    if driver.app.kind.score == "top1":
        write_sample(folder, train=100, val=2)
    else:
        from tensorflow_vnet.dataloading import sample

        sample.write(folder, cases=400, tests=0, largest=(14, 16, 12))
    return folder


@pytest.mark.parametrize("cause", ["pre-emption", "time limit"])
def test_the_batch_example_resumes_inside_an_epoch(slurm, driver, longer_data, tmp_path, cause):
    def interrupt(job):
        if cause == "pre-emption":
            slurm.run("srun", "--partition", "urgent", "--nodes", 2, "--exclusive", "true")
        else:  # the warning that the example asks Slurm for
            slurm.run("scancel", "--batch", "--signal", "USR1", job)

    out, folder = tmp_path / "run", ROOT / driver.app.name
    flags = ["--data", longer_data, "--batch-size", 2, "--epochs", 2]
    often = [*tiny(driver, out), *flags, "--save-minutes", 0]
    text = submit_and_interrupt(slurm, folder, out, often, interrupt, after="0-step-*")
    step = re.search(r"Saved the checkpoint 0-step-(\d+)", text)[1]
    assert f"0 of 2 epochs done, and {step} steps of the next" in text
    unbroken = [*tiny(driver, tmp_path / "unbroken"), *flags]
    slurm.run("srun", "--nodes", 2, "bash", "run.sh", "train", *unbroken, cwd=folder)
    driver.assert_same_weights(out, tmp_path / "unbroken")


def test_the_tutorials_lines_run_a_published_recipe(slurm, driver, tmp_path):
    if driver.app.name != "tensorflow_vnet":
        pytest.skip("the tutorial is for V-Net")
    text = (ROOT / "docs" / "tutorials" / "cluster.md").read_text()
    fetch, submit = re.findall(r"^(?:bash run.sh|sbatch) .* published$", text, re.MULTILINE)
    flags = ["--data", driver.data, "--out", tmp_path / "run", "--epochs", 1]
    folder, (sbatch, *words) = ROOT / driver.app.name, shlex.split(submit)
    slurm.run(*shlex.split(fetch), *flags, cwd=folder)
    slurm.run(sbatch, "--wait", "--output", tmp_path / "job.txt", *words, *flags, cwd=folder)
    result = summary(tmp_path / "run")
    assert (result["recipe"], result["status"]) == ("published", "complete")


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
    )
    assert "3 of 8 epochs done" in text
    assert summary(out)["metrics"]["soft_dice"]["Anterior"] >= 0.84
