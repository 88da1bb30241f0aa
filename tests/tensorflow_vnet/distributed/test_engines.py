"""Two real ranks under each engine. Horovod's tests need `make test-release`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from common.distributed.cluster import Cluster
from common.metrics import flatten_scores
from tensorflow_vnet import FOLDER
from tensorflow_vnet.distributed import spawn
from tests.contract.driver import checkpoints, summary
from tests.tensorflow_vnet.one_rank import first_step

HOROVOD_PYTHON = os.environ.get("REPRISE_HOROVOD_PYTHON", "")
HOROVODRUN = [Path(HOROVOD_PYTHON).parent / "horovodrun", "-np", 2, "-H", "127.0.0.1:2"]
HOROVODRUN += ["--gloo", "--network-interface", "lo"]
needs_horovod = pytest.mark.skipif(not HOROVOD_PYTHON, reason="needs make test-release")


def call(*words, python=sys.executable):
    env = os.environ | {"PYTHON": python, "PYTHONPATH": str(FOLDER.parent)}
    done = subprocess.run([*map(str, words)], env=env, capture_output=True, text=True, timeout=240)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("engine", ["strategy", pytest.param("horovod", marks=needs_horovod)])
def test_ranks_see_different_data_and_take_the_mean_step(task_folder, tmp_path, engine):
    own = spawn.build_command("127.0.0.1", Cluster(2, 1, 0, None), [])
    launcher = [*HOROVODRUN, HOROVOD_PYTHON] if engine == "horovod" else own
    call(*launcher, Path(__file__).parents[1] / "one_rank.py", engine, task_folder, tmp_path)
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in (0, 1))
    assert len({v.tobytes() for rank in (first, second) for v in rank["volumes"]}) == 4
    np.testing.assert_array_equal(first["weights"], second["weights"])
    alone = [first_step(task_folder, rank=rank)["gradients"] for rank in (0, 1)]
    np.testing.assert_allclose(first["gradients"], np.mean(alone, axis=0), atol=1e-5)


@needs_horovod
@pytest.mark.parametrize("command", ["train --recipe demo --data", "doctor --data"])
def test_horovod_refuses_a_machine_whose_name_has_no_address(task_folder, tmp_path, command):
    # An empty label fails the lookup before any name server is asked.
    program = "import socket; socket.gethostname = lambda: 'no..name'\n"
    program += "from tensorflow_vnet.cli import main; raise SystemExit(main())"
    done = subprocess.run(
        [HOROVOD_PYTHON, "-c", program, *command.split(), task_folder, "--engine", "horovod"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(FOLDER.parent)},
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert done.returncode == 2, done.stdout + done.stderr
    assert "no..name" in done.stderr and "/etc/hosts" in done.stderr


@needs_horovod
@pytest.mark.slow
def test_a_run_moves_between_the_engines(run, task_folder, tiny, tmp_path):
    out = tmp_path / "out"
    train = ["bash", FOLDER / "run.sh", "train", "--data", task_folder, "--out", out, "--epochs", 3]
    train += ["--save-interval", 1, "--train-split", 0.75, *tiny.split()]

    def forget(epochs):
        (out / "summary.json").unlink()
        for folder in checkpoints(out)[-epochs:]:
            shutil.rmtree(folder)

    call(*train, "--nproc", 2, "--engine", "horovod", python=HOROVOD_PYTHON)
    unbroken = summary(out)
    assert (unbroken["engine"], unbroken["hardware"]["processes"]) == ("horovod", 2)
    run(f"eval --checkpoint {out} --out scored")
    assert flatten_scores(summary(tmp_path / "scored")["metrics"]) == pytest.approx(
        flatten_scores(unbroken["metrics"]), abs=1e-3
    )
    forget(2)
    assert "1 of 3 epochs" in call(*train, "--nproc", 2)
    assert summary(out)["engine"] == "strategy"
    forget(1)
    assert "2 of 3 epochs" in call(*HOROVODRUN, *train, python=HOROVOD_PYTHON)
    assert summary(out)["engine"] == "horovod"
    assert summary(out)["metrics"]["loss"] == pytest.approx(unbroken["metrics"]["loss"], rel=0.01)
