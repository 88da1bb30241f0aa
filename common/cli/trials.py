"""The self-test's short trainings, and how far one lies from its reference on the CPU."""

import math
import shutil
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from common import checkpoints, watchdog
from common.checkpoints import Checkpoint
from common.distributed import supervisor
from common.errors import RunError
from common.run import run_folder
from common.run.summary_record import Summary

Weights = Mapping[str, NDArray[Any]]
BATCH_SIZE, STEPS_PER_EPOCH, EPOCHS = 8, 2, 2
_LIMIT_SECONDS = 1200
_NO_WAY = 1e-12  # for frozen layers, which must not move at all


class Errors(NamedTuple):
    loss: float  # the largest relative error of an epoch's training or validation loss
    weights: float  # the distance from the reference's weights, over the way that those moved


class Switch(NamedTuple):
    name: str
    flags: str = ""  # these must not change the result
    shared_flags: str = ""  # these change it, so the reference gets them too
    network_flags: str = ""  # these change the network, so the starting weights get them too
    precision: str = "float32"
    needs_accelerator: bool = False
    skip_reason: str = ""  # why it cannot be tried here

    @property
    def words(self) -> list[str]:
        return f"{self.flags} {self.shared_flags} {self.network_flags}".split()


class DataWriter(Protocol):
    def __call__(self, folder: Path, count: int, /, *, are_alike: bool) -> None:
        """Write `count` training examples. With `are_alike`, only their labels differ."""


@dataclass(frozen=True)
class Plan:
    """What an app's self-test trains."""

    folder: Path
    packages: Sequence[str]
    flags: str  # a tiny network
    plain: str  # float32, with no compiler or other aid
    switches: Sequence[Switch]
    read_weights: Callable[[Checkpoint], Weights]  # the trained ones, without BN's statistics
    write_data: DataWriter
    # Without gradient accumulation, one process stands for several by a larger batch. BN then
    # gives the same result only if all examples look alike and differ in their labels.
    accumulates: bool = True


class Result(NamedTuple):
    summary: Summary
    losses: list[float]
    weights: Weights


def compare(trial: Result, reference: Result, start: Result) -> Errors:
    def distance(result: Result, names: list[str]) -> float:
        return math.hypot(
            *(np.linalg.norm(result.weights[n] - reference.weights[n]) for n in names)
        )

    # Kernels count apart, or the classifier's larger steps would hide their errors.
    kernels = [name for name, values in reference.weights.items() if values.ndim > 2]
    others = [name for name in reference.weights if name not in kernels]
    shares = [distance(trial, own) / (distance(start, own) or _NO_WAY) for own in (kernels, others)]
    loss = np.abs(np.divide(trial.losses, reference.losses) - 1).max()
    return Errors(float(loss), float(np.max(shares)))


def _folder(role: str, variant: str) -> str:
    return role + "".join(variant.split())


@dataclass
class Trials:
    """Runs the app's own train command, so that what is tested is what users run."""

    plan: Plan
    home: Path
    nproc: int
    placement: Sequence[str]  # the flags that choose the device and the engine
    _finished: dict[str, Result] = field(default_factory=dict)

    def write_data(self) -> None:
        count = STEPS_PER_EPOCH * BATCH_SIZE * self.nproc
        are_alike = self.nproc > 1 and not self.plan.accumulates
        self.plan.write_data(self.home / "data", count, are_alike=are_alike)

    def start(self, network: str = "") -> Result:
        """The weights that a trial and its reference start from: devices would draw other ones."""
        return self._once("start", network, self._on_device())

    def reference(self, switch: Switch) -> Result:
        """One float32 process on the CPU, never interrupted."""
        larger_batch = f"--batch-size={BATCH_SIZE * self.nproc}"
        as_one = f"--replicas={self.nproc}" if self.plan.accumulates else larger_batch
        flags = ["--device=cpu", as_one, self._from_start(switch)]
        return self._once("reference", f"{switch.shared_flags} {switch.network_flags}", flags)

    def trial(self, switch: Switch) -> Result:
        """Train, take the last epoch away, then resume and export."""
        flags = [*self._on_device(), self._from_start(switch), *switch.words]
        self._train(switch.name, flags)
        shutil.rmtree(self._last(switch.name).folder)
        shutil.rmtree(self.home / switch.name / run_folder.EXPORT)
        return self._train(switch.name, flags, must_say="Resuming from")

    def _from_start(self, switch: Switch) -> str:
        self.start(switch.network_flags)
        return f"--checkpoint={_folder('start', switch.network_flags)}"

    def _once(self, role: str, variant: str, flags: list[str]) -> Result:
        """A plain training that several switches may share."""
        if (name := _folder(role, variant)) not in self._finished:
            words = [*flags, *self.plan.plain.split(), *variant.split()]
            self._finished[name] = self._train(name, words)
        return self._finished[name]

    def _on_device(self) -> list[str]:
        return [*self.placement, f"--nproc={self.nproc}"]

    def _last(self, name: str) -> Checkpoint:
        last = checkpoints.find_latest(self.home / name, self.plan.folder.name, print)
        assert last, "a run that ends well has a checkpoint"
        return last

    def _train(self, name: str, flags: list[str], must_say: str = "") -> Result:
        command = [sys.executable, str(self.plan.folder / "__main__.py"), "train", "--nnodes=1"]
        command += ["--data=data", f"--out={name}", f"--batch-size={BATCH_SIZE}"]
        command += [f"--epochs={EPOCHS}", *self.plan.flags.split(), *flags]
        try:
            done = subprocess.run(
                command,
                cwd=self.home,
                stdin=subprocess.DEVNULL,
                capture_output=True,
                errors="replace",
                timeout=_LIMIT_SECONDS,
                preexec_fn=watchdog.die_with_parent,
            )
        except subprocess.TimeoutExpired:
            raise RunError(f"the training did not end within {_LIMIT_SECONDS} s.") from None
        if done.returncode:
            said = done.stderr.partition(supervisor.LOGS_POINTER)[0].strip()[-4000:]
            status = 2 if done.returncode == 2 else 1
            raise RunError(said.removeprefix("error: ") or f"status {done.returncode}.", status)
        if must_say not in done.stdout:
            raise RunError("the run started anew, where it should have resumed.")
        last = self._last(name)
        history = last.manifest.history
        losses = [epoch[key] for epoch in history for key in epoch if key.endswith(".loss")]
        return Result(
            run_folder.require_summary(self.home / name), losses, self.plan.read_weights(last)
        )
