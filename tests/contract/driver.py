"""Drives an app through run.sh, as a user would."""

import json
import os
import re
import socket
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.devices import DEVICE, cards

ROOT = Path(__file__).resolve().parents[2]
EPOCHS = 4


class Command:
    def __init__(self, app, words, cwd, variables=(), root=ROOT, wrapper=(), **options):
        self._mark = uuid.uuid4().hex  # inherited by every process that the command starts
        # One thread: results are bit for bit the same only at the same thread count.
        env = {"PYTHON": sys.executable, "OMP_NUM_THREADS": "1", "CONTRACT_MARK": self._mark}
        self.process = subprocess.Popen(
            [*wrapper, "bash", root / app.folder / "run.sh", *map(str, words)],
            cwd=cwd,
            env=os.environ | env | dict(variables),
            text=True,
            **{"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options},
        )

    def finish(self, status=0, seconds=240):
        """Wait and check the exit status; None stands for any failure."""
        self.out, self.err = self.process.communicate(timeout=seconds)
        code = self.process.returncode
        assert code != 0 if status is None else code == status, f"{self.out}\n{self.err}"
        assert "Traceback" not in self.err, self.err
        wait_until(lambda: not self.processes(), seconds=10)
        return self

    def refused(self, *words):
        self.finish(2)
        assert len(self.err.splitlines()) <= 5, self.err
        for word in words:
            assert str(word) in self.err
        return self

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("CONTRACT_MARK") == self._mark:
                    found.append(process)
        return found

    def wait_for_checkpoint(self, run):
        wait_until(lambda: checkpoints(run) or self.process.poll() is not None)
        assert self.process.poll() is None, self.process.communicate()


class Driver:
    def __init__(self, app, home):
        self.app, self.home, self.started = app, home, []
        self.data, self.recipe = home / "my data", home / "tiny.yaml"

    def start(self, *words, **options):
        several = {("--nproc", 2), ("--nnodes", 2)} & set(pairwise(words))
        if several and DEVICE != "cpu" and len(cards()) < 2:
            pytest.skip("needs two cards")
        if not {"export", "compare", "clear-cache"} & set(words[:1]):
            # It comes first, so that a test can name another.
            words = (*words[:1], "--device", DEVICE, *words[1:])
        self.started.append(Command(self.app, words, self.home, **options))
        return self.started[-1]

    def train(self, out, *words, **options):
        common = ("--recipe", self.recipe, "--data", self.data.name)
        return self.start("train", *common, "--out", out, *words, **options)

    def weights(self, run):
        (file,) = checkpoints(run)[-1].glob(f"*{self.app.weights_suffix}")
        return self.app.read_weights(file)

    def assert_same_weights(self, run, other):
        """Bit for bit on a CPU. A card adds up in no fixed order."""
        if DEVICE == "cpu":
            assert summary(run)["weights_sha256"] == summary(other)["weights_sha256"]
            assert summary(run)["metrics"] == summary(other)["metrics"]
            return
        ours, theirs = self.weights(run), self.weights(other)
        differences = np.concatenate([np.ravel(ours[name] - theirs[name]) for name in theirs])
        assert np.abs(differences).mean() < 1e-3

    def end_all(self):
        for command in self.started:
            if command.process.poll() is None:
                command.process.kill()
                command.process.communicate()


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def checkpoints(run):
    """A run's checkpoint folders, the oldest first."""
    folders = [path.parent for path in run.glob("*/*/manifest.json")]
    return sorted((f for f in folders if f.name.isdecimal()), key=lambda f: int(f.name))


def other_warnings(run):
    """Those that are not about the score, which is a poor one in these tiny trainings."""
    return [w for w in summary(run)["warnings"] if "top-1" not in w and "never found" not in w]


def summary(run):
    return json.loads((run / "summary.json").read_text())


def log_records(run):
    lines = (run / "log.json").read_text().splitlines()
    assert all(line.startswith("DLLL ") for line in lines)
    return [json.loads(line[5:]) for line in lines]


def logged(run):
    """A run's records in log.json and its scalars in TensorBoard, without times and places."""
    from tensorboardX.proto.event_pb2 import Event

    def lasting(data):
        return {
            k: v
            for k, v in data.items()
            if not re.search(r"time|ips|minutes", k) and str(run) not in str(v)
        }

    scalars = []
    for file in sorted(run.glob("tensorboard/events.*")):
        content = file.read_bytes()
        while content:  # a length, its checksum, an event, and that one's checksum
            length = int.from_bytes(content[:8], "little")
            event, content = Event.FromString(content[12 : 12 + length]), content[16 + length :]
            scalars += [(v.tag, event.step, v.simple_value) for v in event.summary.value]
    records = [(record["step"], lasting(record["data"])) for record in log_records(run)]
    return records, sorted(scalar for scalar in scalars if not scalar[0].endswith(("ips", "wait")))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def free_master():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"
